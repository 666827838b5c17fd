import pytest
import torch
from torch import nn

from fl_app.messaging import frozen
from fl_app.messaging.refusal import Refusal
from strategies.layout import Layout


def fingerprints(change=lambda weight: None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(1200, 1000).requires_grad_(False), nn.Linear(1000, 2))
    change(model[0].weight)
    return frozen.fingerprints(model, Layout.of_module(model))


def test_another_processors_rounding_passes():
    rounded = fingerprints(lambda weight: weight.copy_(weight.nextafter(torch.randn_like(weight))))
    assert rounded != fingerprints()
    assert set(rounded) == {"0.weight", "0.bias"}
    frozen.check(rounded, fingerprints())


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight[-1, -1].add_(0.01),
        lambda weight: weight.copy_(weight.flip(0)),
        lambda weight: weight.copy_(weight.bfloat16()),
    ],
)
def test_one_changed_value_another_order_and_another_precision_do_not(change):
    with pytest.raises(Refusal, match=r"first in 0\.weight"):
        frozen.check(fingerprints(change), fingerprints())
