"""The round loop with the real trainer, against closed forms."""

import json
import math

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fl_app.console import require_learning
from fl_app.errors import ConfigError, UserError

FULL_BATCH = "train.batch-size=10000"
JUMP = f"{FULL_BATCH} train.learning-rate=1 num-server-rounds=1"
"""One step of size 1 takes a client to the mean of its numbers."""


def theta(result):
    return result.model.theta.item()


@pytest.mark.parametrize(
    ("clients", "strategy", "answer"),
    [
        ([(100, 2), (100, 4), (100, 6)], "fedavg", 4),
        ([(900, 1), (100, 11)], "fedavg", 2),
        ([(200, 5), (300, 10), (0, 999)], "fedavg", 8),
        ([(400, 2), (600, 3), (0, 50), (1000, 1000)], "fedavg", 501.3),
        ([(400, 2), (600, 3), (0, 50), (1000, 1000)], "trimmed-mean", 3),
        ([(900, 1), (100, 11)], "fedavg strategy.max-weight=100", 6),
        *(
            ([(5, x) for x in (2, 2, 2, 2, 2, 2, 1000)], rule, 2)
            for rule in ("median", "krum", "multi-krum", "bulyan", "geometric-median")
        ),
    ],
)
def test_worked_cases(run, scalar, clients, strategy, answer):
    task = scalar("Quadratic", *([value] * count for count, value in clients))
    assert theta(run(task, JUMP, f"strategy.name={strategy}")) == pytest.approx(answer)


@pytest.mark.parametrize(("epochs", "answer"), [(1, 0.9), (2, 0.81), (3, 0.729)])
def test_local_epochs(run, scalar, epochs, answer):
    settings = f"train.epochs={epochs} train.learning-rate=0.1 num-server-rounds=1"
    assert theta(run(scalar("Quadratic", [0, 0]), FULL_BATCH, settings)) == pytest.approx(answer)


def test_one_full_batch_epoch_is_a_pooled_gradient_step(run):
    settings = f"{FULL_BATCH} num-server-rounds=1"
    pooled = run(settings, "num-supernodes=1").model
    spread = run(settings, "num-supernodes=13 task.partition=quantity").model
    torch.testing.assert_close(spread.state_dict(), pooled.state_dict(), rtol=0, atol=1e-6)


def test_opposed_clients_meet_in_the_middle(run, scalar):
    result = run(scalar("Sites", [-3] * 4, [9] * 4), "train.learning-rate=0.5")
    assert theta(result) == pytest.approx(3)
    assert [2 * site.loss for site in result.summary.client_results] == pytest.approx([36, 36])
    assert result.summary.evaluated_on == "clients"


def test_fedprox_stops_where_its_pull_balances_the_loss(run, scalar):
    settings = "num-server-rounds=1 train.epochs=200 strategy.name=fedprox strategy.mu=3"
    assert theta(run(scalar("Quadratic", [9]), settings)) == pytest.approx((9 + 3 * 1) / (1 + 3))


def test_scaffold_follows_the_papers_algorithm(run, scalar):
    optima, steps, rate = np.array([-3.0, 9.0, 4.0]), 4, 0.1
    settings = (
        f"strategy.name=scaffold train.epochs={steps} num-server-rounds=6 fraction-train=0.67"
    )
    result = run(scalar("Quadratic", *([x] for x in optima)), settings)

    from fl_app import sampling

    model, control, variates = 1.0, 0.0, np.zeros(3)
    for number, record in enumerate(result.history, 1):
        cohort = sampling.sample(3, 2, ("cohort", 0, number))
        local = np.full(2, model)
        for _ in range(steps):
            local -= rate * (local - optima[cohort] - variates[cohort] + control)
        change = -control + (model - local) / (steps * rate)
        variates[cohort] += change
        model, control = local.mean(), control + change.sum() / 3
        assert record.metrics["theta"] == pytest.approx(model)


