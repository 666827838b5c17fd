"""The `fl-app` command. Each module of `fl_app.commands` is one subcommand."""

import importlib
import pkgutil

import typer

from fl_app import commands
from fl_app.errors import exit_on_error


def main() -> None:
    """Run `fl-app`."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
    app.callback(help="Start a project, plan a run, and use its results.")(lambda: None)
    for module in pkgutil.iter_modules(commands.__path__):
        app.command(module.name)(importlib.import_module(f"fl_app.commands.{module.name}").command)
    with exit_on_error():
        app()
