"""`fl-app config`."""

import textwrap
from typing import Annotated

import typer


def command(
    run_config: Annotated[
        list[str] | None,
        typer.Option("--run-config", "-c", help="Check these settings, and print them in full."),
    ] = None,
) -> None:
    """List every setting with its default, or check a run config."""
    from fl_app.config import load_config, read_settings, to_toml
    from fl_app.config.reference import keys

    if run_config:
        print(to_toml(load_config(read_settings(run_config))), end="")
        return
    for key in keys():
        comment = f"{key.meaning} ({key.values})".replace("`", "")
        print(textwrap.fill(comment, 100, initial_indent="# ", subsequent_indent="# "))
        print(f"{key.name} = {key.default}\n")
