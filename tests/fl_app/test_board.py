import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from simulation import simulate


def scalars(tmp_path, settings):
    settings = f"num-server-rounds=3 task.model=logistic tensorboard=true {settings}"
    result = simulate(settings, out=tmp_path / "run", backend="inline", report=False)
    events = EventAccumulator(str(result.folder / "tensorboard")).Reload()
    tags = events.Tags()["scalars"]
    return result.history, {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in tags}


def test_tensorboard_reads_the_records_numbers(tmp_path):
    history, found = scalars(tmp_path, "evaluate-every=2")
    assert found["accuracy"] == pytest.approx({2: history[1].accuracy, 3: history[2].accuracy})
    assert found["voters"] == {1: 20, 2: 20, 3: 20}


def test_a_private_run_writes_no_more_than_its_records(tmp_path):
    settings = "privacy.mode=central privacy.epsilon=4 privacy.reproducible-noise=true"
    _, found = scalars(tmp_path, settings)
    assert set(found) == {"accuracy", "loss", "epsilon_NOT_PRIVATE"}
