"""Inputs on which Flower's own strategies crash or go wrong."""

import math

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Error, MetricRecord, RecordDict

import strategies
from strategies import FedAdam, FedAvg, Krum, TrimmedMean
from strategies.flower.arrays import decode, encode
from tests.strategies.federation import LocalGrid, one_round, quadratic
from tests.strategies.messages import content, numbers, record, replies, reply

HONEST = [(10, [1, 1]), (10, [2, 2]), (10, [3, 3])]
WHOLE = Array(np.ones(2, np.float32))


def damaged(data):
    return {"w": Array(WHOLE.dtype, WHOLE.shape, WHOLE.stype, data)}


BAD = {
    "empty and NaN": (content(0, [math.nan] * 2), "no examples"),
    "NaN": (content(10, [1, math.nan]), "NaN or Inf"),
    "Inf": (content(10, [math.inf, -math.inf]), "NaN or Inf"),
    "beyond float32": (content(10, {"w": np.full(2, 1e300)}), "NaN or Inf"),
    "negative count": (content(-5, [9, 9]), "impossible count"),
    "NaN count": (content(math.nan, [9, 9]), "impossible count"),
    "infinite count": (content(math.inf, [9, 9]), "impossible count"),
    "huge count": (content(10**400, [9, 9]), "impossible count"),
    "fractional count": (content(2.5, [9, 9]), "impossible count"),
    "list of counts": (content([1, 2], [9, 9]), "impossible count"),
    "no count": (RecordDict({"arrays": record([9, 9]), "m": MetricRecord()}), "no num-examples"),
    "wrong shape": (content(10, [9, 9, 9]), "wrong shape"),
    "shape that broadcasts": (content(10, [[9, 9]]), "wrong shape"),
    "missing key": (content(10, {}), "'w' is missing"),
    "extra key": (content(10, {"w": WHOLE, "x": WHOLE}), "'x' is unknown"),
    "no arrays": (RecordDict({"m": MetricRecord({"num-examples": 1})}), "0 array records"),
    "garbage": (content(10, damaged(b"garbage")), "corrupt array"),
    "cut short": (content(10, damaged(WHOLE.data[:-1])), "corrupt array"),
    "text": (content(10, {"w": np.array(["a", "b"])}), "corrupt array"),
    "complex": (content(10, {"w": np.ones(2, np.complex64)}), "corrupt array"),
    "error": (Error(1, "out of memory\x1b[2J\n"), "error: out of memory [2J "),
}


@pytest.mark.parametrize("make", [FedAvg, TrimmedMean])
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_reply_is_left_out_with_its_reason(make, fault):
    body, reason = BAD[fault]
    strategy = make()
    assert one_round(strategy, [0, 0], replies(body, *HONEST))["w"].tolist() == [2, 2]
    [rejection] = strategy.left_out
    assert rejection.client == "2"
    assert reason in rejection.reason
    alone, _ = make().aggregate_train(1, replies(body, *HONEST))
    assert numbers(alone)["w"].tolist() == [2, 2]


@pytest.mark.parametrize("clients", [[], [(0, [1, 1])] * 3, [(10, [1, 1, 1])] * 3])
def test_without_a_usable_reply_the_model_stays(clients):
    strategy = FedAvg()
    assert one_round(strategy, [7, 7], replies(*clients))["w"].tolist() == [7, 7]
    assert strategy.skipped == "no client sent a usable update"


@pytest.mark.parametrize("clients", [[], [(0, 1)], [(5, {})]])
def test_without_a_model_or_a_usable_reply_there_is_no_result(clients):
    assert FedAvg().aggregate_train(1, replies(*clients)) == (None, None)


def test_an_update_that_would_overflow_the_sum_does_not_stop_the_round():
    strategy = FedAvg()
    assert one_round(strategy, [0, 0], replies(*HONEST, (1000, [3e38, 0])))["w"].tolist() == [2, 2]
    assert "too large" in strategy.left_out[0].reason


def test_a_round_that_overflows_leaves_the_model_and_the_optimiser_as_they_were():
    strategy = FedAdam()
    one_round(strategy, [0, 0], replies(*HONEST))
    before = strategy.aggregator.state()
    assert one_round(strategy, [0, 0], replies(*HONEST, (1, [1e25, 0])))["w"].tolist() == [0, 0]
    assert "overflows" in strategy.skipped
    torch.testing.assert_close(strategy.aggregator.state(), before, rtol=0, atol=0)


def test_empty_clients_have_no_vote_in_a_trimmed_mean():
    clients = [(10, 1), (10, 2), (10, 9), (0, 100), (0, 100)]
    assert one_round(TrimmedMean(), 0, replies(*clients))["w"] == [2]


def test_four_voters_are_trimmed_and_two_are_not_averaged():
    assert one_round(TrimmedMean(), 0, replies(*[(1, x) for x in (1, 2, 3, 99)]))["w"] == [2.5]
    strategy = TrimmedMean()
    assert one_round(strategy, 7, replies((1, 1), (1, 99)))["w"] == [7]
    assert strategy.skipped == "too few voters: the rule needs 3, and had 2"


def test_a_repeated_reply_counts_once_and_conflicting_ones_not_at_all():
    strategy, messages = FedAvg(), replies((1, 1), (1, 2), (1, 6))
    assert one_round(strategy, 0, [*messages, reply(4, content(1, 6))])["w"] == [3]
    assert [r.reason for r in strategy.left_out] == ["duplicate reply"]
    for order in (1, -1):
        assert one_round(strategy, 0, [*messages, reply(4, content(1, 7))][::order])["w"] == [1.5]


