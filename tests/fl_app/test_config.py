from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from fl_app.config import RunConfig, load_config, read_settings, to_settings, to_toml
from fl_app.config.reference import generated
from fl_app.errors import ConfigError

KEYS = list(to_settings(RunConfig()))
PRIVATE = "privacy.epsilon=1 privacy.mode="


def load(*texts):
    return load_config(read_settings(texts))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("strategy.trim=0.6", "strategy.trim = 0.6: must be below 0.5"),
        ("train.learning_rate=1", "did you mean train.learning-rate"),
        ("num-rounds=3", "did you mean num-server-rounds"),
        ("strategy=median", "did you mean strategy.name"),
        ("train.epochs=1.5", "train.epochs = 1.5: must be a whole number"),
        ("train.epochs=true", "train.epochs = True"),
        ("train.learning-rate=nan", "train.learning-rate"),
        ("strategy.name=mean", "must be fedavg"),
        ("privacy.epsilon=1", "protects nothing while privacy.mode is none"),
        ("privacy.mode=central", "give privacy.epsilon or"),
        (f"{PRIVATE}central strategy.name=median", "use privacy.mode = local"),
        (f"{PRIVATE}central strategy.name=mine.py:Rule", "use privacy.mode = local"),
        (f"{PRIVATE}local strategy.name=scaffold", "use fedprox"),
        (f"{PRIVATE}record fraction-evaluate=1", "would escape"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(text, message):
    with pytest.raises(ConfigError) as caught:
        load(text)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_later_sources_win_and_keep_the_other_keys(tmp_path):
    file = tmp_path / "run.toml"
    file.write_text("seed = 1\n[train]\nepochs = 2\nbatch-size = 3\n")
    config = load("seed=9 task.model=cnn", str(file), "train.epochs=4")
    assert (config.seed, config.task.model) == (1, "cnn")
    assert (config.train.epochs, config.train.batch_size) == (4, 3)


values = st.booleans() | st.integers() | st.floats() | st.text() | st.integers(0, 3)


@given(st.dictionaries(st.sampled_from(KEYS) | st.text(max_size=8), values, max_size=3))
def test_any_settings_give_a_config_that_survives_saving_or_an_error(tmp_path_factory, settings):
    try:
        config = load_config(settings)
    except ConfigError as error:
        assert "\n" not in str(error)
        return
    file = tmp_path_factory.getbasetemp() / "saved.toml"
    file.write_text(to_toml(config), encoding="utf-8")
    assert load(str(file)) == config


@given(st.lists(st.sampled_from([*KEYS, *"=== '\"", "1", "-1e400"]) | st.text(max_size=3)))
@example(["\0"])
@example(["~nobody-at-all/run.toml"])
@example(["seed=", "9" * 5000])
@example(["x" * 5000, "=a.toml"])
def test_any_text_gives_a_config_or_an_error(words):
    try:
        assert isinstance(load("".join(words)), RunConfig)
    except ConfigError as error:
        assert str(error)


def test_the_lists_of_keys_are_the_schemas():
    for path, text in generated(Path(__file__).parents[2]).items():
        assert path.read_text(encoding="utf-8") == text, "run `make generated`"
