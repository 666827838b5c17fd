"""The central and local mechanisms, and `DPFedAvg`."""

import logging
import math
import random

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord, Error
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from strategies import DPFedAvg, Updates, rules
from strategies.aggregator import Aggregator
from strategies.intake import Intake
from strategies.privacy.accountant import Mechanism, epsilon
from strategies.privacy.central import CLIP_RANGE, FIRST_CLIP, CentralPrivacy
from strategies.privacy.local import privatise
from strategies.privacy.noise import Noise
from strategies.updates import Sender
from tests.strategies.federation import LocalGrid, one_round, quadratic, seeded
from tests.strategies.messages import FIRST_NODE, content, numbers, record, replies, reply


def private(population=10, **settings):
    return DPFedAvg(population=population, **{"clip": 1, "noise_multiplier": 1, **settings})


def noiseless_sum(base, messages, **settings):
    """The sum before noise: with one seed, a round without replies draws the same noise."""
    full, empty = (
        one_round(private(noise_multiplier=1e-3, reproducible_seed=0, **settings), base, sent, 10)
        for sent in (messages, [])
    )
    return {name: 10 * (full[name].astype(float) - empty[name]) for name in full}


def model(matrix=(0, 0, 0), scalar=0.0, steps=0):
    return {"m": np.float32(matrix), "s": np.float32(scalar), "steps": np.asarray(steps)}


anything = st.floats(width=32) | st.floats(-2, 2, width=32)
bodies = st.one_of(
    st.builds(
        content,
        st.integers(-1, 10**13) | st.integers(1, 20),
        st.builds(model, st.tuples(anything, anything, anything), anything, anything),
    ),
    st.builds(content, st.just(5), st.sampled_from([{}, model([1, 2]), model(steps=2**62)])),
    st.just(Error(1, "failed")),
)


@settings(seeded, max_examples=150)
@given(
    st.lists(st.tuples(st.integers(0, 4), bodies), min_size=1, max_size=7),
    st.sampled_from([0.01, 1, 50, None]),
    st.sampled_from([1, 8]),
    st.randoms(use_true_random=False),
)
def test_one_client_moves_the_sum_by_at_most_the_bound(sent, clip, cap, order):
    messages = [reply(FIRST_NODE + node, body) for node, body in sent]
    others = [message for message in messages if message.metadata.src_node_id != 2 + sent[0][0]]
    order.shuffle(others)
    present, absent = (
        noiseless_sum(model(), batch, clip=clip, max_weight=cap) for batch in (messages, others)
    )
    moved = np.linalg.norm(np.hstack([present[name] - absent[name] for name in present]))
    assert moved <= (clip or FIRST_CLIP)


@pytest.mark.parametrize("value", [1e-3, 0.1, 0.3, 1e17, 1e25, 3e38])
def test_the_bound_holds_on_a_long_update_without_any_tolerance(value):
    updates = Updates.of([Sender("a", 1)], torch.full((1, 2_000_001), value))
    central = Intake(rules.Mean(1), clip=0.7).take_all([updates]).total
    local = privatise(updates, 0.7, [0], Noise(), 1).values
    for clipped in (central, local):
        assert (0.6999 if value < 1e30 else 0) <= clipped.double().norm() <= 0.7


@pytest.mark.parametrize(
    ("clients", "expected"),
    [
        ([(1, model())], [0, 0, 0, 0]),
        ([(1, model(scalar=1000))], [0, 0, 0, 1]),
        ([(1, model([3, 0, 0], 4, steps=1000))], [0.6, 0, 0, 0.8]),
        ([(1, dict(reversed(model([0.1, 0, 0], 0.2).items())))], [0.1, 0, 0, 0.2]),
        ([(10**6, model(scalar=5)), (1, model(scalar=-0.5))], [0, 0, 0, 0.5]),
        ([Error(1, "failed"), (1, model(scalar=0.5))], [0, 0, 0, 0.5]),
    ],
    ids=["zero norm", "0-d", "counter", "key order", "unequal counts", "an error"],
)
def test_updates_are_clipped_by_name_and_weigh_alike(clients, expected):
    total = noiseless_sum(model(), replies(*clients))
    assert np.hstack([total["m"], total["s"]]) == pytest.approx(expected, abs=1e-5)


