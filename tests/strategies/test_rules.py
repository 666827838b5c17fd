"""Each rule against SciPy, or against its definition written out slowly."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from scipy.spatial.distance import cdist

from strategies import RuleStrategy, Updates, matrix, rules
from strategies.rules.sorting import sorted_columns
from strategies.updates import Sender
from tests.strategies.federation import one_round
from tests.strategies.messages import replies


def cohort(rows, width=700):
    random = np.random.default_rng(rows)
    spread = random.uniform(0.5, 2, (rows, 1))
    return (1 + spread * random.standard_normal((rows, width))).astype(np.float32)


def batch(values):
    return Updates.of([Sender(str(i), 1) for i in range(len(values))], torch.tensor(values))


@pytest.fixture(params=["dense", "stacked", "replies"])
def combine(request, monkeypatch):
    """A rule's result, for each way of holding updates, in several blocks and tiles."""
    monkeypatch.setattr(matrix, "BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(matrix, "TILE_ELEMENTS", 2000)

    def tensors(row):
        return dict(zip("abc", np.split(row, [1, len(row) // 2]), strict=True))

    def run(rule, values):
        if request.param == "replies":
            base = np.linspace(-1, 1, values.shape[1], dtype=np.float32)
            messages = replies(*[(1, tensors(base + row)) for row in values])
            result = one_round(RuleStrategy(rule), tensors(base), messages)
            return np.concatenate(list(result.values())) - base
        parts = np.array_split(values, 3 if request.param == "stacked" else 1)
        return rule.combine(Updates.join([batch(part) for part in parts])).numpy()

    return run


def close(actual, expected, tolerance=5e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def krum_order(values, attackers):
    nearest = np.sort(cdist(values, values, "sqeuclidean"))
    return nearest[:, 1 : max(1, len(values) - attackers - 2) + 1].sum(1).argsort(stable=True)


def nearest_means(values, attackers):
    return values[cdist(values, values).argsort()[:, : len(values) - attackers]].mean(1)


@pytest.mark.parametrize("rows", range(1, 36))
def test_columns_are_sorted_for_any_number_of_rows(rows):
    values = cohort(rows, 3000).round(1)
    np.testing.assert_array_equal(sorted_columns(torch.tensor(values)), np.sort(values, 0))


@pytest.mark.parametrize("rows", [10, 41])
def test_mean_trimmed_mean_and_median(combine, rows):
    values = cohort(rows)
    close(combine(rules.Mean(), values), values.mean(0))
    close(combine(rules.TrimmedMean(0), values), values.mean(0))
    close(combine(rules.TrimmedMean(0.3), values), stats.trim_mean(values, 0.3))
    close(combine(rules.Median(), values), np.median(values, 0))


@pytest.mark.parametrize(
    ("trim", "voters", "cut"),
    [(0.2, 3, 1), (0.01, 50, 1), (0.2, 14, 2), (0.29, 100, 29), (0, 9, 0)],
)
def test_how_many_are_trimmed(trim, voters, cut):
    assert rules.TrimmedMean(trim).tolerates(voters) == cut


@pytest.mark.parametrize(("select", "count"), [(1, 1), (4, 4), (None, 10), (99, 10)])
def test_multi_krum(combine, select, count):
    values = cohort(13)
    expected = values[krum_order(values, 3)[:count]].mean(0)
    close(combine(rules.MultiKrum(3, select), values), expected)


@pytest.mark.parametrize(("rows", "attackers"), [(19, 4), (21, 4), (5, 0)])
def test_bulyan(combine, rows, attackers):
    values = cohort(rows)
    left, picked = list(values), []
    while len(picked) < rows - 2 * attackers:
        picked.append(left.pop(krum_order(left, attackers)[0]))
    picked = np.array(picked)
    order = np.abs(picked - np.median(picked, 0)).argsort(0)[: rows - 4 * attackers]
    expected = np.take_along_axis(picked, order, 0).mean(0)
    close(combine(rules.Bulyan(attackers), values), expected)


def test_geometric_median(combine):
    values = cohort(9).astype(float)

    def distances(point):
        norms = np.linalg.norm(point - values, axis=1)
        return norms.sum(), ((point - values) / norms[:, None]).sum(0)

    limits = {"gtol": 1e-9, "ftol": 0}
    best = optimize.minimize(distances, values.mean(0), jac=True, method="L-BFGS-B", options=limits)
    close(combine(rules.GeometricMedian(), values.astype(np.float32)), best.x, 1e-4)


def test_the_geometric_median_may_be_one_of_the_updates(combine):
    values = np.float32([[1, 2], [1, 2], [1, 2], [50, 0], [0, -50]])
    close(combine(rules.GeometricMedian(), values), [1, 2], 1e-4)


@pytest.mark.parametrize("radius", [5.0, None])
def test_centered_clipping_goes_on_from_its_last_result(combine, radius):
    rule, centre = rules.CenteredClipping(radius), 0
    for values in (cohort(7), cohort(9)):
        for _ in range(3):
            norms = np.linalg.norm(values - centre, axis=1, keepdims=True)
            factors = np.minimum(1, (radius or np.median(norms)) / norms)
            centre = centre + (factors * (values - centre)).mean(0)
        close(combine(rule, values), centre)


def test_nearest_mixing(combine):
    values = cohort(11)
    mixed = nearest_means(values, 4)
    close(combine(rules.NearestMixing(rules.TrimmedMean(), 4), values), stats.trim_mean(mixed, 0.2))
    for rule in (rules.MultiKrum(2), rules.GeometricMedian()):
        expected = rule.combine(batch(mixed))
        close(combine(rules.NearestMixing(rule, 4), values), expected, 1e-4)


@pytest.mark.parametrize(("rows", "size"), [(7, 3), (40, 2)])
def test_bucketing_shares_out_the_updates_afresh_each_round(rows, size):
    seen = []

    class Spy(rules.Rule):
        def combine(self, updates):
            seen.append(updates.values.numpy())
            return updates.values[0]

    rule, updates = rules.Bucketing(Spy(), size), batch(np.eye(rows, dtype=np.float32))
    for mixer in (rule, rule, rules.Bucketing(Spy(), size), rules.Bucketing(Spy(), size, seed=1)):
        mixer.combine(updates)
    first, second, again, reseeded = seen
    members = first > 0
    assert members.sum(0).tolist() == [1] * rows
    assert members.sum(1).tolist() == [min(size, rows - start) for start in range(0, rows, size)]
    close(first, members / members.sum(1, keepdims=True))
    assert [np.array_equal(first, x) for x in (second, again, reseeded)] == [False, True, False]


@pytest.mark.parametrize(
    ("rule", "least", "tolerated"),
    [
        (rules.TrimmedMean(), 3, 1),
        (rules.Median(), 3, 1),
        (rules.GeometricMedian(), 3, 1),
        (rules.CenteredClipping(), 3, 1),
        (rules.MultiKrum(), 5, 1),
        (rules.MultiKrum(3, 1), 9, 3),
        (rules.Bulyan(), 7, 1),
        (rules.Bulyan(2), 11, 2),
        (rules.Bucketing(rules.Median(), 3), 7, 1),
        (rules.NearestMixing(rules.Median(), 3), 7, 3),
    ],
)
def test_a_rule_does_not_run_below_its_least_size(rule, least, tolerated):
    strategy, voters = RuleStrategy(rule), [(1, 5)] * (least - 1)
    assert one_round(strategy, 0, replies(*voters, (0, 5)))["w"] == [0]
    assert strategy.skipped == f"too few voters: the rule needs {least}, and had {least - 1}"
    assert one_round(strategy, 0, replies(*voters, (1, 5)))["w"] == pytest.approx([5])
    assert strategy.skipped is None
    assert rule.tolerates(least) == tolerated


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (rules.TrimmedMean, {"trim": 0.5}),
        (rules.TrimmedMean, {"trim": float("nan")}),
        (rules.MultiKrum, {"select": 0}),
        (rules.Bulyan, {"attackers": -1}),
        (rules.CenteredClipping, {"radius": 0}),
    ],
)
def test_an_impossible_setting_is_named(make, setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} = "):
        make(**setting)
