"""`comparison.json`: a comparison's axes, its cells, and the run folders of each."""

import json
from pathlib import Path

from pydantic import ConfigDict

from fl_app.config import Settings
from fl_app.errors import UserError
from fl_app.records import Record

PLAN = "comparison.json"
FORMAT = 1


class Variant(Record):
    """One value of an axis: a single setting, or a file of several."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    label: str
    settings: Settings


class Axis(Record):
    """One `--vary`."""

    name: str
    variants: list[Variant]


class Cell(Record):
    """One variant of each axis."""

    labels: list[str]
    runs: list[str] = []
    """A run folder for each seed, relative to the comparison's."""
    refused: str | None = None


class Plan(Record):
    """`comparison.json`."""

    model_config = ConfigDict(ser_json_inf_nan="strings")

    format: int = FORMAT
    base: Settings
    root: Path
    """The folder that relative paths in the settings start from."""
    axes: list[Axis]
    seeds: int
    cells: list[Cell]
    failures: dict[str, str] = {}
    """Why each run failed, of those whose last attempt did."""


def read_plan(folder: Path) -> Plan:
    """The plan of a comparison folder."""
    path = folder / PLAN
    if not path.is_file():
        raise UserError(f"{folder}: not a comparison folder, since it has no {PLAN}")
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] == FORMAT:
            return Plan.model_validate(stored)
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{path}: damaged; delete it and repeat the command") from None
    raise UserError(f"{path}: format {stored['format']}, and this fl-app reads format {FORMAT}")