def test_capped_weights_count_as_shares_of_the_cap():
    messages = replies((2, model(scalar=0.5)), (99, model(scalar=0.5)))
    assert noiseless_sum(model(), messages, max_weight=8)["s"] == pytest.approx(0.625)


def test_integer_tensors_are_neither_noised_nor_moved():
    messages = replies(*[(1, model(steps=500))] * 2)
    assert one_round(private(noise_multiplier=1e4), model(steps=7), messages)["steps"] == 7


@pytest.mark.parametrize("answers", [0, 2, 10])
def test_the_noise_is_the_same_however_many_reply(answers):
    zeros, strategy = np.zeros(40_000), private(clip=2, noise_multiplier=3, fraction_train=0.5)
    noise = one_round(strategy, zeros, replies(*[(1, zeros)] * answers), 10)["w"]
    assert stats.kstest(noise, stats.norm(0, 3 * 2 / 5).cdf).statistic < 0.02
    assert strategy.rounds_spent == 1


def test_global_seeds_fix_neither_noise_nor_cohorts():
    def draw(**settings):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        grid = LocalGrid([lambda _: None] * 100)
        result = private(100, fraction_train=0.5, **settings).start(grid, record([0] * 4), 1)
        return result.arrays["w"].data, [message.metadata.dst_node_id for message in grid.sent[0]]

    assert all(one != other for one, other in zip(draw(), draw(), strict=True))
    assert draw(reproducible_seed=1) == draw(reproducible_seed=1) != draw(reproducible_seed=2)


def test_clients_are_sampled_independently():
    privacy = CentralPrivacy(1, 0.2, 30, noise=Noise(0))
    cohorts = [privacy.sample(30, number) for number in range(2000)]
    assert np.bincount(np.hstack(cohorts).astype(int)) / 2000 == pytest.approx([0.2] * 30, abs=0.04)
    assert np.var([len(cohort) for cohort in cohorts]) == pytest.approx(30 * 0.2 * 0.8, rel=0.1)


def test_only_the_sampled_have_a_say_and_one_charge_buys_one_release():
    strategy = private(fraction_train=0.5, noise_multiplier=1e-3, reproducible_seed=0)
    cohort = strategy.configure_train(1, record(0), ConfigRecord(), LocalGrid([None] * 10))
    first, second = (strategy.aggregate_train(1, replies(*[(1, 0.5)] * 10))[0] for _ in range(2))
    assert 0 < len(cohort) < 10
    assert numbers(first)["w"] == pytest.approx(0.5 * len(cohort) / 5, abs=1e-3)
    assert numbers(second)["w"] == [0]


@pytest.mark.parametrize("median", [0.003, 2.0])
def test_an_adaptive_bound_finds_the_median_norm(median):
    privacy = CentralPrivacy(1, 1, 200, noise=Noise(0))
    norms = (median * np.geomspace(0.25, 4, 200)).tolist()
    for number in range(120):
        privacy.release(torch.zeros(1), norms, number)
    assert privacy.clip == pytest.approx(median, rel=0.1)


@pytest.mark.parametrize(("norm", "end"), [(0.0, CLIP_RANGE[0]), (1e30, CLIP_RANGE[1])])
def test_an_adaptive_bound_stays_in_its_range_even_if_the_population_is_understated(norm, end):
    privacy = CentralPrivacy(1e-3, 1, 1)
    for number in range(40):
        privacy.release(torch.zeros(1), [norm] * 10_000, number)
    assert privacy.clip == end


def test_the_sum_and_the_count_together_spend_what_is_accounted():
    sums, counts = [], []
    for seed in range(3000):
        privacy = CentralPrivacy(2, 1, 1000, noise=Noise(seed))
        # All unclipped: the next bound is a tenth lower, and this round's noise must not follow it.
        sums.append(privacy.release(torch.zeros(200), [0.0] * 1000, 1) * 1000 / FIRST_CLIP)
        counts.append(-math.log(privacy.clip / FIRST_CLIP) / 0.2 * 1000)
    precision = 1 / float(torch.cat(sums).var()) + 0.5**2 / np.var(counts)
    assert precision**-0.5 == pytest.approx(2, rel=0.005)


@pytest.mark.parametrize("rule", [rules.Median(), rules.Mean(), type("Own", (rules.Mean,), {})(1)])
def test_central_noise_is_refused_on_a_rule_of_unbounded_sensitivity(rule):
    with pytest.raises(ValueError, match="plain mean"):
        Aggregator(rule, privacy=CentralPrivacy(1, 1, 10))


