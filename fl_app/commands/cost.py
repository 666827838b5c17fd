"""`fl-app cost`."""

from pathlib import Path
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter
from rich.filesize import decimal

from fl_app.config import RunConfig, anchored, load_config, read_settings
from fl_app.cost import FLOAT32_BYTES, Traffic, against_raw_data, plan_traffic
from fl_app.errors import ConfigError

_SUFFIXES = {"k": "e3", "K": "e3", "M": "e6", "B": "e9"}


def _count(text: str) -> int:
    """`5000000`, `5,000,000`, `5e6` or `5M`."""
    groups = text.strip().split(",")
    plain = "".join(groups)
    value = float(plain[:-1] + _SUFFIXES.get(plain[-1:], plain[-1:]))
    if not (value.is_integer() and 1 <= value <= 1e15) or any(len(g) != 3 for g in groups[1:]):
        raise typer.BadParameter(f"{text!r} is not a whole number from 1 to 1e15, such as 5M")
    return int(value)


def _size(text: str) -> int:
    """`120000`, `120KB` or `1.5 MiB`."""
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except (ValueError, OverflowError):
        size = ByteSize(0)
    # The parser stops at a comma, and would read 120,000 as 120.
    if not 1 <= size <= 1e15 or not text.replace(" ", "").replace(".", "", 1).isalnum():
        raise typer.BadParameter(f"{text!r} is not a size such as 120KB")
    return size


def _number(*names: str, help: str) -> object:
    return typer.Option(*names, parser=_count, metavar="N", help=help)


def command(
    run_config: Annotated[
        list[str] | None,
        typer.Option("--run-config", "-c", help="'key=value key=value' or a TOML file."),
    ] = None,
    clients: Annotated[
        int | None, _number("--clients", "--num-supernodes", help="Short for num-supernodes.")
    ] = None,
    rounds: Annotated[int | None, _number(help="Short for num-server-rounds.")] = None,
    parameters: Annotated[
        int | None, _number(help="A float32 model of this size, in place of the task.")
    ] = None,
    examples: Annotated[int | None, _number(help="All clients' examples together.")] = None,
    example_size: Annotated[
        int | None, typer.Option(parser=_size, metavar="SIZE", help="One example, such as 120KB.")
    ] = None,
) -> None:
    """Work out a run's traffic, and compare it with centralising the data."""
    settings = read_settings(run_config or [])
    given = {"num-supernodes": clients, "num-server-rounds": rounds}
    settings |= {key: value for key, value in given.items() if value}
    config = anchored(load_config(settings), Path.cwd())
    if (examples is None) != (example_size is None):
        raise ConfigError("--examples and --example-size: give both, or neither")
    raw = examples * example_size if examples and example_size else None
    if parameters is None:
        traffic, raw = _of_task(config, raw)
    elif config.num_supernodes is None:
        raise ConfigError("--parameters: also give --clients")
    else:
        size = parameters * FLOAT32_BYTES
        traffic = plan_traffic(config, config.num_supernodes, size, size)

    total = traffic.down + traffic.up
    control = f", and {decimal(traffic.control)} of control variate down" if traffic.control else ""
    about = " on average" if config.privacy.mode == "central" else ""
    print(f"A transfer  {decimal(traffic.model)}{control}")
    print(f"A round     {decimal(traffic.each_round)} for {traffic.cohort:,.10g} clients{about}")
    print(f"The run     {decimal(total)} in {traffic.rounds:,} rounds", end="")
    print(f" ({traffic.down:,} bytes down, {traffic.up:,} up)")
    unknown = "Give --examples and --example-size to compare with centralising the data."
    print(against_raw_data(total, raw) if raw else unknown)
    print("Not counted: message headers, and one transfer to each client that evaluates.")


def _of_task(config: RunConfig, raw: int | None) -> tuple[Traffic, int | None]:
    """Build the task's model. Its data is read only for what the user has not said."""
    from fl_app.census import take_census
    from fl_app.tasks.catalogue import build_model, build_task, layout_of

    task = build_task(config)
    model_needs_rows = config.task.name == "table" and not config.task.schema_file
    if (raw is None or model_needs_rows) and not config.private:
        task.load()
        raw = raw or take_census(task).data_bytes
    layout = layout_of(build_model(task), config)
    clients = config.num_supernodes or len(task.clients())
    return plan_traffic(config, clients, layout.nbytes, layout.trained * layout.dtype.itemsize), raw
