"""`flower-simulation compare`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_app.config import read_settings
from fl_app.errors import ConfigError, UserError
from simulation import options
from simulation.backend_config import client_resources

_VARY = "A key and its values. A value that ends in .toml is a file of several settings. Repeat it."
_RESUME = (
    "Carry on the comparison in this folder. Other options change its grid; its runs are kept."
)


def command(
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help=_VARY)] = None,
    seeds: Annotated[int | None, typer.Option(min=1, help="Runs of each cell. Default 1.")] = None,
    num_supernodes: options.NumSupernodes = None,
    run_config: options.RunConfig = None,
    backend: options.Backend = None,
    backend_config: options.BackendConfig = None,
    out: Annotated[Path | None, typer.Option(help="The folder to make.")] = None,
    resume: Annotated[Path | None, typer.Option(help=_RESUME)] = None,
) -> None:
    """Run every combination of some settings, and give one table, CSV file and report."""
    from fl_app.report.comparison_plan import read_plan
    from fl_app.run_folder import new_folder
    from simulation.compare.plan import make_plan, parse_axis
    from simulation.compare.runner import run_grid
    from simulation.compare.terminal import print_results

    if out and resume:
        raise ConfigError("--out and --resume exclude each other: give one folder")
    base, ray_options = read_settings(run_config or []), options.parse_json(backend_config)
    client_resources(ray_options)  # A mistake in them should leave no folder behind.
    if num_supernodes is not None:
        base["num-supernodes"] = num_supernodes
    axes, root = [parse_axis(text) for text in vary or []], Path.cwd()
    if resume:
        old = read_plan(resume)
        if (base or axes) and root != old.root:
            raise ConfigError(f"to change this comparison, run from {old.root}, as its paths do")
        base, axes, seeds, root = old.base | base, axes or old.axes, seeds or old.seeds, old.root
    plan, configs = make_plan(base, axes, seeds or 1, root)
    folder = resume or out or new_folder(Path("runs"))
    results = run_grid(
        folder,
        plan,
        configs,
        replace=resume is not None,
        backend=backend.value if backend else None,
        backend_config=ray_options,
    )
    print_results(results, folder)
    if not any(cell.runs for cell in results.cells):
        raise UserError("no run gave a result")
