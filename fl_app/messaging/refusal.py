"""What a client may say about a failure. An exception's own text can quote an example."""

import traceback
from pathlib import Path

from fl_app.config import RunConfig, to_settings
from fl_app.errors import ConfigError, UserError

APP_FAILED = 2
"""Flower's error code for an exception in a ClientApp."""
CANNOT_JOIN = "cannot join"
"""Starts the reason why a node is in no round, and so in no round's record."""


class Refusal(UserError):
    """A client's reason for not taking part. Its text never depends on the client's examples."""

    @property
    def public(self) -> str:
        """The text that may leave the device."""
        return str(self)


def shareable(error: BaseException) -> str:
    """An error's `public` text if it has one, or else its class and where it was raised."""
    if isinstance(public := getattr(error, "public", None), str):
        return public
    if isinstance(error, ConfigError):
        # It speaks of a setting, unless it wraps an error of the user's own code.
        return shareable(error.__cause__) if error.__cause__ else str(error)
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"the module {error.name} is not installed on the device"
    frames = traceback.extract_tb(error.__traceback__)
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}; the device's log has the rest"


def check_deployable(config: RunConfig) -> None:
    """Refuse the settings that make sense in `flower-simulation` alone."""
    if config.attack.active:
        settings = to_settings(config)
        keys = [f"attack.{name}" for name in ("name", "dropouts", "stragglers", "empty")]
        key = next(key for key in keys if settings[key] not in ("none", 0))
        raise ConfigError(f"{key} = {settings[key]}: only flower-simulation simulates trouble")
    if config.privacy.reproducible_noise:
        raise ConfigError(
            "privacy.reproducible-noise = true: such noise protects nobody, so only "
            "flower-simulation accepts it"
        )
    if config.task.name == "table" and not config.task.schema_file:
        raise ConfigError(
            "task.schema: devices' tables need one, since deriving it would read private rows; "
            "draft it from a sample with `fl-app schema`"
        )
