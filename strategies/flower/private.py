"""Central differential privacy as a Flower `Strategy`."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result

from strategies.aggregator import Aggregator
from strategies.flower.arrays import decode, encode
from strategies.flower.strategy import RuleStrategy, log, one_each
from strategies.layout import Kind, Layout, Weights
from strategies.privacy import accountant
from strategies.privacy.central import CentralPrivacy
from strategies.privacy.noise import Noise
from strategies.rules import Mean

_REFUSED = {
    "min_train_nodes": "topping up a cohort would break Poisson sampling",
    "fraction_evaluate": "clients' exact scores would escape; evaluate with start(evaluate_fn=...)",
    "min_evaluate_nodes": "there is no federated evaluation",
    "train_metrics_aggr_fn": "clients' exact metrics would escape",
    "evaluate_metrics_aggr_fn": "clients' exact metrics would escape",
}


class DPFedAvg(RuleStrategy):
    """FedAvg that hides whether any one client took part, from all who see only the models.

    Args:
        population: the public number of clients. Sums are divided by `fraction_train` times this.
        clip: the bound on an update's norm. Without one, it follows the median norm.
        noise_multiplier: the noise's deviation over the bound.
        epsilon: the budget. Nothing is sent once it is spent. Without a `noise_multiplier`,
            `start` calibrates one for its `num_rounds`.
        max_weight: weigh clients by their counts up to this cap. By default all weigh alike.
        rounds_spent: rounds that an earlier process ran on this budget with these settings.
        on_spend: called with `rounds_spent` before a round's messages exist, to store it.
        reproducible_seed: derive sampling and noise from this, for experiments. NOT private.
    """

    def __init__(
        self,
        *,
        population: int,
        delta: float = 1e-5,
        clip: float | None = None,
        fraction_train: float = 1.0,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        max_weight: float = 1,
        rounds_spent: int = 0,
        on_spend: Callable[[int], None] | None = None,
        reproducible_seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        for name, reason in _REFUSED.items():
            if kwargs.pop(name, None):
                raise ValueError(f"DPFedAvg refuses {name}: {reason}")
        if noise_multiplier is None and epsilon is None:
            raise ValueError("DPFedAvg needs noise_multiplier or epsilon")
        if max_weight is None or not 1 <= max_weight < math.inf:
            raise ValueError(f"max_weight = {max_weight}: must be a number of at least 1")
        positive = {"population": population, "clip": clip, "epsilon": epsilon}
        for name, value in (positive | {"noise_multiplier": noise_multiplier}).items():
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} = {value}: must be above 0")
        if not (0 < fraction_train <= 1 and 0 < delta < 1 and rounds_spent >= 0):
            raise ValueError("need 0 < fraction_train ≤ 1, 0 < delta < 1 and rounds_spent ≥ 0")
        kwargs.setdefault("min_available_nodes", 1)
        super().__init__(Mean(max_weight), fraction_train, **kwargs)
        self.fraction_evaluate, self.min_train_nodes, self.min_evaluate_nodes = 0.0, 0, 0
        self.budget, self.delta = epsilon, delta
        self.rounds_spent, self._on_spend = rounds_spent, on_spend
        self.privacy = CentralPrivacy(
            noise_multiplier or 0.0, fraction_train, population, clip, Noise(reproducible_seed)
        )
        self.aggregator = Aggregator(self.aggregator.rule, self.aggregator.optimizer, self.privacy)
        self._cohort: set[int] | None = None
        self._affordable = 0

    @property
    def epsilon(self) -> float:
        """The ε spent so far, at `delta`."""
        return self._epsilon_after(self.rounds_spent)

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        *args: Any,
        **kwargs: Any,
    ) -> Result:
        if not self.privacy.noise_multiplier and self.budget:
            if self.rounds_spent:
                raise ValueError("with rounds_spent, give the noise_multiplier that they used")
            self.privacy.noise_multiplier = accountant.calibrate(
                self.budget, self.privacy.sample_rate, max(num_rounds, 1), self.delta
            )
        planned = self.rounds_spent + num_rounds
        if self._affords(planned) and self._epsilon_after(planned) > accountant.WEAK_EPSILON:
            log.warning("ε will reach %.4g: no real protection", self._epsilon_after(planned))
        log.addFilter(_untimed)
        try:
            return super().start(grid, initial_arrays, num_rounds, *args, **kwargs)
        finally:
            log.removeFilter(_untimed)
            log.info("Privacy spent: ε = %.4g at δ = %g", self.epsilon, self.delta)
            if self.privacy.noise.seed is not None:
                log.warning("NOT PRIVATE: the noise came from reproducible_seed")
            elif self.epsilon > accountant.WEAK_EPSILON:
                log.warning("ε = %.4g gives no real protection", self.epsilon)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        if not self.privacy.noise_multiplier:
            raise RuntimeError("the noise is calibrated by start(); or give noise_multiplier")
        self._weights, self._cohort = decode(arrays), None
        if any(e.kind is Kind.FLOAT_BUFFER for e in self._layout(self._weights).entries):
            raise ValueError("BatchNorm's statistics do not survive noise; use GroupNorm")
        if not self._affords(self.rounds_spent + 1):
            log.warning("The privacy budget is spent: round %d sends nothing", server_round)
            return []
        while len(nodes := sorted(grid.get_node_ids())) < self.min_available_nodes:
            log.info("Waiting for %d nodes to connect", self.min_available_nodes)
            time.sleep(1)
        self.rounds_spent += 1
        if self._on_spend:
            self._on_spend(self.rounds_spent)
        self._cohort = {nodes[i] for i in self.privacy.sample(len(nodes), self.rounds_spent)}
        config["server-round"] = server_round
        content = RecordDict({self.arrayrecord_key: arrays, self.configrecord_key: config})
        return [Message(content, node, MessageType.TRAIN) for node in sorted(self._cohort)]

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if self._weights is None:
            raise RuntimeError("a private round must be started, and paid for, by configure_train")
        # One charge pays for one release.
        weights, cohort, self._cohort = self._weights, self._cohort, None
        if cohort is None:
            return encode(weights), None
        messages, _ = one_each(r for r in replies if r.metadata.src_node_id in cohort)
        _, outcome = self._combine(messages, weights, self.rounds_spent)
        return encode(weights | outcome.weights), None

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def _layout(self, weights: Weights) -> Layout:
        # Noise would ruin an index, and a counter's change would take up the whole of the bound.
        return Layout.of_weights({n: t for n, t in weights.items() if t.is_floating_point()})

    def _affords(self, rounds: int) -> bool:
        """Whether so many rounds fit the budget. If they do, fewer do, with no more accounting."""
        if self.budget and rounds > self._affordable:
            if self._epsilon_after(rounds) > self.budget:
                return False
            self._affordable = rounds
        return True

    def _epsilon_after(self, rounds: int) -> float:
        mechanism = accountant.Mechanism(self.privacy.noise_multiplier, self.privacy.sample_rate)
        return accountant.epsilon(mechanism, rounds, self.delta)


def _untimed(record: logging.LogRecord) -> bool:
    """Drops Flower's line with the run's duration, which follows the sizes of the cohorts."""
    return not str(record.msg).startswith("Strategy execution finished")
