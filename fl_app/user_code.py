"""Loading `file.py:name` without putting the user's folder on `sys.path`."""

import hashlib
import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from fl_app.config import RunConfig, to_settings
from fl_app.config.loading import CODE_KEYS
from fl_app.config.schema import is_user_code
from fl_app.errors import ConfigError, describe


def load(reference: str) -> Any:
    """The object that `file.py:name` names.

    The file's folder becomes a private package, so it reaches its neighbours with relative
    imports, and a neighbour called `simulation.py` hides nothing of ours.
    """
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ConfigError(f"{reference}: there is no file {path}")
    package = "_fl_app_user_" + hashlib.sha256(bytes(path.parent)).hexdigest()[:12]
    if package not in sys.modules:
        spec = ModuleSpec(package, None, is_package=True)
        spec.submodule_search_locations = [str(path.parent)]
        sys.modules[package] = module_from_spec(spec)
    try:
        module = importlib.import_module(f"{package}.{path.stem}")
    except Exception as error:
        raise ConfigError(f"{path} cannot be imported: {describe(error)}") from error
    if not hasattr(module, name):
        raise ConfigError(f"{reference}: {path.name} defines no {name}")
    return getattr(module, name)


def references(config: RunConfig) -> list[str]:
    """Every `file.py:name` in a config."""
    settings = to_settings(config)
    return [str(settings[key]) for key in CODE_KEYS if is_user_code(str(settings[key]))]
