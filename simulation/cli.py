"""The `flower-simulation` command."""

import faulthandler
import signal
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from fl_app.config import Settings, anchored, load_config, read_settings
from fl_app.errors import exit_on_error
from simulation import options
from simulation.compare.cli import command as compare
from simulation.imports import uncollected

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command("compare")(compare)


@app.callback(invoke_without_command=True)
def run(
    context: typer.Context,
    app: Annotated[Path | None, typer.Option(help="Run the Flower app in this folder.")] = None,
    num_supernodes: options.NumSupernodes = None,
    run_config: options.RunConfig = None,
    backend: options.Backend = None,
    backend_config: options.BackendConfig = None,
    out: Annotated[Path | None, typer.Option(help="The run folder to make.")] = None,
    resume: Annotated[Path | None, typer.Option(help="Carry on the run in this folder.")] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Log more.")] = False,
) -> None:
    """Train a model over virtual clients. With no arguments, a demo on handwritten digits."""
    if context.invoked_subcommand:
        options.refuse_before_subcommand(context)
        return None
    settings, ray_options = read_settings(run_config or []), options.parse_json(backend_config)
    name = backend.value if backend else None
    if app is not None:
        if (own := options.own_app_settings(app)) is None:
            options.refuse_for_foreign_app(out=out, resume=resume)
            from simulation.foreign import run_app

            return run_app(app, num_supernodes, settings, name, ray_options, verbose)
        settings = own | settings
    if num_supernodes is not None:
        settings["num-supernodes"] = num_supernodes
    return _simulate(settings, out, resume, name, ray_options, verbose)


def _simulate(
    settings: Settings,
    out: Path | None,
    resume: Path | None,
    backend: str | None,
    backend_config: dict[str, Any],
    verbose: bool,
) -> None:
    from fl_app import console
    from fl_app.run_folder import read_config
    from simulation.backends import open_backend

    # Before Ray or torch is imported, so that a mistake is told at once.
    config = read_config(resume) if resume else anchored(load_config(settings), Path.cwd())
    console.show_log("fl_app", "simulation", verbose=verbose)
    with ExitStack() as stack:
        with uncollected():
            # Ray first: its workers import torch while this process does.
            workers = stack.enter_context(open_backend(backend, backend_config))
            from simulation.api import simulate
        on_round = stack.enter_context(console.progress(config))
        result = simulate(settings, out=out, resume=resume, backend=workers, on_round=on_round)
    console.print_summary(result.summary, result.folder)
    console.require_learning(result.summary)


def main() -> None:
    """Run `flower-simulation`."""
    faulthandler.enable()  # If a model crashes the interpreter, say where.
    for ending in (signal.SIGTERM, signal.SIGHUP):  # Clean up as after Ctrl-C.
        if signal.getsignal(ending) is signal.SIG_DFL:
            signal.signal(ending, signal.default_int_handler)
    with exit_on_error():
        app()
