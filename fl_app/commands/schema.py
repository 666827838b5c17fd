"""`fl-app schema`."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    sample: Annotated[Path, typer.Argument(help="A CSV or Parquet file, or a folder of them.")],
    label: Annotated[str, typer.Option(help="The column to predict.")],
    site: Annotated[str | None, typer.Option(help="The column that names a row's site.")] = None,
    out: Annotated[Path | None, typer.Option(help="A new file to write, not the screen.")] = None,
) -> None:
    """Draft a schema file from sample rows.

    The draft shows the sample's categories, means and deviations, and every site will see it.
    """
    from fl_app.tables.drafting import draft_schema
    from fl_app.tables.reading import read_tables

    text = draft_schema(read_tables(sample, [label]), label, site).to_toml()
    if out is None:
        typer.echo(text, nl=False)
        return
    with out.open("x", encoding="utf-8") as file:
        file.write(text)
