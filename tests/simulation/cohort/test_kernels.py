"""The per-client trainer's quicker kernels compute what torch's own do."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn

from simulation.cohort import kernels as module
from simulation.cohort.kernels import Kernels, KernelTrainer
from simulation.cohort.products import is_large
from tests.simulation.cohort.rig import OTHERS, Rig

needs_onednn = pytest.mark.skipif(
    not is_large(torch.empty(200, 200), torch.empty(200, 200)), reason="oneDNN is not used here"
)


def transformer(dropout):
    layer = nn.TransformerEncoderLayer(64, 4, 256, dropout, batch_first=True)
    return Rig(
        lambda: nn.Sequential(layer, nn.Flatten(), nn.Linear(40 * 64, 4)),
        (40, 64),
        {"train.learning-rate": 0.001},
        dtype=torch.float32,
    )


@pytest.fixture
def products(monkeypatch):
    """The shapes of the products that went to oneDNN."""
    shapes, product = [], module.product
    monkeypatch.setattr(module, "product", lambda a, b: shapes.append(a.shape) or product(a, b))
    return shapes


@needs_onednn
def test_a_transformer_trains_as_on_torchs_kernels(products):
    rig = transformer(0.0)
    trainer, _ = rig.choose()
    products.clear()
    rig.check(trainer, tolerance=1e-4)
    assert products


def test_dropout_follows_the_job_and_not_who_trained_before():
    rig = transformer(0.3)
    trainer, _ = rig.choose()
    assert isinstance(trainer, KernelTrainer)
    together, alone = rig.run(trainer), rig.run(trainer, rig.jobs[3:4])
    assert torch.equal(together["client-3"][0], alone["client-3"][0])


def test_a_small_model_keeps_torchs_kernels_and_its_buffers():
    rig = Rig(*OTHERS["batch norm"])
    assert not isinstance(rig.choose()[0], KernelTrainer)
    torch.testing.assert_close(rig.layout.tensors(rig.model), rig.weights, rtol=0, atol=0)


@needs_onednn
def test_only_rehearsed_shapes_go_to_onednn(products):
    left, right, bias = torch.randn(200, 150), torch.randn(150, 100), torch.randn(100)
    exact = left.double() @ right.double()
    with Kernels(lambda: left @ right).installed():
        products.clear()
        found = torch.addmm(bias, left, right), left[1:] @ right
        scaled = torch.addmm(bias, left, right, beta=2, alpha=3)
    assert products == [left.shape]
    for value, expected in zip(
        (*found, scaled), (exact + bias, exact[1:], 3 * exact + 2 * bias), strict=True
    ):
        torch.testing.assert_close(value.double(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_masks_drop_their_share_independently(rate):
    torch.manual_seed(0)
    ones = torch.ones(11, 7, 33, 33).contiguous(memory_format=torch.channels_last)
    with Kernels(lambda: None).installed():
        masks = torch.stack([F.dropout(ones, rate).flatten() for _ in range(4)])
    assert masks.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert stats.binomtest(int((masks == 0).sum()), masks.numel(), rate).pvalue > 1e-3
    rows = torch.cat([masks[:, 1:], masks[:1, :-1]])
    assert (rows.corrcoef() - torch.eye(5)).abs().max() < 0.02


def test_torch_has_its_kernels_back_after_a_step_that_fails():
    def mask():
        torch.manual_seed(0)
        return torch.empty(10_000).bernoulli_(0.5)

    before = mask()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), Kernels(mask).installed():
        assert not torch.equal(mask(), before)
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert torch.equal(mask(), before)
