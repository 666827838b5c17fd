"""A Flower app's folder: its config, and importing its code."""

import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import TypeVar

from fl_app.config import Settings
from fl_app.config.loading import unknown_key
from fl_app.errors import ConfigError, UserError, describe
from simulation.flower_private import flatten_dict, get_project_config

_OUR_PACKAGES = ("deploy", "fl_app", "simulation", "strategies")

App = TypeVar("App")


@dataclass(frozen=True)
class Project:
    """What `pyproject.toml` says, with the user's settings applied."""

    folder: Path
    server_app: str
    client_app: str
    run_config: Settings


def read_project(folder: Path, settings: Settings) -> Project:
    """The app in a folder. As on Flower, a setting must be one that the app declares."""
    try:
        app = get_project_config(folder)["tool"]["flwr"]["app"]
        declared = flatten_dict(app.get("config", {}))
        server_app, client_app = (app["components"][key] for key in ("serverapp", "clientapp"))
    except (OSError, ValueError, KeyError) as error:
        raise ConfigError(f"--app {folder}: not a Flower app: {describe(error)}") from None
    for key in settings:
        if key not in declared:
            raise ConfigError(unknown_key(key, list(declared)))
    return Project(folder.resolve(), server_app, client_app, {**declared, **settings})


def put_first(folder: Path) -> None:
    """Make an app's modules win over all others, ours included.

    Code of ours that is already imported carries on, but can import no more of a hidden package.
    """
    sys.path.insert(0, str(folder))
    for package in _OUR_PACKAGES:
        spec = PathFinder.find_spec(package, [str(folder)])
        if spec is None or not (spec.origin or any((folder / package).rglob("*.py"))):
            continue
        for name in [name for name in sys.modules if name.partition(".")[0] == package]:
            del sys.modules[name]
        if spec.origin is None:
            # A folder without `__init__.py` loses to an installed package wherever it stands.
            spec.submodule_search_locations = [str(folder / package)]
            sys.modules[package] = module_from_spec(spec)


@contextmanager
def coming_first(folder: Path) -> Iterator[None]:
    """`put_first` for the length of a block, after which the app's modules are forgotten."""
    path, modules = list(sys.path), dict(sys.modules)
    put_first(folder)
    try:
        yield
    finally:
        sys.path[:] = path
        own = {entry.stem for entry in folder.iterdir()} - modules.keys()
        for name in [name for name in sys.modules if name.partition(".")[0] in own]:
            del sys.modules[name]
        sys.modules.update(modules)


def load_app(reference: str, kind: type[App]) -> App:
    """The ServerApp or ClientApp at `module:attribute`."""
    try:
        app = pkgutil.resolve_name(reference)
    except Exception as error:
        raise UserError(f"{reference} cannot be loaded: {describe(error)}") from error
    if not isinstance(app, kind):
        raise UserError(f"{reference} is a {type(app).__name__}, not a {kind.__name__}")
    return app
