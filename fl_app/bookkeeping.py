"""From what happened in rounds to their records and totals."""

import statistics
from collections.abc import Iterable
from typing import Any

from fl_app.assessment import Assessment
from fl_app.federation import NO_REPLY, Assignment
from fl_app.records import LeftOut, RoundRecord
from strategies.aggregator import Outcome
from strategies.intake import Tally
from strategies.layout import Layout
from strategies.updates import EMPTY, name_order

_SENT_NO_MODEL = (NO_REPLY, EMPTY, "error")
_ADDED_UP = ("seconds", "bytes_down", "bytes_up", "bytes_evaluation")


def round_record(
    layout: Layout,
    assignment: Assignment,
    asked: int,
    tally: Tally,
    outcome: Outcome,
    scores: Assessment,
    seconds: float,
) -> RoundRecord:
    """Everything about a round in which `asked` clients were to train, before any redaction."""
    control = 0 if assignment.control is None else assignment.control.nbytes
    unusable = sum(not rejection.reason.startswith(_SENT_NO_MODEL) for rejection in tally.left_out)
    losses = [(voter.loss, voter.count) for voter in tally.voters if voter.loss is not None]
    examples = sum(count for _, count in losses)
    left_out = sorted(tally.left_out, key=lambda rejection: name_order(rejection.client))
    return RoundRecord(
        **dict(scores.server or scores.federated or {}),
        round=assignment.round,
        seconds=seconds,
        bytes_down=asked * (layout.nbytes + control),
        bytes_up=(len(tally.voters) + unusable) * layout.nbytes,
        bytes_evaluation=scores.asked * layout.nbytes,
        voters=len(tally.voters),
        skipped=outcome.skipped,
        left_out=[LeftOut(client=r.client, reason=r.reason) for r in left_out],
        train_loss=sum(loss * count for loss, count in losses) / examples if losses else None,
        drift=statistics.median(tally.norms) if tally.norms else None,
        evaluated_on="server" if scores.server else "clients" if scores.federated else None,
        federated=scores.federated,
    )


def totals(records: Iterable[RoundRecord]) -> dict[str, Any]:
    """The fields of a summary that follow from the rounds' records."""
    found: dict[str, Any] = {"rounds": 0, "skipped_rounds": 0}
    for record in records:
        found["rounds"] += 1
        found["skipped_rounds"] += record.skipped is not None
        for name in _ADDED_UP:
            if (value := getattr(record, name)) is not None:
                found[name] = found.get(name, 0) + value
        if record.evaluated_on:
            found |= record.model_dump(include={"accuracy", "loss", "metrics", "evaluated_on"})
        if record.skipped:
            causes = [left.reason for left in record.left_out]
            cause = f" (most often: {statistics.mode(causes)})" if causes else ""
            found["last_skip"] = record.skipped + cause
    return found