def test_local_replies_tell_nothing_but_a_clipped_noisy_update():
    senders = [Sender("a", 500, 0.3), Sender("empty", 0), Sender("diverged", 9, math.inf)]
    values = torch.tensor([[30.0, 40], [0, 0], [math.nan, 1]])
    sent, noise = (
        privatise(Updates.of(senders, rows), 2, [1, 1, 1], Noise(0), 1)
        for rows in (values, torch.zeros(3, 2))
    )
    assert sent.senders == tuple(Sender(sender.name, 1) for sender in senders)
    torch.testing.assert_close(
        sent.values - noise.values, torch.tensor([[1.2, 1.6], [0, 0], [0, 0]]), atol=1e-4, rtol=0
    )
    assert noise.values.unique().numel() == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_train_nodes", 2),
        ("fraction_evaluate", 0.5),
        ("min_evaluate_nodes", 2),
        ("train_metrics_aggr_fn", print),
        ("evaluate_metrics_aggr_fn", print),
        ("noise_multiplier", 0),
        ("noise_multiplier", None),
        ("clip", math.inf),
        ("epsilon", math.nan),
        ("population", 0),
        ("delta", 1),
        ("fraction_train", 0),
        ("max_weight", 0),
        ("max_weight", None),
    ],
)
def test_a_setting_that_would_break_the_guarantee_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        private(**{name: value})


def test_batch_norm_is_refused_before_anything_is_spent():
    strategy = private()
    with pytest.raises(ValueError, match="GroupNorm"):
        one_round(strategy, ArrayRecord(torch.nn.BatchNorm1d(2).state_dict()), [])
    assert strategy.epsilon == 0


def test_a_budget_alone_is_spread_over_the_rounds():
    strategy = DPFedAvg(population=10, epsilon=2, fraction_train=0.5)
    result = strategy.start(LocalGrid([quadratic(1.0)] * 10), record(0), 8)
    assert strategy.rounds_spent == 8
    assert 1.99 < strategy.epsilon <= 2
    assert result.train_metrics_clientapp == result.evaluate_metrics_clientapp == {}


def test_nothing_is_sent_once_the_budget_is_spent_even_after_a_restart():
    budget, spent = epsilon(Mechanism(1), 3, 1e-5) + 0.01, []
    grid = LocalGrid([quadratic(1.0)] * 10)
    strategy = private(epsilon=budget, on_spend=lambda n: spent.append((n, len(grid.sent))))
    result = strategy.start(grid, record(0), 5)
    assert [len(batch) for batch in grid.sent] == [10, 0] * 3 + [0, 0] * 2
    assert spent == [(1, 0), (2, 2), (3, 4)]
    assert strategy.epsilon <= budget

    again = private(epsilon=budget, rounds_spent=3).start(grid, result.arrays, 2)
    assert not any(grid.sent[10:])
    assert again.arrays == result.arrays


@pytest.fixture
def logged(caplog):
    """Runs a strategy, and gives the lines of its log."""

    def run(strategy, nodes):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "flwr"):
            strategy.start(LocalGrid(nodes), record(0), 3)
        return caplog.messages

    return run


def test_the_log_is_the_same_whoever_is_sampled_and_whatever_they_send(logged):
    bad = [Error(1, "secret"), content(0, 1), content(1, math.nan), content(1, [1, 2]), None]
    strategy = private(fraction_train=0.9, clip=None)
    troubled = logged(strategy, [lambda _, body=body: body for body in bad * 3])
    assert troubled == logged(private(fraction_train=0.9, clip=None), [quadratic(1.0)] * 10)
    assert any("Privacy spent" in line for line in troubled)
    assert not any("finished in" in line for line in troubled)
    assert (strategy.left_out, strategy.skipped) == ([], None)


@pytest.mark.parametrize(
    ("settings", "warning"),
    [({"noise_multiplier": 0.05}, "no real protection"), ({"reproducible_seed": 0}, "NOT PRIVATE")],
)
def test_a_run_without_real_protection_says_so(logged, settings, warning):
    assert warning in logged(private(**settings), [quadratic(1.0)])[-1]
    assert warning not in "".join(logged(private(), [quadratic(1.0)]))