def test_the_servers_adam_is_torchs(run, scalar):
    settings = "num-server-rounds=5 server.optimizer=adam server.learning-rate=0.3"
    reference = torch.ones(1, dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([reference], 0.3, betas=(0.9, 0.99), eps=1e-3)
    for _ in range(5):
        reference.grad = 0.1 * (reference.detach() - 7)
        adam.step()
    assert theta(run(scalar("Quadratic", [7]), settings)) == pytest.approx(reference.item())


def test_a_failing_or_diverging_client_is_left_out_with_its_reason(run, scalar):
    result = run(scalar("OwnStep", [5], [13], [math.nan], []), JUMP)
    reasons = {left.client: left.reason for left in result.history[0].left_out}
    assert reasons == {
        "client-1": "error: ValueError: thirteen",
        "client-2": "NaN or Inf in the update",
        "client-3": "no examples",
    }
    assert theta(result) == 5


@pytest.mark.parametrize(
    ("clients", "settings", "cause"),
    [
        ([[], []], "", "no examples"),
        ([[13]], "", "thirteen"),
        ([[2], [4], []], "strategy.name=trimmed-mean", "needs 3, and had 2"),
    ],
)
def test_a_run_that_never_learns_goes_on_and_then_says_why(run, scalar, clients, settings, cause):
    result = run(scalar("OwnStep", *clients), "num-server-rounds=3", settings)
    assert [record.skipped is not None for record in result.history] == [True] * 3
    assert theta(result) == 1
    with pytest.raises(UserError, match=f"nothing was learned.*{cause}"):
        require_learning(result.summary)


def test_the_run_folder_holds_the_documented_files(run):
    result = run("num-server-rounds=5 evaluate-every=2 fraction-train=0.5")
    lines = [
        json.loads(line) for line in (result.folder / "metrics.jsonl").read_text().splitlines()
    ]
    assert [line["round"] for line in lines if line["accuracy"] is not None] == [2, 4, 5]
    assert {line["bytes_down"] for line in lines} == {10 * 4 * result.summary.parameters}
    summary = json.loads((result.folder / "summary.json").read_text())
    assert (summary["rounds"], summary["accuracy"]) == (5, lines[-1]["accuracy"])

    dense = [nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)]
    plain = nn.Sequential(nn.Flatten(), *dense)
    plain.load_state_dict(safetensors.torch.load_file(result.folder / "model.safetensors"))
    images, labels = result.task.server_data().tensors
    accuracy = (plain(images).argmax(1) == labels).double().mean().item()
    assert summary["accuracy"] == pytest.approx(accuracy)
    # The clients' held-out examples are a split of the server's.
    assert lines[-1]["federated"]["accuracy"] == pytest.approx(accuracy)


def test_the_seed_fixes_every_bit_and_nothing_else_does(run):
    def model(settings):
        result = run("num-server-rounds=3 fraction-train=0.5", settings)
        return (result.folder / "model.safetensors").read_bytes()

    assert model("seed=1") == model("seed=1 evaluate-every=3") != model("seed=2")


def test_random_augmentation_follows_the_seed(run, scalar):
    results = [run(scalar("Augmented", [], []), JUMP, f"seed={seed}") for seed in (1, 1, 2)]
    assert theta(results[0]) == theta(results[1]) != theta(results[2])


def test_one_client_that_cannot_evaluate_is_named_and_the_rest_are_scored(run, scalar, caplog):
    result = run(scalar("Fussy", [1], [13]), JUMP)
    assert [site.client for site in result.summary.client_results] == ["client-0"]
    assert "client-1 is left out of evaluation: ValueError: thirteen" in caplog.messages
    with pytest.raises(UserError, match=r"evaluation failed at client-0.*thirteen"):
        run(scalar("Fussy", [13]), JUMP)


def test_a_setting_without_effect_is_named(run, scalar, caplog):
    run(scalar("Quadratic", [1]), JUMP, "strategy.trim=0.3")
    assert caplog.messages == ["strategy.trim = 0.3 has no effect, since strategy.name is fedavg."]


def test_a_robust_cohort_that_cannot_fit_in_memory_is_refused(run):
    with pytest.raises(ConfigError, match=r"all 10,000,000 updates.*lower fraction-train"):
        run("num-supernodes=10000000 task.examples-per-client=5 strategy.name=median")
