"""From `--vary` to the cells of a grid, and the config of each run."""

import hashlib
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from fl_app.config import RunConfig, Settings, anchored, load_config, read_settings, to_toml
from fl_app.config.loading import fields, unknown_key
from fl_app.config.sources import PATH_KEYS, parse_value
from fl_app.errors import ConfigError
from fl_app.report.comparison_plan import Axis, Cell, Plan, Variant

MAX_RUNS = 10_000


def parse_axis(text: str) -> Axis:
    """`KEY=A,B`. A value that ends in `.toml` is a file of settings, named after the file."""
    name, equals, values = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise ConfigError(f"--vary {text!r}: must be KEY=A,B, such as strategy.name=fedavg,median")
    variants = [_variant(name, value.strip()) for value in values.split(",")]
    labels = [variant.label for variant in variants]
    if len(set(labels)) < len(labels):
        raise ConfigError(f"--vary {name}: {max(labels, key=labels.count)!r} is given twice")
    return Axis(name=name, variants=variants)


def _variant(name: str, value: str) -> Variant:
    if value.endswith(".toml") and name not in PATH_KEYS:
        return Variant(label=Path(value).stem, settings=read_settings([value]))
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return Variant(label=value[1:-1] or "unset", settings={name: value[1:-1]})
    return Variant(label=value or "unset", settings={name: parse_value(value)})


def make_plan(
    base: Settings, axes: Sequence[Axis], seeds: int, root: Path
) -> tuple[Plan, dict[str, RunConfig]]:
    """The plan, and each run's config by its folder, with all of one seed before the next.

    A folder is named after its whole config, so cells that come to the same config share their
    runs, and a run is never taken for one with other settings.
    """
    _check(base, axes, seeds)
    cells, by_seed = [], [dict[str, RunConfig]() for _ in range(seeds)]
    for variants in itertools.product(*(axis.variants for axis in axes)):
        labels = [variant.label for variant in variants]
        try:
            config = anchored(load_config(_settings(base, variants)), root)
        except ConfigError as error:
            cells.append(Cell(labels=labels, refused=str(error)))
            continue
        runs = []
        for offset, configs in enumerate(by_seed):
            seeded = config.model_copy(update={"seed": config.seed + offset})
            runs.append(_folder(seeded))
            configs[runs[-1]] = seeded
        cells.append(Cell(labels=labels, runs=runs))
    if all(cell.refused for cell in cells):
        raise ConfigError(f"every cell is refused; the first: {cells[0].refused}")
    plan = Plan(base=base, root=root, axes=list(axes), seeds=seeds, cells=cells)
    return plan, {name: config for configs in by_seed for name, config in configs.items()}


def _check(base: Settings, axes: Sequence[Axis], seeds: int) -> None:
    if not axes:
        raise ConfigError("nothing to compare: give --vary, such as strategy.name=fedavg,median")
    runs = seeds * math.prod(len(axis.variants) for axis in axes)
    if not 1 <= runs <= MAX_RUNS:
        raise ConfigError(f"the grid has {runs:,} runs, and must have 1 to {MAX_RUNS:,}")
    varied = [key for a in axes for key in {key for v in a.variants for key in v.settings}]
    known = [key for key, _ in fields()]
    for key in [*base, *varied]:
        if key not in known:
            raise ConfigError(unknown_key(key, known))
        if varied.count(key) > 1:
            raise ConfigError(f"{key}: two --vary options set it, so one would have no effect")
    if "seed" in varied:
        raise ConfigError("seed: it cannot be varied; --seeds N runs every cell with N seeds")


def _settings(base: Settings, variants: Sequence[Variant]) -> Settings:
    varied = {key: value for variant in variants for key, value in variant.settings.items()}
    settings = base | varied
    # Only where the grid itself turns privacy off. A forgotten mode must still be refused.
    if varied.get("privacy.mode") == "none":
        return {key: value for key, value in settings.items() if not key.startswith("privacy.")}
    return settings


def _folder(config: RunConfig) -> str:
    rule = re.sub(r"[^\w-]", "", config.strategy.name.rpartition(":")[2])
    digest = hashlib.sha256(to_toml(config).encode()).hexdigest()[:12]
    return f"runs/{rule}-{config.attack.name}-seed{config.seed}-{digest}"
