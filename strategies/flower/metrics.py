"""Averaging the metrics in clients' replies."""

from collections import defaultdict

import numpy as np
from flwr.app import MetricRecord, RecordDict

MOST_METRICS = 10_000
"""A reply with more has none of them read, so that one client cannot keep the server busy."""


def average_metrics(contents: list[RecordDict], count_key: str) -> MetricRecord:
    """Each metric's mean, weighted by count, over the replies that have it finite.

    Where a list's length differs between replies, the most common length is taken.
    """
    found: dict[str, dict[tuple[int, ...], list[tuple[np.ndarray, object]]]]
    found = defaultdict(lambda: defaultdict(list))
    for content in contents:
        records = [r for r in content.values() if isinstance(r, MetricRecord)][::-1]
        if sum(map(len, records)) > MOST_METRICS:
            continue
        metrics = {name: value for record in records for name, value in record.items()}
        count = metrics.pop(count_key)
        for name, value in metrics.items():
            try:
                array = np.asarray(value, dtype=np.float64)
            except OverflowError:
                continue
            if array.size and np.isfinite(array).all():
                found[name][array.shape].append((array, count))
    means = MetricRecord()
    for name, by_shape in found.items():
        values, counts = zip(*max(by_shape.values(), key=len), strict=True)
        weights = np.array(counts, float)
        means[name] = (weights / weights.sum() @ np.stack(values)).tolist()
    return means
