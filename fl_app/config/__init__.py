"""The run config. Nothing here imports torch, so a mistake is reported at once."""

from fl_app.config.loading import anchored, load_config, to_settings, to_toml, updated
from fl_app.config.schema import RunConfig
from fl_app.config.sources import Scalar, Settings, read_settings

__all__ = [
    "RunConfig",
    "Scalar",
    "Settings",
    "anchored",
    "load_config",
    "read_settings",
    "to_settings",
    "to_toml",
    "updated",
]
