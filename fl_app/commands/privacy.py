"""`fl-app privacy`."""

import json
from enum import StrEnum
from typing import Annotated

import typer


class Mode(StrEnum):
    """A privacy mode."""

    CENTRAL = "central"
    LOCAL = "local"
    RECORD = "record"


def command(
    rounds: Annotated[
        int, typer.Option(help="Rounds; for local, a client's own; for record, all its SGD steps.")
    ],
    noise_multiplier: Annotated[float | None, typer.Option(help="Find this noise's ε.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="Find the noise for this ε.")] = None,
    sample_rate: Annotated[
        float, typer.Option(help="The share of clients in a round; for record, of examples a step.")
    ] = 1.0,
    delta: Annotated[float, typer.Option(help="The δ of (ε, δ).")] = 1e-5,
    mode: Annotated[Mode, typer.Option(help="Who is protected from whom.")] = Mode.CENTRAL,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Plan a privacy budget without training."""
    from fl_app.privacy.planning import plan

    found = plan(mode.value, epsilon, noise_multiplier, sample_rate, rounds, delta)
    if as_json:
        print(json.dumps(found.model_dump()))
        return
    print(f"{found.mode} privacy: ε = {found.epsilon:.6g} at δ = {found.delta:g}")
    print(f"noise multiplier {found.noise_multiplier:.6g}", *found.notes, sep="\n")
