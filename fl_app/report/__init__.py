"""`report.html`, for a run or a comparison: one file that opens offline."""

from pathlib import Path

REPORT = "report.html"


def write_report(folder: Path) -> Path:
    """Write the report of a run folder or a comparison folder, from what the folder holds."""
    # Imported here, so that only those who draw wait for the plotting library.
    from fl_app.report import comparison, comparison_page, comparison_plan, run_page, template
    from fl_app.run_folder import read_run
    from fl_app.storage import write_whole

    if (folder / comparison_plan.PLAN).exists():
        page = comparison_page.page(comparison.read_results(folder))
    else:
        page = run_page.page(folder.resolve().name, read_run(folder))
    write_whole(folder / REPORT, template.render(page), durable=False)
    return folder / REPORT
