"""`fl-app predict`."""

import sys
from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(help="The folder of a run on tables.")],
    file: Annotated[Path, typer.Argument(help="A CSV or Parquet file. It needs no label.")],
    keep: Annotated[
        list[str] | None, typer.Option(help="A column to copy, such as an id. It can repeat.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new file to write, not the screen.")] = None,
) -> None:
    """Apply a run's model to a table, and write the predictions as CSV."""
    from fl_app.tables.prediction import as_text, predict

    predictions = as_text(predict(run, file, keep or ()))
    if out is None:
        sys.stdout.write(predictions.write_csv())
        return
    with out.open("xb") as written:
        predictions.write_csv(written)
