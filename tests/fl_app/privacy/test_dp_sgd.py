"""DP-SGD's steps, against Opacus's own optimiser and against plain autograd."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from opacus import GradSampleModule
from opacus.optimizers import DPOptimizer
from torch import nn
from torch.utils.data import TensorDataset

from fl_app import Client, Task
from fl_app.config import load_config
from fl_app.federation import Assignment
from fl_app.participant import Participant
from fl_app.training.per_example import Layerwise

SIZE, CLIP = 12, 0.7
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))

    def forward(self, inputs):
        return inputs * self.scale


class Centred(nn.Module):
    """BatchNorm by another name."""

    def forward(self, inputs):
        return inputs - inputs.mean(0) / 2


class Viewed(nn.Module):
    def forward(self, images):
        return images.view(len(images), -1)


class Accumulating(nn.Linear):
    """Takes a backward pass of its own, which nothing clips."""

    def forward(self, inputs):
        (1000 * self.weight.sum()).backward()
        return super().forward(inputs)


def twice():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.Tanh(), layer)


def tied():
    model = nn.Sequential(nn.Embedding(4, 4), nn.AvgPool2d((3, 1)), nn.Flatten(), nn.Linear(4, 4))
    model[3].weight = model[0].weight
    return model


def frozen():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    model[0].requires_grad_(False)
    model[2].weight.requires_grad_(False)
    return model


def chain(*layers):
    return lambda: nn.Sequential(*(kind(*sizes) for kind, *sizes in layers))


IMAGES, ROWS = (2, 6, 6), (4,)
CNN = [(nn.Conv2d, 2, 4, 3), (nn.GroupNorm, 2, 4), (nn.ReLU,), (nn.MaxPool2d, 2), (nn.Flatten,)]
WIDE = [(nn.Conv2d, 2, 16, 2), (nn.Tanh,), (nn.MaxPool2d, 2, 1), (nn.Conv2d, 16, 16, 3)]
SAME = (nn.Conv2d, 16, 1, 3, 1, "same")
MODELS = {
    "mlp": (chain((nn.Linear, 4, 8), (nn.ReLU, True), (nn.Linear, 8, 4)), ROWS),
    "cnn": (chain(*CNN, (nn.Linear, 16, 4)), IMAGES),
    "strided": (chain((nn.Conv2d, 2, 4, 3, 2, 1, 2, 2), (nn.Flatten,), (nn.Linear, 16, 4)), IMAGES),
    "wide": (chain(*WIDE, (nn.ReLU, True), SAME, (nn.Flatten,)), IMAGES),
    "viewed": (chain(*CNN[:-1], (nn.Conv2d, 4, 2, 1), (Viewed,), (nn.Linear, 8, 4)), IMAGES),
    "viewed, wide": (chain(*WIDE, (nn.MaxPool2d, 1), (Viewed,), (nn.Linear, 64, 4)), IMAGES),
    "sequence": (chain((nn.Linear, 4, 2), (nn.ReLU, True), (nn.Flatten,)), (2, 4)),
    "own layer": (chain((nn.Linear, 4, 4), (Scaled,)), ROWS),
    "used twice": (twice, ROWS),
    "tied": (tied, None),
    "frozen": (frozen, ROWS),
    "mixes the batch": (chain((nn.Linear, 4, 4), (Centred,), (nn.Linear, 4, 4)), ROWS),
}


def step(build, shape, *, loss=None, spoil=False, multiplier=1e-12, batch=SIZE, **more):
    """The gradient of one DP-SGD step on all of a client's examples, with its participant."""
    torch.manual_seed(0)
    inputs = torch.randn(SIZE, *shape) if shape else torch.randint(4, (SIZE, 3))
    inputs[-1] = inputs[-1] * (torch.nan if spoil else 1)
    data = TensorDataset(inputs, torch.randint(4, (SIZE,)))
    methods = {"model": lambda _: build(), "client_data": lambda *_: data}
    kind = type("Given", (Task,), methods | ({"loss": staticmethod(loss)} if loss else {}))
    settings = {"privacy.mode": "record", "privacy.epsilon": 1, "privacy.clip": CLIP} | more
    config = load_config(settings | {"train.batch-size": batch, "train.learning-rate": 1})
    participant = Participant(kind(config), None)
    start = copy.deepcopy(participant.model)
    assignment = Assignment(1, participant.layout.tensors(start), noise={"a": multiplier})
    (updates,) = participant.train(assignment, [Client("a")])
    assert updates.senders[0].loss is None
    return -updates.values[0], start, data, participant


