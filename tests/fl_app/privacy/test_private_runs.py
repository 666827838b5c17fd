"""What private runs spend, add and tell."""

import json
import logging
import math

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant

from fl_app import console
from fl_app.errors import ConfigError, UserError
from fl_app.tasks.catalogue import build_model

MODES = ["central", "local", "record"]


def opacus_epsilon(multiplier, rate, steps):
    accountant = PRVAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(1e-5, eps_error=0.01)


def charges(result):
    return [json.loads(line) for line in (result.folder / "privacy.jsonl").read_text().splitlines()]


def flat(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("mode", "multiplier", "deviation", "epsilon"),
    [("central", 0.05, 0.001, 284.39), ("local", 0.05, 0.00707, 969.65), ("local", 0.5, 0.0707, 0)],
)
@pytest.mark.parametrize("empty", [0, 1])
def test_the_noise_case_with_or_without_data(run, mode, multiplier, deviation, epsilon, empty):
    result = run(
        f"privacy.mode={mode} privacy.clip=1 privacy.noise-multiplier={multiplier}",
        f"num-supernodes=50 num-server-rounds=1 train.learning-rate=1e-9 attack.empty={empty}",
    )
    noise = flat(result.model) - flat(build_model(result.task))
    assert noise.std().item() == pytest.approx(deviation, rel=0.02)
    assert result.summary.learned
    assert "no real protection" in result.summary.notes[0]
    if epsilon:
        assert result.summary.epsilon == pytest.approx(epsilon, abs=0.005)


def test_central_spends_its_budget_and_opacus_agrees(run, scalar):
    task = scalar("Linear", *[[1]] * 10)
    result = run(task, "privacy.mode=central privacy.epsilon=2 fraction-train=0.2")
    spent = [record.epsilon for record in result.history]
    assert result.summary.status == "finished"
    assert spent == sorted(set(spent))
    assert 1.99 < spent[-1] <= 2
    expected = opacus_epsilon(result.summary.privacy.noise_multiplier, 0.2, 50)
    assert spent[-1] == pytest.approx(expected, abs=0.02)


