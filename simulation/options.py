"""The command-line options that one run and a comparison share."""

import json
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from fl_app.config import Settings, anchored, load_config, to_settings
from fl_app.config.sources import flatten
from fl_app.errors import ConfigError

_OWN_SERVER_APP = "fl_app.server_app:app"


class BackendName(StrEnum):
    """Where virtual clients run."""

    RAY = "ray"
    INLINE = "inline"


NumSupernodes = Annotated[int | None, typer.Option(min=1, help="The number of virtual clients.")]
RunConfig = Annotated[
    list[str] | None,
    typer.Option(
        "--run-config",
        "-c",
        help="'key=value key=value' or a TOML file; later ones win. `fl-app config` lists keys.",
    ),
]
Backend = Annotated[BackendName | None, typer.Option(help="By default ray, or inline on one GPU.")]
BackendConfig = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="Ray's init_args, and each worker's client_resources."),
]


def parse_json(text: str | None) -> dict[str, Any]:
    """The value of `--backend-config`."""
    try:
        value = json.loads(text or "{}")
    except ValueError as error:
        raise ConfigError(f"--backend-config: not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError('--backend-config: must be an object, such as {"init_args": {}}')
    return value


def own_app_settings(app: Path) -> Settings | None:
    """The settings of a Flower app whose ServerApp is ours, or None for any other app."""
    try:
        project = tomllib.loads((app / "pyproject.toml").read_text(encoding="utf-8-sig"))
        table = project["tool"]["flwr"]["app"]
        if table["components"]["serverapp"] != _OWN_SERVER_APP:
            return None
    except (OSError, ValueError, LookupError):  # Running it as a foreign app says what is wrong.
        return None
    return to_settings(anchored(load_config(flatten(table.get("config", {}))), app))


def refuse_for_foreign_app(**given: object) -> None:
    """Refuse options that only our own round loop has."""
    for name, value in given.items():
        if value is not None:
            raise ConfigError(
                f"--{name}: a Flower app keeps its own results, and has no run folder"
            )


def refuse_before_subcommand(context: typer.Context) -> None:
    """Refuse options that would otherwise be dropped without a word."""
    for name, value in context.params.items():
        if value:
            option, command = name.replace("_", "-"), context.invoked_subcommand
            raise ConfigError(f"--{option}: write {command}'s options after {command}")
