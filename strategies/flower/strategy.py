"""Any rule and server optimiser as a Flower `Strategy`."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg as FlowerFedAvg

from strategies.aggregator import Aggregator, Outcome
from strategies.flower.arrays import decode, encode
from strategies.flower.metrics import average_metrics
from strategies.flower.replies import BadReplyError, only_arrays, read_count, read_replies
from strategies.intake import Tally
from strategies.layout import Layout, Weights
from strategies.optimizers import ServerOptimizer, Sgd
from strategies.reasons import printable
from strategies.rules import Rule
from strategies.updates import Rejection

DUPLICATE = "duplicate reply"

log = logging.getLogger("flwr")


class RuleStrategy(FlowerFedAvg):
    """Samples as Flower's `FedAvg` does, whose arguments it takes, and combines by `rule`.

    A bad reply is left out, and never ends the run or touches the model.

    Attributes:
        left_out: who was left out of the latest round, by node id, and why.
        skipped: why the latest round left the model as it was, if it did.
    """

    def __init__(
        self, rule: Rule, *args: Any, optimizer: ServerOptimizer | None = None, **kwargs: Any
    ) -> None:
        for name in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
            kwargs[name] = kwargs.get(name) or average_metrics
        super().__init__(*args, **kwargs)
        self.aggregator = Aggregator(rule, optimizer)
        self.left_out: list[Rejection] = []
        self.skipped: str | None = None
        self._weights: Weights | None = None
        self._population = 0

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self._weights = decode(arrays)
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        messages, duplicates = one_each(replies)
        weights = self._weights or self._stand_in(messages.values())
        tally, outcome = self._combine(messages, weights, server_round)
        self.left_out, self.skipped = duplicates + tally.left_out, outcome.skipped
        for rejection in self.left_out:
            log.warning("Node %s is left out: %s", rejection.client, rejection.reason)
        if outcome.skipped:
            log.warning("Round %d is skipped: %s", server_round, outcome.skipped)
            # The model as it stands, so that a run's result is never empty.
            return encode(self._weights) if self._weights else None, None
        voters = [messages[sender.name].content for sender in tally.voters]
        arrays = encode(weights | outcome.weights)
        return arrays, self._metrics(self.train_metrics_aggr_fn, voters)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = []
        for name, message in one_each(replies)[0].items():
            try:
                read_count(message, self.weighted_by_key)
            except BadReplyError as reason:
                log.warning("Node %s is left out of evaluation: %s", name, printable(str(reason)))
            else:
                contents.append(message.content)
        return self._metrics(self.evaluate_metrics_aggr_fn, contents) if contents else None

    def _layout(self, weights: Weights) -> Layout:
        """The tensors that a round moves. The others stay as they are."""
        return Layout.of_weights(weights)

    def _combine(
        self, messages: dict[str, Message], weights: Weights, round_number: int
    ) -> tuple[Tally, Outcome]:
        layout = self._layout(weights)
        results = read_replies(messages.items(), layout, weights, self.weighted_by_key)
        tally = self.aggregator.intake().take_all(results, reused=False)
        outcome = self.aggregator.finish(
            layout, weights, tally, round_number, self._population, in_place=True
        )
        return tally, outcome

    def _metrics(
        self, function: Callable[[list[RecordDict], str], MetricRecord], contents: list[RecordDict]
    ) -> MetricRecord | None:
        try:
            return function(contents, self.weighted_by_key)
        except Exception:  # A user's function that one client's odd metrics have tripped.
            log.exception("This round's metrics could not be aggregated")
            return None

    @property
    def _needs_model(self) -> bool:
        """Whether a round's result depends on the model that it started from."""
        optimizer = self.aggregator.optimizer
        return type(optimizer) is not Sgd or optimizer.learning_rate != 1 or optimizer.momentum > 0

    def _stand_in(self, messages: Iterable[Message]) -> Weights:
        """A base for `aggregate_train` called alone: zeros, in the form that most replies have."""
        if self._needs_model:
            raise RuntimeError(f"{type(self).__name__} needs the model: call configure_train first")
        by_form: dict[frozenset[object], list[Weights]] = defaultdict(list)
        for message in messages:
            with suppress(BadReplyError, ValueError):
                read_count(message, self.weighted_by_key)
                tensors = decode(only_arrays(message))
                form = frozenset((name, t.shape, t.dtype) for name, t in tensors.items())
                by_form[form].append(tensors)
        if not by_form:
            return {}
        usual = max(by_form.values(), key=len)
        # Counters start from their median: a large one would not survive as a float32 change.
        return {
            name: torch.zeros_like(like)
            if like.is_floating_point()
            else torch.stack([model[name].long() for model in usual]).median(0).values.to(like)
            for name, like in usual[0].items()
        }


def one_each(replies: Iterable[Message]) -> tuple[dict[str, Message], list[Rejection]]:
    """Each node's reply, in node order, and the rejected repeats.

    A node whose repeats differ has no vote: taking the first would let arrival order decide.
    """
    by_node: dict[int, list[Message]] = defaultdict(list)
    for reply in replies:
        by_node[reply.metadata.src_node_id].append(reply)
    messages, duplicates = {}, []
    for node, (first, *repeats) in sorted(by_node.items()):
        if all(_same(first, repeat) for repeat in repeats):
            messages[str(node)] = first
        else:
            repeats.append(first)
        duplicates += [Rejection(str(node), DUPLICATE)] * len(repeats)
    return messages, duplicates


def _same(one: Message, other: Message) -> bool:
    return one.has_content() and other.has_content() and one.content == other.content
