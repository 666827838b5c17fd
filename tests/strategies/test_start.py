"""The strategies in a plain Flower app: stock `start()`, stock replies."""

import numpy as np
import pytest
from flwr.serverapp import strategy as stock

import strategies
from strategies import optimizers, rules
from tests.strategies.federation import LocalGrid, one_round, quadratic
from tests.strategies.messages import content, numbers, record, replies

SETTINGS = {
    "DPFedAvg": {"population": 7, "clip": 1, "noise_multiplier": 0.01},
    "FedAdagrad": {"learning_rate": 1.0},
    "FedAdam": {"learning_rate": 0.1},
    "FedAvgM": {"momentum": 0.5},
    "FedYogi": {"learning_rate": 0.1},
    "RuleStrategy": {"rule": rules.NearestMixing(rules.Median()), "optimizer": optimizers.Sgd(0.5)},
    "Scaffold": {"epochs": 1, "batch_size": 10, "learning_rate": 0.5},
}


@pytest.mark.parametrize("name", sorted(set(strategies.__all__) - {"Rule", "Updates"}))
def test_every_strategy_learns_under_stock_start(name):
    strategy = getattr(strategies, name)(**SETTINGS.get(name, {}), min_available_nodes=3)
    assert isinstance(strategy, stock.Strategy)
    grid = LocalGrid([quadratic(optimum) for optimum in np.linspace(0.97, 1.03, 7)])
    result = strategy.start(grid, record([0, 0]), 60 if name in ("FedAdam", "FedYogi") else 15)
    assert numbers(result.arrays)["w"] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (strategies.FedAvg(), stock.FedAvg()),
        (strategies.TrimmedMean(0.25), stock.FedTrimmedAvg(beta=0.25)),
        (strategies.Median(), stock.FedMedian()),
        (strategies.Krum(2), stock.Krum(num_malicious_nodes=2)),
        (strategies.MultiKrum(2, 5), stock.MultiKrum(num_malicious_nodes=2, num_nodes_to_select=5)),
        (
            strategies.FedAvgM(0.7, 0.8),
            stock.FedAvgM(server_learning_rate=0.7, server_momentum=0.8),
        ),
        (strategies.FedYogi(0.05), stock.FedYogi(eta=0.05)),
        (strategies.FedAdagrad(0.05), stock.FedAdagrad(eta=0.05)),
        (strategies.FedProx(0.1), stock.FedProx(proximal_mu=0.1)),
    ],
    ids=lambda strategy: type(strategy).__name__,
)
def test_runs_agree_with_stock_flower_where_it_is_right(ours, theirs):
    optima = np.random.default_rng(0).standard_normal((12, 5))
    results = [
        strategy.start(LocalGrid([quadratic(optimum) for optimum in optima]), record([1] * 5), 4)
        for strategy in (ours, theirs)
    ]
    mine, expected = (numbers(result.arrays)["w"] for result in results)
    np.testing.assert_allclose(mine, expected, atol=1e-5)
    mine, expected = (result.evaluate_metrics_clientapp[4]["loss"] for result in results)
    assert mine == pytest.approx(expected, rel=1e-4)


def test_flowers_own_arguments_are_honoured():
    def node(message):
        body = content(1, message.content["model"]["w"].numpy() + 1)
        body["metrics"]["weight"] = 0.5
        assert message.content["settings"]["proximal-mu"] == 0.3
        return body

    strategy = strategies.FedProx(
        0.3,
        fraction_train=0.5,
        fraction_evaluate=0.0,
        weighted_by_key="weight",
        arrayrecord_key="model",
        configrecord_key="settings",
    )
    grid = LocalGrid([node] * 8)
    assert numbers(strategy.start(grid, record(0), 2).arrays)["w"] == [2]
    assert [len(batch) for batch in grid.sent] == [4, 0, 4, 0]


def test_a_run_that_skips_every_round_still_returns_its_model():
    result = strategies.TrimmedMean().start(LocalGrid([quadratic(1.0)] * 2), record(7), 2)
    assert numbers(result.arrays)["w"] == [7]


def test_scaffold_removes_the_drift_that_biases_fedavg():
    steps, rate = 10, 0.05
    curvatures, optima = [1.0, 2.0, 8.0], [-3.0, 0.0, 9.0]

    def node(curvature, optimum, variates):
        own = len(variates)
        variates.append(0.0)

        def answer(message):
            w = start = message.content["arrays"]["w"].numpy()
            control = message.content.get("control")
            correction = control["w"].numpy() - variates[own] if control else 0
            for _ in range(steps):
                w = w - rate * (curvature * (w - optimum) + correction)
            variates[own] = (start - w) / (steps * rate) - correction
            return content(steps, w)

        return answer

    def run(strategy, rounds):
        variates = []
        grid = LocalGrid([node(*pair, variates) for pair in zip(curvatures, optima, strict=True)])
        return numbers(strategy.start(grid, record(0), rounds).arrays)["w"], variates

    best = np.average(optima, weights=curvatures)
    assert abs(run(strategies.FedAvg(fraction_evaluate=0), 30)[0] - best) > 1
    model, _ = run(strategies.Scaffold(1, 1, rate, fraction_evaluate=0), 60)
    assert model == pytest.approx(best, abs=1e-3)
    sampled = strategies.Scaffold(1, 1, rate, fraction_train=0.7, fraction_evaluate=0)
    _, variates = run(sampled, 5)
    assert float(sampled.control.state["c"]) == pytest.approx(np.hstack(variates).mean(), abs=1e-4)


@pytest.mark.parametrize("strategy", [strategies.FedAdam(), strategies.Scaffold(1, 1, 0.1)])
def test_a_strategy_that_needs_the_model_says_so(strategy):
    with pytest.raises(RuntimeError, match="configure_train"):
        strategy.aggregate_train(1, replies((1, 1)))


def test_a_users_rule_needs_only_combine():
    class Largest(strategies.Rule):
        def combine(self, updates):
            return updates.values.double().amax(0)

    class Wrong(strategies.Rule):
        def combine(self, updates):
            return updates.values

    messages = replies((1, [1, 5]), (1, [3, 2]), (0, [9, 9]))
    assert one_round(strategies.RuleStrategy(Largest()), [1, 1], messages)["w"].tolist() == [3, 5]
    with pytest.raises(ValueError, match=r"Wrong.combine must return a tensor of shape \(2,\)"):
        one_round(strategies.RuleStrategy(Wrong()), [1, 1], messages)
