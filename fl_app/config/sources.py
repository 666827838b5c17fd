"""Reading `--run-config`: `key=value` text and TOML files, as flat dotted settings."""

import os
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fl_app.config.schema import is_user_code
from fl_app.errors import ConfigError

Scalar = bool | int | float | str
Settings = dict[str, Scalar]

PATH_KEYS = ("task.data", "task.schema", "task.test-data")

# A bare value may be empty, so it must not swallow the next pair.
_PAIR = re.compile(
    r"""\s*(?P<key>[^\s=]+)\s*=(?:\s*(?P<quoted>"[^"]*"|'[^']*')|(?=\s+[^\s=]+\s*=)|\s*(?P<bare>\S*))
    (?:\s+|$)""",
    re.VERBOSE,
)
# Text pasted from a web page has no-break spaces here, which TOML does not take for spaces.
_UP_TO_A_VALUE = re.compile(r"^[\w. \t\xa0-]*(=[ \t\xa0]*)?", re.MULTILINE)


def read_settings(sources: Iterable[str]) -> Settings:
    """Merge `key=value ...` strings and TOML files. Later values win."""
    settings: Settings = {}
    for source in sources:
        is_file = source.strip() and ("=" not in source or source.endswith(".toml"))
        try:
            if is_file and "=" in source:
                is_file = Path(source).expanduser().is_file()
            settings |= _read_beside(Path(source).expanduser()) if is_file else _read_pairs(source)
        except (OSError, RuntimeError, ValueError) as error:  # No file can have such a name.
            raise ConfigError(f"{source!r:.200}: {error!s:.200}") from None
    return settings


def _read_beside(path: Path) -> Settings:
    """A file's settings, in which a path to something that lies beside it means that thing."""
    settings = read_file(path)
    for key, value in settings.items():
        if isinstance(value, str) and value and (key in PATH_KEYS or is_user_code(value)):
            target = value if key in PATH_KEYS else value.rpartition(":")[0]
            if os.path.lexists(path.parent / target):
                settings[key] = str(path.parent / value)
    return settings


def read_file(path: Path) -> Settings:
    """The settings in one TOML file."""
    return flatten(read_toml(path, "a run config is a TOML file or 'key=value key=value'"))


def read_toml(path: Path, hint: str) -> dict[str, Any]:
    """The table in a TOML file. The hint ends the message about a file that is not there."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        table = tomllib.loads(_UP_TO_A_VALUE.sub(lambda part: part[0].replace("\xa0", " "), text))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}; {hint}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = f": {text.split(chr(10))[int(place[1]) - 1]!a:.200}" if place else ""
        raise ConfigError(f"{path}: not valid TOML: {error}{line}") from None
    if not text.strip():
        raise ConfigError(f"{path}: the file is empty")
    return table


def flatten(table: Mapping[str, object], prefix: str = "") -> Settings:
    """Nested tables as dotted keys. `None` becomes the empty string, which means unset."""
    settings: Settings = {}
    for name, value in table.items():
        if isinstance(value, Mapping):
            settings |= flatten(value, f"{prefix}{name}.")
        elif value is None or isinstance(value, Path):
            settings[prefix + name] = str(value or "")
        elif isinstance(value, Scalar):
            settings[prefix + name] = value
        else:
            raise ConfigError(f"{prefix}{name} = {value}: must be a number, a string or a boolean")
    return settings


def parse_value(text: str) -> Scalar:
    """A bare word as the number or boolean that it spells, or else as itself."""
    if not re.fullmatch(r"[\w.+-]+", text) or text == "nan":  # That one names an attack.
        return text
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except ValueError:
        return text
    return value if isinstance(value, Scalar) else text


def _read_pairs(text: str) -> Settings:
    settings: Settings = {}
    text, position = text.strip(), 0
    while position < len(text):
        pair = _PAIR.match(text, position)
        if pair is None:
            raise ConfigError(
                f"{text[position:].split()[0]!r} is not key=value; quote a value that has spaces"
            )
        quoted = pair["quoted"]
        settings[pair["key"]] = quoted[1:-1] if quoted else parse_value(pair["bare"] or "")
        position = pair.end()
    return settings
