"""`fl-app report`."""

from pathlib import Path
from typing import Annotated

import typer

from fl_app.report import write_report


def command(
    folder: Annotated[Path, typer.Argument(help="The folder of a run or of a comparison.")],
) -> None:
    """Rebuild a folder's report.html, also while it is running."""
    print(write_report(folder))
