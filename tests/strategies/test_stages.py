"""The layout, the intake, the server optimisers and saved state, without Flower."""

import pickle

import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from strategies import Updates, matrix, optimizers, rules, threads
from strategies.aggregator import Aggregator
from strategies.intake import Intake, Tally
from strategies.layout import Kind, Layout
from strategies.privacy.central import CentralPrivacy
from strategies.privacy.noise import Noise
from strategies.scaffold import Scaffold, ServerControl
from strategies.updates import Rejection, Sender


def batch(seed, rows=9, width=6):
    values = torch.randn(rows, width, generator=torch.Generator().manual_seed(seed))
    return Updates.of([Sender(f"{seed}-{i}", 1 + i) for i in range(rows)], values)


def test_a_layout_knows_trained_frozen_tied_and_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[2].weight = model[1].weight
    model[1].bias.requires_grad_(False)
    model.register_buffer("mask", torch.tensor([-torch.inf]))
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    layout = Layout.of_module(model)
    assert {entry.name: entry.kind for entry in layout.entries} == {
        **dict.fromkeys(["0.weight", "0.bias", "1.weight"], Kind.TRAINED),
        **dict.fromkeys(["0.running_mean", "0.running_var"], Kind.FLOAT_BUFFER),
        "0.num_batches_tracked": Kind.INTEGER_BUFFER,
    }
    assert (layout.trained, layout.size, layout.nbytes) == (8, 13, 12 * 4 + 8)
    assert Layout.of_module(model, buffers=False).size == 8


def test_adding_an_update_undoes_subtracting():
    old = {"n": torch.tensor(2**60), "w": torch.ones(2, 2).half(), "on": torch.tensor([True])}
    new = {"n": old["n"] + 3, "w": torch.eye(2).half(), "on": torch.tensor([False])}
    layout, update = Layout.of_weights(old), torch.empty(6)
    layout.subtract(new, old, out=update)
    assert update.tolist() == [0, -1, -1, 0, 3, -1]
    torch.testing.assert_close(layout.add(old, update), new, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        (optimizers.Sgd(0.5), torch.optim.SGD, {"lr": 0.5}),
        (optimizers.Sgd(0.5, 0.9), torch.optim.SGD, {"lr": 0.5, "momentum": 0.9}),
        (optimizers.Adam(), torch.optim.Adam, {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-3}),
        (optimizers.Adagrad(), torch.optim.Adagrad, {"lr": 0.1, "eps": 1e-3}),
    ],
)
def test_server_optimisers_agree_with_torch(ours, theirs, settings):
    position, parameter = torch.zeros(6), torch.zeros(6)
    reference = theirs([parameter], **settings)
    for update in batch(0).values / 100:
        position += ours.step(update)
        parameter.grad = -update
        reference.step()
        torch.testing.assert_close(position, parameter, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("measure", [False, True])
def test_a_linear_tally_is_a_sum_that_workers_can_merge(measure):
    batches = [batch(seed) for seed in range(3)]
    batches[1].values[4, 0] = torch.nan
    intake = pickle.loads(pickle.dumps(Aggregator(rules.Mean(5)).intake(measure=measure)))
    tally = Tally.merged(intake.take_all([part]) for part in [*batches, Rejection("x", "gone")])
    rows = torch.cat([part.values for part in batches]).nan_to_num()
    weights = torch.tensor([1.0, 2, 3, 4, 5, 5, 5, 5, 5]).repeat(3)
    weights[13] = 0
    torch.testing.assert_close(tally.total, weights @ rows)
    assert [rejection.client for rejection in tally.left_out] == ["1-4", "x"]
    assert (len(tally.voters), tally.kept) == (26, [])
    if measure:
        assert tally.norms == pytest.approx(rows.norm(dim=1)[weights > 0].tolist())


def test_kept_updates_outlive_the_trainers_buffer():
    updates = batch(0)
    tally = Intake(None).take_all([updates])
    updates.values.zero_()
    torch.testing.assert_close(tally.kept[0].values, batch(0).values)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Aggregator(rules.Bucketing(rules.CenteredClipping()), optimizers.Yogi()),
        lambda: Aggregator(rules.TrimmedMean(), optimizers.Adam()),
        lambda: Aggregator(rules.Mean(), control=ServerControl(Scaffold(1, 2, 0.1))),
        lambda: Aggregator(
            rules.Mean(1), optimizers.Sgd(1, 0.9), CentralPrivacy(1, 0.5, 18, noise=Noise(0))
        ),
    ],
)
def test_a_run_goes_on_bit_for_bit_from_saved_state(make):
    def run(interrupted):
        aggregator, weights = make(), {"w": torch.zeros(6)}
        for number in range(1, 5):
            tally = aggregator.intake().take_all([batch(number)])
            outcome = aggregator.finish(Layout.of_weights(weights), weights, tally, number, 18)
            weights = outcome.weights
            if interrupted:
                saved, aggregator = save(aggregator.state()), make()
                aggregator.restore(load(saved))
        assert aggregator.state()
        return weights | aggregator.state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


def test_the_number_of_cores_changes_no_bit(monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_ELEMENTS", 10_000)
    updates, results = batch(0, 40, 20_000), []
    for cores in (1, 3):
        monkeypatch.setattr(threads, "_CORES", cores)
        results.append(rules.NearestMixing(rules.GeometricMedian()).combine(updates))
    assert torch.equal(*results)


@pytest.mark.parametrize("momentum", [0.0, 0.5])
def test_working_in_place_changes_no_bit_and_no_state(momentum):
    def run(in_place):
        aggregator = Aggregator(rules.Mean(), optimizers.Sgd(1.0, momentum))
        weights = {"weight": torch.ones(2, 2), "bias": torch.ones(2, dtype=torch.float16)}
        layout = Layout.of_weights(weights)
        for seed in range(3):
            tally = aggregator.intake().take_all([batch(seed)])
            weights = aggregator.finish(layout, weights, tally, seed, 9, in_place=in_place).weights
        return weights | aggregator.state()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("scale", [1.0, 1e30])
def test_inner_products_give_the_distances_and_leave_the_updates_alone(parts, scale):
    values = batch(0, 10, 50).values * scale
    kept = values.clone()
    whole = matrix.Stacked([matrix.Dense(part) for part in values.chunk(parts)])
    gram = (whole if parts > 1 else whole.parts[0]).gram()
    squares = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    expected = (kept.double()[:, None] - kept).square().sum(2)
    torch.testing.assert_close(squares, expected, rtol=1e-5, atol=0)
    assert torch.equal(values, kept)
