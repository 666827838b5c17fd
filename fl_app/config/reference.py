"""The schema as users read it: in the terminal, in the manual and in `pyproject.toml`.

`python -m fl_app.config.reference` rewrites the last two in a checkout.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from fl_app.config.loading import fields, to_settings
from fl_app.config.schema import RunConfig

_TOML_TABLE = "[tool.flwr.app.config]\n"
_PAGE_TABLE = "| Key | Default | Values | Meaning |\n"
_TYPES = {"boolean": "true or false", "integer": "whole number", "number": "number"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


@dataclass(frozen=True)
class Key:
    """One setting."""

    name: str
    default: str
    """As TOML. The empty string means unset."""
    values: str
    meaning: str


def keys() -> Iterator[Key]:
    """Every setting, in the schema's order."""
    defaults = to_settings(RunConfig())
    for name, field in fields():
        schema = TypeAdapter[Any](field.rebuild_annotation()).json_schema()
        values = _values(schema.get("anyOf", [schema])[0])
        yield Key(
            name, json.dumps(defaults[name]), values, " ".join(str(field.description).split())
        )


def generated(root: Path) -> dict[Path, str]:
    """What the files of a checkout that list the keys should hold. Each ends with its list."""
    toml = [f"{key.name} = {key.default}\n" for key in keys()]
    rows = [
        f"| `{k.name}` | {'' if k.default == json.dumps('') else f'`{k.default}`'} | {k.values} "
        f"| {k.meaning} |\n"
        for k in keys()
    ]
    lists = {
        root / "pyproject.toml": (_TOML_TABLE, toml),
        root / "docs" / "config.md": (_PAGE_TABLE, ["|---|---|---|---|\n", *rows]),
    }
    return {
        path: path.read_text(encoding="utf-8").partition(head)[0] + head + "".join(lines)
        for path, (head, lines) in lists.items()
    }


def _values(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return ", ".join(f"`{choice}`" for choice in schema["enum"])
    bounds = [f"{sign} {schema[bound]:g}" for bound, sign in _BOUNDS.items() if bound in schema]
    return ", ".join([_TYPES.get(schema["type"], "text"), *bounds])


if __name__ == "__main__":
    for file, text in generated(Path.cwd()).items():
        file.write_text(text, encoding="utf-8")
