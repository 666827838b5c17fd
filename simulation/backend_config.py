"""Checking Flower's `backend_config`. Nothing here imports torch or Ray."""

import math
from collections.abc import Mapping
from typing import Any

from fl_app.errors import ConfigError


def client_resources(backend_config: Mapping[str, Any]) -> Mapping[str, float]:
    """What each worker asks for, once the whole config is known to be well formed."""
    for key, value in backend_config.items():
        if key not in ("init_args", "client_resources", "actor") or not isinstance(value, Mapping):
            raise ConfigError(
                f"backend-config: {key!r} is not init_args or client_resources, each an object"
            )
    resources: Mapping[str, float] = backend_config.get("client_resources", {})
    for key, value in resources.items():
        if key not in ("num_cpus", "num_gpus"):
            raise ConfigError(f"client_resources.{key}: no such key; use num_cpus or num_gpus")
        number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (number and (0 < value < math.inf or (key, value) == ("num_gpus", 0))):
            raise ConfigError(f"client_resources.{key} = {value!r}: must be a number above 0")
        if key == "num_gpus" and value > 1 and value % 1:
            raise ConfigError(f"client_resources.{key} = {value!r}: above 1, it must be whole")
    return resources
