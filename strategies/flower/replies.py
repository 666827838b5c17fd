"""Reading clients' replies: full weights and a count, as stock Flower clients send them."""

import bisect
import math
from collections.abc import Iterable, Sequence

import torch
from flwr.app import ArrayRecord, Message
from torch import Tensor

from strategies.flower.arrays import decode, encode, view
from strategies.layout import Kind, Layout, Weights
from strategies.matrix import Matrix, in_parallel
from strategies.updates import EMPTY, Rejection, Sender, Updates

__all__ = ["COUNT_KEY", "LOSS_KEY", "decode", "encode", "read_replies", "read_reply"]

COUNT_KEY = "num-examples"
LOSS_KEY = "train-loss"
MOST_EXAMPLES = 10**12
_LONGEST_REASON = 500
_SUM_COLUMNS = 1 << 17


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

    Whether their numbers are finite is left to the intake, which can often tell for free.
    """
    results: list[Updates | Rejection] = []
    senders, models = [], []
    for name, message in replies:
        try:
            count = read_count(message, count_key)
            models.append(_tensors(only_arrays(message), layout))
        except BadReplyError as reason:
            # The text is partly a stranger's, and goes to logs and terminals.
            text = "".join(c if c.isprintable() else " " for c in str(reason)[:_LONGEST_REASON])
            results.append(Rejection(name, text))
        else:
            loss = _metric(message, LOSS_KEY)
            finite = isinstance(loss, float) and math.isfinite(loss)
            senders.append(
                Sender(name, count, loss if finite and isinstance(loss, float) else None)
            )
    if models:
        flat = [base[entry.name].reshape(-1).cpu() for entry in layout.entries]
        results.append(Updates(tuple(senders), _Differences(models, flat, layout)))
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
    records = list(message.content.array_records.values())
    if len(records) != 1:
        raise BadReplyError(f"the reply has {len(records)} array records, not one")
    return records[0]


def _metric(message: Message, key: str) -> object:
    return next((r[key] for r in message.content.metric_records.values() if key in r), None)


def _tensors(record: ArrayRecord, layout: Layout) -> list[Tensor]:
    if odd := set(record) ^ {entry.name for entry in layout.entries}:
        key = min(odd)
        raise BadReplyError(f"wrong keys: {key!r} is {'unknown' if key in record else 'missing'}")
    tensors = []
    for entry in layout.entries:
        try:
            tensor = view(record[entry.name])
        except ValueError as error:
            raise BadReplyError(f"corrupt array {entry.name!r}: {error}") from None
        if tensor.shape != entry.shape:
            shapes = f"{tuple(tensor.shape)}, not {entry.shape}"
            raise BadReplyError(f"wrong shape: {entry.name!r} is {shapes}")
        tensors.append(tensor.view(-1))
    return tensors


class _Differences(Matrix):
    """Clients' tensors minus the global ones, subtracted only as they are read."""

    def __init__(self, models: list[list[Tensor]], base: list[Tensor], layout: Layout) -> None:
        super().__init__(len(models), layout.size, layout.dtype, torch.device("cpu"))
        self.models, self.base, self.layout = models, base, layout
        self._stops = [entry.stop for entry in layout.entries]

    def select(self, rows: Sequence[int]) -> Matrix:
        return _Differences([self.models[row] for row in rows], self.base, self.layout)

    def columns(self, start: int, stop: int) -> Tensor:
        block = torch.empty(self.rows, stop - start, dtype=self.dtype)
        for index, inside, place in self._pieces(start, stop):
            target = block[:, place]
            if self._is_plain(index):
                torch.stack([model[index][inside] for model in self.models], out=target)
                target -= self.base[index][inside]
                continue
            for row, model in zip(target, self.models, strict=True):
                row.copy_(self._difference(index, model[index][inside], inside))
        return block

    def weighted_sum(self, weights: Tensor) -> Tensor:
        total = torch.zeros(self.width, dtype=self.dtype)
        factors = weights.tolist()

        def accumulate(span: slice) -> None:
            # A short stretch of the sum, and its scratch, stay in the cache over all the replies.
            for index, inside, place in self._pieces(span.start, span.stop):
                stretch, plain = total[span][place], self._is_plain(index)
                scratch, base = torch.empty_like(stretch), self.base[index][inside]
                for factor, model in zip(factors, self.models, strict=True):
                    if plain:
                        torch.sub(model[index][inside], base, out=scratch)
                    else:
                        scratch.copy_(self._difference(index, model[index][inside], inside))
                    stretch.add_(scratch, alpha=factor)

        starts = range(0, self.width, _SUM_COLUMNS)
        in_parallel(accumulate, [slice(s, min(s + _SUM_COLUMNS, self.width)) for s in starts])
        return total

    def _pieces(self, start: int, stop: int) -> Iterable[tuple[int, slice, slice]]:
        """For each tensor that the columns cross: its index, where in it, and where in them."""
        for index in range(bisect.bisect_right(self._stops, start), len(self._stops)):
            entry = self.layout.entries[index]
            if entry.start >= stop:
                return
            low, high = max(start, entry.start), min(stop, entry.stop)
            inside = slice(low - entry.start, high - entry.start)
            yield index, inside, slice(low - start, high - start)

    def _is_plain(self, index: int) -> bool:
        """Whether a tensor needs no conversion, in the global model and in every reply."""
        tensors = (self.base[index], *(model[index] for model in self.models))
        return all(tensor.dtype is self.dtype for tensor in tensors)

    def _difference(self, index: int, values: Tensor, inside: slice) -> Tensor:
        dtype = self.dtype
        if self.layout.entries[index].kind is Kind.INTEGER_BUFFER:
            dtype = torch.float64 if values.is_floating_point() else torch.int64
        return values.to(dtype) - self.base[index][inside].to(dtype)
