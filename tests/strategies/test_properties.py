"""What holds for every rule, on cohorts that Hypothesis draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from strategies import RuleStrategy, rules
from tests.strategies.federation import one_round, seeded
from tests.strategies.messages import replies

ROBUST = {
    "trimmed-mean": rules.TrimmedMean,
    "median": rules.Median,
    "krum": lambda: rules.MultiKrum(select=1),
    "multi-krum": rules.MultiKrum,
    "bulyan": rules.Bulyan,
    "geometric-median": rules.GeometricMedian,
    "centered-clipping": rules.CenteredClipping,
    "bucketing, median": lambda: rules.Bucketing(rules.Median()),
    "bucketing, krum": lambda: rules.Bucketing(rules.MultiKrum(), 3),
    "nearest, trimmed-mean": lambda: rules.NearestMixing(rules.TrimmedMean()),
    "nearest, bulyan": lambda: rules.NearestMixing(rules.Bulyan()),
    "nearest, geometric-median": lambda: rules.NearestMixing(rules.GeometricMedian()),
    "nearest, centered-clipping": lambda: rules.NearestMixing(rules.CenteredClipping()),
}
RULES = {"mean": rules.Mean, **ROBUST}
WIDTH = 5
quick = settings(seeded, max_examples=8)
seeds = st.integers(0, 2**32)


def draw(name, seed):
    random = np.random.default_rng(seed)
    rows = random.integers(max(RULES[name]().least_voters, 2), 40)
    return random, random.standard_normal((rows, WIDTH))


def combine(name, base, models):
    """In float64, so that rounding does not change which updates a rule picks."""
    messages = replies(*[(1 + i, {"w": model}) for i, model in enumerate(models)])
    return one_round(RuleStrategy(RULES[name]()), {"w": base}, messages)["w"]


@pytest.mark.parametrize("name", RULES)
@quick
@given(seeds, st.floats(width=32))
def test_neither_arrival_order_nor_an_empty_client_changes_a_bit(name, seed, junk):
    random, models = draw(name, seed)
    clients = [(int(random.integers(1, 99)), model) for model in models]
    place = random.integers(len(clients))
    messages = replies(*clients[:place], (0, [junk] * WIDTH), *clients[place:])
    shuffled = [messages[i] for i in random.permutation(len(messages))]
    results = [
        one_round(RuleStrategy(RULES[name]()), [1] * WIDTH, sent)["w"].tobytes()
        for sent in (replies(*clients), shuffled)
    ]
    assert results[0] == results[1]


# Bulyan's last picks are between two updates that are each other's nearest: a tie.
@pytest.mark.parametrize("name", [name for name in RULES if "bu" not in name])
@quick
@given(seeds)
def test_it_does_not_matter_which_client_sent_which_update(name, seed):
    random, models = draw(name, seed)
    clients = [(1 + i, {"w": model}) for i, model in enumerate(models)]
    first, second = (
        one_round(RuleStrategy(RULES[name]()), {"w": np.zeros(WIDTH)}, replies(*order))["w"]
        for order in (clients, [clients[i] for i in random.permutation(len(clients))])
    )
    np.testing.assert_allclose(first, second, atol=1e-5)


@pytest.mark.parametrize("name", RULES)
@quick
@given(seeds, st.integers(-30, 30), st.floats(-1000, 1000))
def test_the_result_follows_a_shift_and_a_scale(name, seed, power, shift):
    _, models = draw(name, seed)
    zeros, scale = np.zeros(WIDTH), -(2.0**power)
    plain = combine(name, zeros, models)
    np.testing.assert_allclose(combine(name, zeros, scale * models) / scale, plain, atol=1e-9)
    # Centred clipping starts from the global model, which must move along. The others need not.
    base = zeros + shift if "clipping" in name else zeros
    if name != "nearest, bulyan":  # Mixing makes copies, whose ties rounding breaks either way.
        np.testing.assert_allclose(combine(name, base, models + shift) - shift, plain, atol=1e-5)


@pytest.mark.parametrize("name", ROBUST)
@settings(seeded, max_examples=25)
@given(
    seeds,
    st.sampled_from([3.0, 1e4, 1e19, 2e19, 1e30, 1e38, float(np.finfo(np.float32).max)]),
    st.sampled_from(["together", "opposed", "one coordinate"]),
    st.sampled_from([2**63 - 1, -(2**63), 3e38]),
)
def test_as_many_attackers_as_a_rule_tolerates_leave_it_among_the_honest(
    name, seed, size, pattern, counter
):
    random, models = draw(name, seed)
    models, rule = models.astype(np.float32), ROBUST[name]()
    hostile = random.permutation(len(models)) < rule.tolerates(len(models))
    honest = models[~hostile]
    signs = random.choice([-1, 1], models.shape) if pattern == "opposed" else np.ones(models.shape)
    columns = slice(1 if pattern == "one coordinate" else WIDTH)
    models[hostile, columns] = size * signs[hostile, columns]

    def state(w, variance, steps):
        return {"w": w, "running_var": np.float32(variance), "steps": np.asarray(steps)}

    clients = [
        (10**12, state(w, -size, counter)) if bad else (10, state(w, random.uniform(1, 2), 105))
        for w, bad in zip(models, hostile, strict=True)
    ]
    strategy = RuleStrategy(rule)
    result = one_round(strategy, state(np.zeros(WIDTH, np.float32), 1, 100), replies(*clients))
    assert (strategy.skipped, strategy.left_out) == (None, [])
    assert 1 <= result["running_var"] <= 2
    assert result["steps"] == 105
    if rule.coordinatewise:
        assert (honest.min(0) <= result["w"]).all()
        assert (result["w"] <= honest.max(0)).all()
    # Rules that go by distance promise a result within a few times the honest updates' reach.
    assert np.linalg.norm(result["w"]) <= 3 * np.linalg.norm(honest, axis=1).max()
    if size > 100 and ("krum" in name or name == "nearest, trimmed-mean"):
        assert (np.abs(result["w"]) <= np.abs(honest).max(0) + 1e-5).all()


@pytest.mark.parametrize("name", ROBUST)
@pytest.mark.parametrize("size", [1e100, 5e153, 1.7e308])
def test_huge_float64_updates_do_no_more_harm(name, size):
    models = np.random.default_rng(0).uniform(1, 2, (21, WIDTH))
    models[0], models[1] = size, size if "bucketing, krum" not in name else 1
    result = combine(name, np.zeros(WIDTH), models)
    assert ((result > 1) & (result < 2.2)).all()
