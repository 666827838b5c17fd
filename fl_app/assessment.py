"""When the global model is evaluated, and by whom."""

import math
from dataclasses import dataclass

from fl_app import sampling
from fl_app.config import RunConfig
from fl_app.evaluation import Scores, pooled
from fl_app.federation import Federation
from fl_app.records import ClientResult, Measured
from strategies.layout import Weights

MOST_EVALUATORS = 1000
"""Unless `fraction-evaluate` asks for more."""
_MOST_RESULTS = 10_000


@dataclass(frozen=True)
class Assessment:
    """One round's evaluation."""

    server: Measured | None = None
    federated: Measured | None = None
    clients: list[ClientResult] | None = None
    asked: int = 0
    """How many clients were sent the model."""


def assess(
    config: RunConfig, federation: Federation, weights: Weights, *, last: bool
) -> Assessment:
    """Score the weights on the server's test set and, where that is allowed and due, on clients."""
    server, fraction = measured(federation.test(weights)), config.fraction_evaluate
    if config.private or fraction == 0 or (fraction is None and server and not last):
        return Assessment(server)
    clients = len(federation.roster())
    size = sampling.cohort_size(clients, fraction) if fraction else MOST_EVALUATORS
    # The same clients every round, so that the curve shows the model and not the sample.
    cohort = sampling.sample(clients, size, ("evaluators", config.seed))
    answers = federation.evaluate(weights, cohort)
    results = [
        ClientResult(client=a.client, examples=a.scores.count, **dict(measured(a.scores) or {}))
        for a in answers[:: math.ceil(len(answers) / _MOST_RESULTS) or 1]
    ]
    return Assessment(server, measured(pooled(a.scores for a in answers)), results, len(cohort))


def measured(scores: Scores | None) -> Measured | None:
    """Scores in the form that records have."""
    if scores is None:
        return None
    others: dict[str, float | None] = dict(scores.means)
    accuracy, loss = others.pop("accuracy", None), others.pop("loss", None)
    return Measured(accuracy=accuracy, loss=loss, metrics=others)
