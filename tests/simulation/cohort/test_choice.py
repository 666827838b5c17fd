"""A model is batched when its structure allows it, and is otherwise trained client by client."""

import random

import pytest
import torch
from torch import nn

from fl_app.errors import ConfigError
from fl_app.training.per_client import PerClientTrainer
from simulation.cohort import for_evaluation
from simulation.cohort.trainer import CohortTrainer
from tests.simulation.cohort.rig import CHAINS, OTHERS, Given, Rig, Words, examples


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.out, self.function = nn.Linear(6, 6), nn.Linear(6, 4), function

    def forward(self, x):
        return self.out(self.function(self.first(x)))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, errors):
        return -errors


def with_gradient_hook():
    model = Wrapped(torch.relu)
    model.first.weight.register_hook(lambda gradient: gradient.clamp(-9, 9))
    return model


class WarmingUp(Wrapped):
    def __init__(self):
        super().__init__(torch.relu)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1.0, 9 / self.calls)


LATE_TRAPS = {
    "hook": with_gradient_hook,
    "counts its calls": WarmingUp,
    "outside torch": lambda: Wrapped(lambda x: x if random.random() > 1e-9 else -x),
}
TRAPS = {
    "centres its batch": lambda: Wrapped(lambda x: x - x.mean(0)),
    "softmax over the batch": lambda: Wrapped(lambda x: x.softmax(0)),
    "swaps examples": lambda: Wrapped(lambda x: x[:, None].transpose(0, 1).flip(1)[0]),
    "averages every step": lambda: Wrapped(nn.BatchNorm1d(6, momentum=None)),
    "shares a norm": lambda: Wrapped(nn.Sequential(*[nn.BatchNorm1d(6, affine=False)] * 2)),
    "scales by the batch size": lambda: Wrapped(lambda x: x / len(x)),
    "branches on its data": lambda: Wrapped(lambda x: x if x.sum() > 0 else -x),
    "own backward": lambda: Wrapped(Reversed.apply),
}


@pytest.mark.parametrize("name", CHAINS)
def test_chains_are_batched(name):
    trainer, line = Rig(*CHAINS[name], dtype=torch.float32).choose()
    assert isinstance(trainer, CohortTrainer), line


@pytest.mark.parametrize("name", [*OTHERS, *TRAPS])
def test_other_models_get_their_own_update(name):
    rig = Rig(*OTHERS[name]) if name in OTHERS else Rig(TRAPS[name], (6,))
    rig.check(rig.choose()[0])


@pytest.mark.parametrize("reason", LATE_TRAPS)
def test_what_a_trial_step_would_miss_is_not_batched(reason):
    trainer, line = Rig(LATE_TRAPS[reason], (6,)).choose()
    assert isinstance(trainer, PerClientTrainer)
    assert reason in line


@pytest.mark.parametrize("name", ["batch norm", "group norm", "batch norms"])
def test_choosing_leaves_the_model_as_it_was(name):
    rig = Rig(*(OTHERS | CHAINS)[name], {"train.trainer": "cohort"})
    assert isinstance(rig.choose()[0], CohortTrainer)
    torch.testing.assert_close(rig.layout.tensors(rig.model), rig.weights, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_trained_client_by_client(dtype):
    trainer, line = Rig(*CHAINS["logistic"], dtype=dtype).choose()
    assert isinstance(trainer, PerClientTrainer)
    assert "float32" in line


def test_a_tasks_own_step_is_never_skipped():
    class Own(Given):
        def train_step(self, *arguments):
            return super().train_step(*arguments)

    trainer, line = Rig(*CHAINS["logistic"], task=Own).choose()
    assert isinstance(trainer, PerClientTrainer)
    assert "train_step" in line


def test_the_config_can_insist_on_either_trainer():
    trainer, _ = Rig(*CHAINS["mlp"], {"train.trainer": "per-client"}).choose()
    assert isinstance(trainer, PerClientTrainer)
    rig = Rig(lambda: Words(True), examples((7,), torch.int64), {"train.trainer": "cohort"})
    with pytest.raises(ConfigError, match="cannot be batched"):
        rig.choose()


@pytest.mark.parametrize("views", [False, True])
def test_kernels_go_channels_last_only_if_the_model_can_follow(views):
    class Normed(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Tanh())
            self.out = nn.Linear(36, 4)

        def forward(self, x):
            x = self.body(x).square()
            return self.out(x.view(len(x), -1) if views else x.flatten(1))

    rig = Rig(Normed, (2, 5, 5))
    expected = rig.reference()
    found = rig.run(rig.choose()[0])
    assert rig.model.body[0].weight.is_contiguous() == views
    for name, (update, *_) in expected.items():
        torch.testing.assert_close(found[name][0], update)


def test_a_loss_that_reads_parameters_is_not_batched():
    class Penalised(Given):
        def loss(self, output, target):
            return super().loss(output, target) + 1e-6 * rig.model[1].weight.square().sum()

    rig = Rig(*CHAINS["logistic"], task=Penalised)
    assert "reads parameters" in rig.choose()[1]


@pytest.mark.parametrize("name", CHAINS)
def test_evaluation_in_lanes_gives_the_modules_outputs(name):
    rig = Rig(*CHAINS[name], dtype=torch.float32)
    lanes = for_evaluation(rig.model, rig.jobs[0])
    if "untracked" in name:  # It mixes a batch in evaluation too.
        assert lanes is rig.model
        return
    assert lanes is not rig.model
    rig.layout.load(rig.model, {key: 1.5 * tensor for key, tensor in rig.weights.items()})
    for size in (1, 16, 21):
        inputs = torch.randn(size, *CHAINS[name][1])
        with torch.no_grad():
            torch.testing.assert_close(lanes(inputs), rig.model.eval()(inputs))
