"""Between flat settings and a validated `RunConfig`."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic.fields import FieldInfo

from fl_app.config import soundness
from fl_app.config.schema import RunConfig, Section, is_user_code
from fl_app.config.sources import PATH_KEYS as PATH_KEYS
from fl_app.config.sources import Scalar, Settings, flatten
from fl_app.errors import ConfigError

CODE_KEYS = ("task.name", "task.model", "strategy.name")
"""The keys that may name a user's file, as `file.py:name`."""

_PLAINER = {
    "Input should be": "must be",
    "Value error, ": "",
    "less than or equal to": "at most",
    "greater than or equal to": "at least",
    "less than": "below",
    "greater than": "above",
    "a valid integer": "a whole number",
    "a valid ": "a ",
}


def fields(section: type[Section] = RunConfig, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every dotted key, with its field."""
    for field in section.model_fields.values():
        if isinstance(field.default, Section):
            yield from fields(type(field.default), f"{field.alias}.")
        else:
            yield f"{prefix}{field.alias}", field


def load_config(settings: Mapping[str, Scalar]) -> RunConfig:
    """Validate flat settings. An empty string means unset.

    Raises:
        ConfigError: one line that names the key at fault.
    """
    known = dict(fields())
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in known:
            raise ConfigError(unknown_key(key, list(known)))
        if value != "":
            section, _, name = key.rpartition(".")
            (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        config = RunConfig.model_validate(nested)
    except ValidationError as error:
        problem = error.errors()[0]
        key, message = ".".join(map(str, problem["loc"])), problem["msg"].split(", unable")[0]
        for phrase, plainer in _PLAINER.items():
            message = message.replace(phrase, plainer)
        raise ConfigError(f"{key} = {problem['input']!r}: {message}") from None
    soundness.check(config)
    return config


def unknown_key(key: str, known: list[str]) -> str:
    """The message for a key that does not exist, with the nearest one that does."""
    spelled = key.lower().replace("_", "-")
    endings = [other for other in known if other.endswith(f".{spelled}") or other == f"{key}.name"]
    nearest = endings or difflib.get_close_matches(spelled, known, n=1, cutoff=0)
    return f"{key!r}: no such key" + (f"; did you mean {nearest[0]}?" if nearest else "")


def to_settings(config: RunConfig) -> Settings:
    """Every key with its value: the inverse of `load_config`."""
    return flatten(config.model_dump(by_alias=True))


def to_toml(config: RunConfig) -> str:
    """The config as a file that `--run-config` reads."""
    return tomli_w.dumps(config.model_dump(by_alias=True, exclude_none=True))


def updated(config: RunConfig, changes: Mapping[str, Scalar]) -> RunConfig:
    """The config with some dotted keys changed, validated again."""
    return load_config({**to_settings(config), **changes})


def anchored(config: RunConfig, root: Path) -> RunConfig:
    """The config with its relative paths taken from `root`, so that it works from any folder."""
    settings = to_settings(config)
    paths = [key for key in PATH_KEYS if settings[key]]
    paths += [key for key in CODE_KEYS if is_user_code(str(settings[key]))]
    return updated(
        config, {key: str(root.absolute() / Path(str(settings[key])).expanduser()) for key in paths}
    )