def test_odd_metrics_cost_only_themselves():
    messages = replies(
        content(30, 1, loss=1.0, recall=[1.0, 0.0]),
        content(10, 1, loss=5.0, recall=[0.0, 1.0]),
        content(10, 1),
        content(10, 1, loss=math.nan, recall=[1.0], odd=10**400),
        content(10, 1, **{f"flood-{i}": 1.0 for i in range(10_000)}),
    )
    _, metrics = FedAvg().aggregate_train(1, messages)
    assert dict(metrics) == {"loss": 2.0, "recall": [0.75, 0.25]}


def test_a_failing_metrics_function_does_not_cost_the_round():
    strategy = FedAvg(train_metrics_aggr_fn=lambda contents, _: contents[0]["absent"])
    arrays, metrics = strategy.aggregate_train(1, replies(*HONEST))
    assert (numbers(arrays)["w"].tolist(), metrics) == ([2, 2], None)


def test_bad_replies_end_neither_training_nor_evaluation():
    bad = [lambda _, body=body: body for body, _ in BAD.values()]
    grid = LocalGrid([quadratic(4.0), quadratic(6.0), lambda _: None, *bad])
    result = FedAvg().start(grid, record([1, 1]), 2)
    assert numbers(result.arrays)["w"].tolist() == [4, 4]
    assert result.evaluate_metrics_clientapp[2]["loss"] == 2


@pytest.mark.parametrize("name", ["FedAvg", "TrimmedMean", "Krum", "FedAdam"])
@pytest.mark.parametrize("sent", [True, False])
def test_dtypes_are_kept_and_counters_stay_whole(name, sent):
    def model(steps, dtype=np.float32):
        return {
            "big": np.int64(2**60 + 1 + steps),
            "w": np.ones(2, dtype),
            "counter": np.int64(steps),
            "flags": np.array([True, False]),
            "half": np.ones(2, np.float16),
            "nothing": np.ones((0, 3), np.float32),
        }

    clients = [(7, model(100, np.float64))] + [(count, model(100)) for count in range(3, 9)]
    strategy = getattr(strategies, name)()
    if sent or name == "FedAdam":
        result = one_round(strategy, model(0), replies(*clients))
    else:
        result = numbers(strategy.aggregate_train(1, replies(*clients))[0])
    assert list(result) == list(model(0))
    for key, expected in model(100).items():
        np.testing.assert_array_equal(result[key], expected, strict=True)


def test_a_hostile_counter_is_not_the_base_of_the_others():
    clients = [(1, {"n": np.int64(n)}) for n in (2**62, 101, 101, 101, 2**62 + 12345)]
    arrays, _ = strategies.Median().aggregate_train(1, replies(*clients))
    assert numbers(arrays)["n"] == 101


def test_a_large_model_is_aggregated_in_inference_mode():
    ones = np.ones(800_000)
    with torch.inference_mode():
        for strategy in (FedAvg(), TrimmedMean()):
            result = one_round(strategy, ones, replies(*[(1, k * ones) for k in (1, 2, 3)]))
            assert (result["w"] == 2).all()


def test_bfloat16_travels_and_is_averaged():
    def model(value):
        return encode({"w": torch.full((2,), value, dtype=torch.bfloat16)})

    arrays, _ = FedAvg().aggregate_train(1, replies((1, model(1)), (1, model(2))))
    torch.testing.assert_close(decode(arrays), decode(model(1.5)))


def test_a_mask_of_infinities_stays_and_rejects_nobody():
    def model(w):
        return {"mask": np.array([0, -np.inf], np.float32), "w": np.float32(w)}

    result = one_round(FedAvg(), model(0), replies((1, model(1)), (1, model(3))))
    assert (result["w"], result["mask"].tolist()) == (2, [0, -math.inf])


def test_batch_norm_statistics_bypass_the_server_optimiser():
    base = torch.nn.BatchNorm1d(2).state_dict()
    base["running_var"] = torch.full((2,), 0.01)
    trained = base | {"running_var": torch.full((2,), 0.001), "bias": torch.ones(2)}
    messages = replies(*[(10, ArrayRecord(trained))] * 2)
    result = one_round(FedAdam(learning_rate=0.1), ArrayRecord(base), messages)
    assert result["running_var"] == pytest.approx(0.001)
    assert result["bias"] == pytest.approx(0.1, rel=0.01)


def test_a_thousand_float16_ones_have_a_mean_of_one():
    ones = record({"w": np.ones(3, np.float16)})
    result = one_round(FedAvg(), {"w": np.zeros(3, np.float16)}, replies(*[(1, ones)] * 1000))
    np.testing.assert_array_equal(result["w"], np.ones(3, np.float16), strict=True)


@pytest.mark.parametrize("sent", [True, False])
def test_krum_tells_tiny_updates_apart(sent):
    for seed in range(20):
        random = np.random.default_rng(seed)
        base = random.standard_normal(1000)
        models = base + 1e-5 * random.standard_normal((7, 1000))
        models[0] += 1e-4
        messages = replies(*[(1, model) for model in models])
        if sent:
            chosen = one_round(Krum(1), base, messages)["w"]
        else:
            chosen = numbers(Krum(1).aggregate_train(1, messages)[0])["w"]
        assert np.abs(chosen - models[1:]).max(1).min() < 1e-6
