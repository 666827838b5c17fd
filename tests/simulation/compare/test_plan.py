from pathlib import Path

import pytest

from fl_app.config import load_config, read_settings
from fl_app.errors import ConfigError
from simulation.compare.plan import make_plan, parse_axis

PRESETS = sorted((Path(__file__).parents[3] / "examples" / "presets").glob("*.toml"))


def planned(*axes, base="", seeds=1):
    return make_plan(read_settings([base]), [parse_axis(axis) for axis in axes], seeds, Path.cwd())


def test_every_cell_gets_the_same_seeds_and_one_seed_ends_before_the_next():
    _, configs = planned("strategy.name=fedavg, median", base="seed=7", seeds=2)
    assert [(config.strategy.name, config.seed) for config in configs.values()] == [
        *[("fedavg", 7), ("median", 7)],
        *[("fedavg", 8), ("median", 8)],
    ]


def test_cells_without_privacy_drop_its_keys_and_share_their_runs():
    plan, configs = planned(
        "privacy.mode=none,central", "privacy.epsilon=1,4", base="privacy.clip=1"
    )
    assert [config.privacy.epsilon for config in configs.values()] == [None, 1, 4]
    assert plan.cells[0].runs == plan.cells[1].runs


def test_a_forgotten_privacy_mode_is_still_refused():
    with pytest.raises(ConfigError, match=r"every cell is refused.*protects nothing"):
        planned("privacy.epsilon=1,4")


def test_an_unsound_cell_is_refused_alone():
    plan, configs = planned("strategy.name=fedavg,median", base="strategy.mixing=nearest")
    assert "fedavg is not one" in plan.cells[0].refused
    assert [config.strategy.name for config in configs.values()] == ["median"]


def test_a_file_is_a_value_of_several_keys(tmp_path):
    (tmp_path / "mixed.toml").write_text('[strategy]\nname = "median"\nmixing = "nearest"')
    plan, configs = planned(f"strategy.name=median,{tmp_path}/mixed.toml")
    assert [cell.labels for cell in plan.cells] == [["median"], ["mixed"]]
    assert [config.strategy.mixing for config in configs.values()] == ["none", "nearest"]


def test_a_schema_file_is_a_plain_value():
    assert parse_axis("task.schema=a.toml").variants[0].settings == {"task.schema": "a.toml"}


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ([], "nothing to compare"),
        (["strategy.name"], "must be KEY=A,B"),
        (["strategy=fedavg,median"], "did you mean strategy.name"),
        (["strategy.name=median,median"], "'median' is given twice"),
        (["strategy.trim=0.1,0.2", "strategy.trim=0.3"], "two --vary options set it"),
        (["seed=1,2"], "--seeds N"),
        (["rule=absent.toml"], "absent.toml: No such file"),
        ([f"train.{key}=" + ",".join(map(str, range(101))) for key in "ab"], "10,201 runs"),
    ],
)
def test_a_mistake_is_named(axes, message):
    with pytest.raises(ConfigError, match=message):
        planned(*axes)


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_each_preset_is_a_valid_config(preset):
    assert load_config(read_settings([str(preset)])) != load_config({})
