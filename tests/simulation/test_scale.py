"""What a round reads and holds follows the cohort's chunks, not the population or the rounds."""

import gc
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fl_app.errors import ConfigError
from fl_app.tasks.images import Digits
from simulation import chunks
from simulation.parcels import pack

CROWD = "num-supernodes=1000000 task.examples-per-client=10 task.partition=iid fraction-evaluate=0"


def test_a_million_clients_are_read_only_as_they_are_sampled(run, monkeypatch):
    read, client_data = [], Digits.client_data
    monkeypatch.setattr(Digits, "client_data", lambda *a: read.append(a[1]) or client_data(*a))
    result = run(CROWD, "fraction-train=0.001 num-server-rounds=2 task.model=logistic")
    assert [record.voters for record in result.history] == [1000, 1000]
    assert 2000 <= len(read) < 2100


def test_nothing_piles_up_over_the_rounds(run):
    held = []

    def weigh(record):
        if record.round in (50, 250):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        if record.round == 1:
            tracemalloc.start()

    try:
        run(CROWD, "fraction-train=4e-6 num-server-rounds=250 evaluate-every=50", on_round=weigh)
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 200 * 500  # A round's record alone is over a kilobyte.


def test_a_robust_rule_refuses_a_cohort_that_cannot_fit(run):
    with pytest.raises(ConfigError, match="needs all 10,000,000 updates"):
        run(CROWD, "num-supernodes=10000000 strategy.name=median")


@given(st.lists(st.integers(1, 500), max_size=300), st.integers(1, 64), st.integers(1, 30))
def test_chunks_share_out_the_cohort_evenly(costs, lanes, width):
    parts = chunks.cut(range(len(costs)), lanes, width, costs)
    assert sorted(client for part in parts for client in part) == list(range(len(costs)))
    assert all(parts)
    loads = [sum(costs[client] for client in part) for part in parts]
    assert not costs or max(loads) - min(loads) <= max(costs)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_parcel_keeps_every_kind_of_tensor(tmp_path, through_a_file):
    matrix = torch.randn(600, 500)
    tensors = [
        matrix,
        matrix.T,
        matrix[:, 1],
        matrix[2, 3],
        matrix[:0],
        matrix[:1, :1].expand(1, 1),
    ]
    tensors += [matrix.bfloat16(), matrix > 0, torch.ones(2, requires_grad=True)]
    layer = nn.Linear(600, 500)
    parcel = pack((tensors, layer, np.arange(5)), tmp_path / "box" if through_a_file else None)
    found, copy, numbers = parcel.open()
    torch.testing.assert_close(found, tensors, rtol=0, atol=0)
    assert found[-1].requires_grad and numbers.tolist() == [0, 1, 2, 3, 4]
    copy.weight.data.zero_()
    assert torch.equal(parcel.open()[1].weight, layer.weight) and layer.weight.any()
