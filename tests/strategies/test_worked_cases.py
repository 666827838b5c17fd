"""Small cases whose answers can be checked by hand, through the Flower strategies."""

import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from strategies import DPFedAvg, FedAvg, TrimmedMean, Updates
from strategies.privacy.local import privatise
from strategies.privacy.noise import Noise
from strategies.updates import Sender
from tests.strategies.federation import LocalGrid, one_round, quadratic
from tests.strategies.messages import content, numbers, replies

LYING = [(400, 2), (600, 3), (0, 50), (1000, 1000)]


@pytest.mark.parametrize(
    ("make", "clients", "answer"),
    [
        (FedAvg, [(100, 2), (100, 4), (100, 6)], 4),
        (FedAvg, [(900, 1), (100, 11)], 2),
        (FedAvg, [(200, 5), (300, 10), (0, 999)], 8),
        (FedAvg, [(200, 5), (300, 10), (0, math.nan)], 8),
        (FedAvg, LYING, 501.3),
        (TrimmedMean, LYING, 3),
        (lambda: FedAvg(max_weight=400), LYING, 335),
    ],
)
def test_the_answer_does_not_depend_on_the_model_that_was_sent(make, clients, answer):
    for base in (0, 1.5):
        assert one_round(make(), base, replies(*clients))["w"] == pytest.approx([answer])
    alone, _ = make().aggregate_train(1, replies(*clients))
    assert numbers(alone)["w"] == pytest.approx([answer])


def test_noise_added_once_by_the_server():
    zeros = np.zeros(40_000)
    strategy = DPFedAvg(population=50, clip=1, noise_multiplier=0.05)
    noise = one_round(strategy, zeros, replies(*[(10, zeros)] * 50))["w"]
    assert noise.std() == pytest.approx(0.001, rel=0.025)
    assert strategy.epsilon == pytest.approx(284.39, abs=0.005)


@pytest.mark.parametrize(("multiplier", "deviation"), [(0.05, 0.00707), (0.5, 0.0707)])
def test_noise_added_by_each_client(multiplier, deviation):
    senders = [Sender(f"client-{i}", 1 + i**2) for i in range(50)]
    sent = privatise(Updates.of(senders, torch.zeros(50, 40_000)), 1, [multiplier] * 50, Noise(), 1)
    clients = [(s.count, row.numpy()) for s, row in zip(sent.senders, sent.values, strict=True)]
    noise = one_round(FedAvg(), np.zeros(40_000), replies(*clients))["w"]
    assert noise.std() == pytest.approx(deviation, rel=0.025)


def test_the_examples_in_the_manual_print_what_they_say(capsys):
    page = (Path(__file__).parents[2] / "docs" / "strategies.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    names = {}
    exec(code, names)
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
    assert len(promised) >= 8
    assert capsys.readouterr().out.splitlines() == promised

    grid = LocalGrid([quadratic(3.0)] * 4 + [lambda _: content(10, [1e30] * 4)])
    names["main"](grid, None)
    last = grid.sent[-1][0].content["arrays"]["w"].numpy()
    assert last == pytest.approx(3, abs=0.05)
