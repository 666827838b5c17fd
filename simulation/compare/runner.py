"""Running a grid: each run that has not ended yet, then the CSV and the report."""

from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from fl_app.config import RunConfig
from fl_app.errors import UserError
from fl_app.report import comparison_tables, write_report
from fl_app.report.comparison import Results, ended, read_results
from fl_app.report.comparison_plan import PLAN, Plan, read_plan
from fl_app.run_folder import held, read_run
from fl_app.storage import PARTIAL, write_whole
from simulation.compare.scheduling import outcomes
from simulation.compare.terminal import progress


def run_grid(
    folder: Path,
    plan: Plan,
    configs: Mapping[str, RunConfig],
    *,
    replace: bool,
    backend: str | None,
    backend_config: Mapping[str, Any],
) -> Results:
    """Carry a comparison on from wherever its folder stands. Runs that failed are tried again.

    Args:
        replace: whether the folder may hold another plan, whose runs are then reused.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with held(folder):
        if not replace:
            _check_free(folder, plan)
        failures: dict[str, str] = {}
        _save(folder, plan, failures)
        pending = {name: config for name, config in configs.items() if not _ended(folder / name)}
        endings = outcomes(folder, pending, backend, backend_config)
        try:
            with progress(plan, folder, len(pending)) as on_run, closing(endings):
                for name, failure in endings:
                    if failure:
                        failures[name] = failure
                        _save(folder, plan, failures)
                    on_run(name, failure)
        finally:
            results = read_results(folder)
            # With the mark, spreadsheets read the file as UTF-8.
            table = comparison_tables.to_csv(results).encode("utf-8-sig")
            write_whole(folder / comparison_tables.CSV, table)
            write_report(folder)
    return results


def _check_free(folder: Path, plan: Plan) -> None:
    if not (folder / PLAN).exists():
        if any(not file.name.endswith(PARTIAL) for file in folder.iterdir()):
            raise UserError(f"{folder} is not empty, and holds no comparison; choose another --out")
    elif read_plan(folder).cells != plan.cells:
        raise UserError(
            f"{folder} holds another comparison; choose another --out, or give --resume in its "
            "place to change that grid and keep its runs"
        )


def _save(folder: Path, plan: Plan, failures: dict[str, str]) -> None:
    stored = plan.model_copy(update={"failures": failures})
    write_whole(folder / PLAN, stored.model_dump_json(indent=2) + "\n")


def _ended(path: Path) -> bool:
    with suppress(UserError):  # Trying to resume it will tell what is wrong.
        return ended(read_run(path).summary)
    return False