def clipped_mean(model, data, loss=F.cross_entropy):
    trained, gradients = [p for p in model.parameters() if p.requires_grad], []
    for inputs, target in data:
        parts = torch.autograd.grad(loss(model(inputs[None]), target[None]), trained)
        gradient = torch.cat([part.flatten() for part in parts])
        gradients.append((gradient * min(1, CLIP / gradient.norm())).nan_to_num(0))
    return torch.stack(gradients).mean(0)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_is_the_mean_of_clipped_gradients(name):
    found, model, data, participant = step(*MODELS[name])
    torch.testing.assert_close(found, clipped_mean(model, data))
    assert isinstance(participant.trainer._method, Layerwise) == (name != "mixes the batch")


def test_a_step_is_opacuss():
    found, model, data, _ = step(*MODELS["cnn"])
    sgd = torch.optim.SGD(model.parameters(), 1)
    optimizer = DPOptimizer(sgd, noise_multiplier=0, max_grad_norm=CLIP, expected_batch_size=SIZE)
    F.cross_entropy(GradSampleModule(model)(data.tensors[0]), data.tensors[1]).backward()
    optimizer.step()
    torch.testing.assert_close(found, torch.cat([p.grad.flatten() for p in model.parameters()]))


def test_a_loss_normalised_over_the_batch_does_not_tie_examples_together():
    def loss(output, target):
        return F.cross_entropy(output, target, weight=torch.tensor([0.01, 1, 5, 100]))

    found, model, data, _ = step(*MODELS["mlp"], loss=loss)
    torch.testing.assert_close(found, clipped_mean(model, data, loss))


def test_an_example_whose_gradient_is_nan_adds_nothing():
    found, model, data, _ = step(*MODELS["mlp"], spoil=True)
    torch.testing.assert_close(found, clipped_mean(model, data))


def test_dropouts_masks_do_not_follow_the_seed():
    dropping = chain((nn.Linear, 4, 64), (nn.Dropout, 0.5), (nn.Linear, 64, 4))
    one, other = (step(dropping, ROWS)[0] for _ in range(2))
    assert (one - other).norm() > 0.1 * one.norm()


def test_a_models_own_backward_pass_does_not_reach_the_sum():
    found, *_ = step(chain((Accumulating, 4, 4)), ROWS, batch=SIZE // 2)
    assert found.norm() <= 2 * SIZE * CLIP / (SIZE // 2)


def test_steps_sample_examples_independently_and_have_seeds_of_their_own():
    settings = {"train.epochs": 400, "privacy.reproducible-noise": True}
    *_, participant = step(*MODELS["mlp"], **settings)
    job = participant.job(Assignment(1, {}), Client("a"))
    batches, seeds = zip(*participant.trainer._secret_steps(job, 3), strict=True)
    assert len(set(seeds)) == 3 * 400
    taken = np.array([np.bincount(rows, minlength=SIZE) for rows in batches]).reshape(400, -1)
    assert taken.max() == 1
    assert taken.mean(0) == pytest.approx(1 / 3, abs=0.1)
    assert np.corrcoef(taken.T) == pytest.approx(np.eye(3 * SIZE), abs=0.22)


@pytest.mark.parametrize("batch", [SIZE, 1])
def test_every_step_adds_its_noise_even_to_an_empty_batch(batch):
    found, *_ = step(chain((nn.Linear, 4, 10_000)), ROWS, multiplier=100, batch=batch)
    expected = 100 * CLIP / batch * np.sqrt(SIZE / batch)
    assert found.std().item() == pytest.approx(expected, rel=0.02)
