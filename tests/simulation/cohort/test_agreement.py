"""Batched training gives every client the update that torch's own loop gives it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

from fl_app.training.per_client import PerClientTrainer
from simulation.cohort.chain import Chain
from simulation.cohort.choice import checked_engine
from simulation.cohort.dropout import KeyedDropout, seeds
from simulation.cohort.parameters import Mixed
from simulation.cohort.trainer import CohortTrainer
from simulation.cohort.vectorised import Vectorised
from tests.simulation.cohort.rig import CHAINS, OTHERS, Functional, Given, Rig, examples

OPTIMISERS = {
    "momentum": {"train.momentum": 0.9, "train.learning-rate": 0.01},
    "decay": {"train.weight-decay": 0.1},
    "fedprox": {"strategy.mu": 0.5},
    "all three": {"train.momentum": 0.5, "train.weight-decay": 0.1, "strategy.mu": 0.5},
    "adam": {"train.optimizer": "adam", "train.weight-decay": 0.1, "train.learning-rate": 0.01},
    "adamw": {"train.optimizer": "adamw", "train.weight-decay": 0.1, "strategy.mu": 0.5},
}
engines = pytest.mark.parametrize("kind", [Chain, Vectorised])


def batched(rig, kind, fallback=None):
    """With no fallback, a group that the engine cannot train fails the test."""
    engine = checked_engine(kind, rig.task, rig.model, rig.layout, rig.jobs[0])
    return CohortTrainer(engine, next(rig.model.parameters()).data, 5, fallback)


@engines
@pytest.mark.parametrize("name", CHAINS)
def test_chains_of_layers(kind, name):
    rig = Rig(*CHAINS[name])
    rig.check(batched(rig, kind))


@pytest.mark.parametrize("name", OTHERS)
def test_other_modules_under_vmap(name):
    rig = Rig(*OTHERS[name], OPTIMISERS["all three"])
    rig.check(batched(rig, Vectorised))


@engines
@pytest.mark.parametrize("name", ["mlp", "lenet"])
def test_float32_agrees_within_rounding(kind, name):
    rig = Rig(*CHAINS[name], {"train.learning-rate": 0.02}, dtype=torch.float32)
    rig.check(batched(rig, kind), tolerance=1e-4)


@pytest.mark.parametrize("settings", [{}, {"train.momentum": 0.5}, {"train.epochs": 9}])
def test_products_large_enough_for_onednn(settings):
    def wide():
        return nn.Sequential(nn.Linear(400, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh())

    settings = {"train.batch-size": 30, **settings}
    rig = Rig(wide, (400,), settings, dtype=torch.float32, sizes=(40, 30, 28))
    rig.check(batched(rig, Chain), tolerance=1e-4)


def test_large_and_small_clients_in_one_group():
    rig = Rig(*CHAINS["mlp"], {"train.epochs": 8, **OPTIMISERS["all three"]})
    trainer = batched(rig, Chain)
    (updates,) = trainer.train(rig.weights, rig.jobs)
    assert isinstance(updates.matrix.changes["1.weight"], Mixed)
    rig.check(trainer)


@pytest.mark.parametrize("sizes", [(23,), (40, 24, 15)])
@pytest.mark.parametrize("name", CHAINS)
def test_few_clients_whose_batches_are_cut_into_lanes(name, sizes):
    rig = Rig(*CHAINS[name], {"train.batch-size": 12}, sizes=sizes)
    rig.check(batched(rig, Chain))


@pytest.mark.parametrize("filters", [4, 64])
def test_lanes_join_again_for_a_dense_layer_after_a_global_mean(filters):
    class Averaged(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution, self.out = nn.Conv2d(1, filters, 3), nn.Linear(filters, 4)

        def forward(self, x):
            return self.out(self.convolution(x).relu().mean((2, 3)))

    rig = Rig(Averaged, (1, 12, 12), {"train.batch-size": 10}, sizes=(20, 48, 10, 10, 10))
    rig.check(batched(rig, Chain))


def test_a_lone_filter_of_a_lone_client():
    layers = nn.Conv2d(2, 1, 3), nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(16, 4)
    rig = Rig(lambda: nn.Sequential(*layers), (2, 6, 6), sizes=(16, 6))
    rig.check(batched(rig, Chain))


def test_a_chain_that_ends_in_images():
    inputs = examples((2, 6, 6)).tensors[0]
    data = TensorDataset(inputs, inputs.argmax(1))
    rig = Rig(lambda: nn.Conv2d(2, 2, 3, padding=1), data, {"train.batch-size": 6})
    rig.check(batched(rig, Chain))


@engines
@pytest.mark.parametrize("name", ["mlp", "lenet", "signals"])
@pytest.mark.parametrize("optimiser", OPTIMISERS)
def test_optimisers(kind, name, optimiser):
    rig = Rig(*CHAINS[name], OPTIMISERS[optimiser])
    rig.check(batched(rig, kind), tolerance=1e-6 if "adam" in optimiser else 1e-9)


@engines
@pytest.mark.parametrize("name", ["mlp", "lenet"])
@pytest.mark.parametrize("momentum", [0, 0.5])
def test_scaffolds_correction(kind, name, momentum):
    rig = Rig(*CHAINS[name], {"train.momentum": momentum})
    corrections = 0.01 * torch.randn(len(rig.jobs), rig.layout.trained, dtype=torch.float64)
    rig.jobs[1:] = [replace(j, correction=c) for j, c in zip(rig.jobs, corrections, strict=True)][
        1:
    ]
    rig.check(batched(rig, kind))


@engines
def test_a_tasks_own_loss(kind):
    class Regression(Given):
        def loss(self, output, target):
            return F.mse_loss(output.squeeze(1), target)

    inputs = examples((6,)).tensors[0]
    data = TensorDataset(inputs, inputs[:, 0].sin())
    model = nn.Sequential(nn.Linear(6, 5), nn.ELU(), nn.Linear(5, 1))
    rig = Rig(lambda: model, data, task=Regression, sizes=(12, 12, 12, 11, 10, 10, 7))
    rig.check(batched(rig, kind))


@engines
def test_a_data_set_that_is_not_tensors(kind):
    rig = Rig(CHAINS["logistic"][0], [(x, int(y)) for x, y in examples((2, 3))])
    rig.check(batched(rig, kind))


@engines
def test_a_trainer_keeps_nothing_from_one_call_to_the_next(kind):
    build, shape = CHAINS["batch norms"]
    rig = Rig(build, shape, {"train.momentum": 0.5})
    trainer = batched(rig, kind)
    first = rig.run(trainer, rig.jobs[:3])
    rig.check(trainer)
    for name, (update, *_) in rig.run(trainer, rig.jobs[:3]).items():
        assert torch.equal(update, first[name][0])


@engines
@pytest.mark.parametrize("batch", [5, 12])
def test_dropout_follows_each_clients_own_key(kind, batch):
    class Keyed(Given):
        def train_step(self, *arguments):
            with KeyedDropout(next(self.seeds)):
                return super().train_step(*arguments)

    rig = Rig(lambda: Functional(0.3), (1, 9, 9), {"train.batch-size": batch})
    found = rig.run(batched(rig, kind))
    task = Keyed(rig.task.config)
    for job in rig.jobs:
        task.seeds = iter(seeds([job.key], len(job.batches))[:, 0])
        expected = rig.run(PerClientTrainer(task, rig.model, rig.layout), [job])
        torch.testing.assert_close(found[job.name][0], expected[job.name][0])


def test_keyed_dropout_drops_its_share_independently():
    masks = []
    for seed in seeds([("a",), ("b",)], 2).flatten():
        with KeyedDropout(seed):
            masks += [F.dropout(torch.ones(100, 200), 0.3).flatten() for _ in range(2)]
    masks = torch.stack(masks)
    assert masks.unique().tolist() == pytest.approx([0, 1 / 0.7])
    assert (masks.mean(1) - 1).abs().max() < 0.02
    assert (masks.corrcoef() - torch.eye(8)).abs().max() < 0.03


@engines
@pytest.mark.parametrize("name", ["mlp", "lenet", "norms", "batch norms", "signals"])
def test_one_clients_nan_reaches_no_other(kind, name):
    rig = Rig(*CHAINS[name], dtype=torch.float32)
    trainer = batched(rig, kind)
    clean = rig.run(trainer)
    rig.jobs[2].data.dataset.tensors[0][rig.jobs[2].data.indices] = torch.nan
    found = rig.run(trainer)
    assert found.pop("client-2")[0].isnan().any()
    for client, (update, *_) in found.items():
        assert torch.equal(update, clean[client][0])


@engines
def test_a_client_whose_data_raises_is_left_out_alone(kind):
    rig = Rig(*CHAINS["logistic"])
    trainer = batched(rig, kind, PerClientTrainer(rig.task, rig.model, rig.layout))
    clean = rig.run(trainer)
    rig.jobs[2].data.dataset.tensors[1][rig.jobs[2].data.indices] = 99
    found = rig.run(trainer)
    assert "99" in found.pop("client-2")
    assert len(found) == 5
    for client, (update, *_) in found.items():
        torch.testing.assert_close(update, clean[client][0])


@pytest.mark.parametrize("gap", [1, 1e-2, 1e-4, 0])
def test_a_norm_bounds_what_is_summed_even_where_gradients_cancel(gap):
    class Linear(Given):
        def loss(self, output, target):
            return (output * target).mean()

    torch.manual_seed(0)
    inputs, target = torch.randn(40, 1, 300), torch.randn(40, 1, 200)
    inputs = torch.cat([inputs, inputs + gap * torch.randn_like(inputs)], 1).flatten(0, 1)
    data = TensorDataset(inputs, torch.cat([target, -target], 1).flatten(0, 1))
    rig = Rig(
        lambda: nn.Linear(300, 200, False), data, task=Linear, dtype=torch.float32, sizes=[8] * 10
    )
    (updates,) = batched(rig, Chain).train(rig.weights, rig.jobs)
    summed = torch.stack([updates.matrix.weighted_sum(row) for row in torch.eye(10)])
    assert (summed.double().norm(dim=1) <= updates.matrix.norms()).all()
