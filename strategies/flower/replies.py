"""Reading clients' replies: full weights and a count, as stock Flower clients send them."""

import math
from collections.abc import Iterable

from flwr.app import ArrayRecord, Message, MetricRecord
from torch import Tensor

from strategies.flower.arrays import decode, encode, flat_view
from strategies.flower.differences import Differences
from strategies.layout import Layout, Weights
from strategies.reasons import printable
from strategies.updates import EMPTY, Rejection, Sender, Updates

__all__ = ["COUNT_KEY", "LOSS_KEY", "decode", "encode", "read_replies", "read_reply"]

COUNT_KEY = "num-examples"
LOSS_KEY = "train-loss"
MOST_EXAMPLES = 10**12


class BadReplyError(Exception):
    """Why a reply cannot be used."""


def read_reply(
    name: str, message: Message, layout: Layout, base: Weights, count_key: str = COUNT_KEY
) -> Updates | Rejection:
    """One reply as an update from `base`, or why it is left out. Nothing is copied."""
    return read_replies([(name, message)], layout, base, count_key)[0]


def read_replies(
    replies: Iterable[tuple[str, Message]], layout: Layout, base: Weights, count_key: str
) -> list[Updates | Rejection]:
    """The rejections, and one batch of all the well-formed replies in the order given.

    Whether their numbers are finite is left to the intake, which can often tell for free. A reply
    may hold tensors of `base` that the layout lacks: those are constants, and are not read.
    """
    results: list[Updates | Rejection] = []
    senders, models = [], []
    for name, message in replies:
        try:
            count = read_count(message, count_key)
            models.append(_tensors(only_arrays(message), layout, base))
        except BadReplyError as reason:
            results.append(Rejection(name, printable(str(reason))))
        else:
            loss = _metric(message, LOSS_KEY)
            loss = loss if isinstance(loss, float) and math.isfinite(loss) else None
            senders.append(Sender(name, count, loss))
    if models:
        flat = [base[entry.name].reshape(-1).cpu() for entry in layout.entries]
        results.append(Updates(tuple(senders), Differences(models, flat, layout)))
    return results


def read_count(message: Message, key: str) -> float:
    """A reply's number of examples, which is above zero.

    Raises:
        BadReplyError: for an error reply, an empty client, or a count that cannot be true.
    """
    if message.has_error():
        raise BadReplyError(f"error: {message.error.reason}")
    count = _metric(message, key)
    if count is None:
        raise BadReplyError(f"no {key} in the reply")
    if not isinstance(count, int | float) or not 0 <= count <= MOST_EXAMPLES:
        raise BadReplyError(f"impossible count: {key} is not a number from 0 to {MOST_EXAMPLES:g}")
    if key == COUNT_KEY and count % 1:
        raise BadReplyError(f"impossible count: {key} is not a whole number")
    if count == 0:
        raise BadReplyError(EMPTY)
    return count


def only_arrays(message: Message) -> ArrayRecord:
    """A reply's one array record."""
    records = [r for r in message.content.values() if isinstance(r, ArrayRecord)]
    if len(records) != 1:
        raise BadReplyError(f"the reply has {len(records)} array records, not one")
    return records[0]


def _metric(message: Message, key: str) -> object:
    records = (r for r in message.content.values() if isinstance(r, MetricRecord))
    return next((record[key] for record in records if key in record), None)


def _tensors(record: ArrayRecord, layout: Layout, base: Weights) -> list[Tensor]:
    missing = {entry.name for entry in layout.entries} - record.keys()
    if odd := missing or record.keys() - base.keys():
        key = min(odd)
        raise BadReplyError(f"wrong keys: {key!r} is {'unknown' if key in record else 'missing'}")
    tensors = []
    for entry in layout.entries:
        try:
            tensor, shape = flat_view(record[entry.name])
        except ValueError as error:
            raise BadReplyError(f"corrupt array {entry.name!r}: {error}") from None
        if shape != entry.shape:
            raise BadReplyError(f"wrong shape: {entry.name!r} is {shape}, not {entry.shape}")
        tensors.append(tensor)
    return tensors