def test_central_divides_by_the_public_population(run, scalar):
    settings = "privacy.mode=central privacy.noise-multiplier=0.001 privacy.clip=1"
    result = run(
        scalar("Linear", [50], [math.nan], [], [50] * 7),
        f"{settings} privacy.population=8 num-server-rounds=1 train.learning-rate=1",
    )
    assert result.model.theta.item() == pytest.approx(1 - 2 / 8, abs=1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_a_run_stops_with_its_model_before_it_overspends(run, scalar, mode):
    settings = f"privacy.mode={mode} privacy.noise-multiplier=10 evaluate-every=100"
    task = scalar("Linear", [1, 2], [3])
    result = run(task, settings, "privacy.epsilon=1.5")
    rounds = result.summary.rounds
    assert (result.summary.status, len(result.history)) == ("budget spent", rounds)
    assert result.history[-1].metrics["theta"] == result.model.theta.item()
    longer = run(task, settings, f"num-server-rounds={rounds + 1}")
    assert result.summary.epsilon <= 1.5 < longer.summary.epsilon
    assert run(resume=result.folder).summary.rounds == rounds


def test_local_counts_each_clients_own_rounds_without_sampling(run, scalar):
    result = run(
        scalar("Linear", *[[1]] * 6),
        "privacy.mode=local privacy.epsilon=3 privacy.max-participations=2 fraction-train=0.5",
    )
    names = [name for line in charges(result) for use in line["uses"] for name in use["clients"]]
    assert set(np.unique(names, return_counts=True)[1]) == {2}
    assert result.summary.status == "budget spent"
    expected = opacus_epsilon(result.summary.privacy.noise_multiplier / 2, 1, 2)
    assert result.summary.epsilon == pytest.approx(expected, abs=0.02)


def test_record_reports_the_client_that_has_spent_most(run, scalar):
    result = run(
        scalar("Linear", [1] * 100, [1] * 35, []),
        "privacy.mode=record privacy.noise-multiplier=1.5 num-server-rounds=3 train.epochs=2",
    )
    assert result.summary.epsilon == pytest.approx(opacus_epsilon(1.5, 1 / 4, 24), abs=0.02)


def test_record_calibrates_each_client_for_its_size(run, scalar):
    task = scalar("Linear", [1] * 100, [1] * 35)
    result = run(task, "privacy.mode=record privacy.epsilon=2 num-server-rounds=3")
    for use in charges(result)[0]["uses"]:
        spent = opacus_epsilon(use["noise_multiplier"], use["rate"], 3 * use["steps"])
        assert spent == pytest.approx(2, abs=0.02)
    assert result.summary.status == "finished"


@pytest.mark.parametrize("mode", MODES)
def test_noise_owes_nothing_to_the_seed_unless_the_run_is_marked(run, scalar, mode):
    task = scalar("Linear", [1, 2])
    settings = f"privacy.mode={mode} privacy.noise-multiplier=9 num-server-rounds=1"
    assert len({run(task, settings).model.theta.item() for _ in range(2)}) == 2
    marked = [run(task, settings, "privacy.reproducible-noise=true") for _ in range(2)]
    assert marked[0].model.theta == marked[1].model.theta
    assert marked[0].history[0].not_private
    assert marked[0].summary.notes[0].startswith("NOT PRIVATE")


@pytest.mark.parametrize(("spent", "shown"), [(1.2301, "1.24"), (0.1, "0.1"), (math.inf, "inf")])
def test_the_progress_line_never_rounds_epsilon_down(run, scalar, capsys, spent, shown):
    result = run(scalar("Sites", [1], [2]), "num-server-rounds=1")
    with console.progress(result.task.config) as on_round:
        on_round(result.history[0].model_copy(update={"epsilon": spent}))
    assert capsys.readouterr().out.split()[-2:] == ["ε", shown]


@pytest.mark.parametrize("mode", MODES)
def test_outputs_differ_between_data_sets_only_through_the_model(run, scalar, mode, caplog, capsys):
    def told(*clients):
        caplog.clear()
        settings = f"privacy.mode={mode} privacy.noise-multiplier=9 num-server-rounds=3"
        with caplog.at_level(logging.INFO):
            result = run(scalar("Sites", *clients), settings)
        console.print_summary(result.summary, "folder")
        lines = capsys.readouterr().out.splitlines()
        free = {"loss", "metrics"} | (set() if mode == "central" else {"seconds"})
        records = [record.model_dump(exclude=free) for record in [*result.history, result.summary]]
        files = sorted(path.name for path in result.folder.rglob("*"))
        return records, files, caplog.messages, lines[2:]

    other = ([7, 7], [math.nan], [9]) if mode == "record" else ([7] * 30, [math.nan], [])
    assert told([1, 2], [3], [4]) == told(*other)


def test_the_charge_is_on_disk_before_any_client_trains(run, scalar, tmp_path):
    settings = "privacy.mode=central privacy.noise-multiplier=5 round-timeout=0.05"
    run(scalar("OwnStep", [1]), "num-server-rounds=1")  # Torch's first step imports for seconds.
    spent = []
    for options in ({"out": tmp_path / "run"}, {"resume": tmp_path / "run"}):
        with pytest.raises(UserError, match="did not end"):
            run(*([scalar("OwnStep", [14]), settings] if "out" in options else []), **options)
        summary = json.loads((tmp_path / "run" / "summary.json").read_text())
        assert (summary["status"], summary["error"]) == ("failed", None)
        spent.append(summary["epsilon"])
    assert spent == pytest.approx([opacus_epsilon(5, 1, n) for n in (1, 2)], abs=0.02)


@pytest.mark.parametrize("keep", [0, 2])
def test_a_shortened_ledger_is_refused(run, scalar, keep):
    result = run(
        scalar("Linear", [1]), "privacy.mode=central privacy.epsilon=1 num-server-rounds=3"
    )
    ledger = result.folder / "privacy.jsonl"
    ledger.write_text("".join(ledger.read_text().splitlines(keepends=True)[:keep]))
    with pytest.raises(UserError, match=f"has {keep} of 3 charges"):
        run(resume=result.folder)


@pytest.mark.parametrize("mode", ["central", "local"])
def test_a_clients_buffer_never_reaches_the_scores(run, scalar, mode):
    settings = f"privacy.mode={mode} privacy.epsilon=1 num-server-rounds=1"
    result = run(scalar("Remembering", [1e6]), settings)
    assert result.summary.metrics["theta"] == result.model.theta.item()


def test_record_refuses_a_model_that_writes_to_itself(run, scalar):
    with pytest.raises(UserError, match="changes its own parameters or buffers"):
        run(scalar("Remembering", [1]), "privacy.mode=record privacy.epsilon=1")


def test_unsound_models_and_steps_are_refused_before_a_folder_exists(run, scalar, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def net(): return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, 10))\n"
    )
    out = tmp_path / "run"
    for mode in MODES:
        with pytest.raises(ConfigError, match="use GroupNorm"):
            run(f"task.model={tmp_path}/net.py:net privacy.mode={mode} privacy.epsilon=1", out=out)
    with pytest.raises(ConfigError, match="own train_step"):
        run(scalar("OwnStep", [1]), "privacy.mode=record privacy.epsilon=1", out=out)
    assert not out.exists()
