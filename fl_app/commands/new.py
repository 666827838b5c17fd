"""`fl-app new`."""

import shlex
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer

from fl_app.errors import UserError


def command(name: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    """Write a small project that runs, to change into your own."""
    if name.exists() and (not name.is_dir() or any(name.iterdir())):
        raise UserError(f"{name} exists and is not an empty folder; choose another name")
    name.mkdir(parents=True, exist_ok=True)
    for file in ("README.md", "run.toml", "task.py"):
        (name / file).write_bytes((files("fl_app") / "template" / file).read_bytes())
    typer.echo(f"Wrote {name}. Run it with:\n")
    typer.echo(f"  flower-simulation --run-config {shlex.quote(str(name / 'run.toml'))}")
