"""Whatever a reply holds, reading it gives an update or a reason."""

import io
import tracemalloc

import numpy as np
import pytest
import torch
from flwr.app import Array, ConfigRecord, MetricRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from strategies import FedAvg, Median
from strategies.flower.replies import encode, read_reply
from strategies.layout import Layout
from strategies.updates import Rejection
from tests.strategies.federation import one_round, seeded
from tests.strategies.messages import content, record, replies, reply

BASE = {"w": torch.ones(2, 3)}
VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
WHOLE = Array(VALUES).data


def raw(data, dtype="float32"):
    return Array(dtype, (2, 3), "numpy.ndarray", data)


def headed(header, body=b""):
    return raw(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode() + body)


def claim(shape, body=b""):
    return headed(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}\n", body)


def read(array):
    return read_reply("a", reply(2, content(1, {"w": array})), Layout.of_weights(BASE), BASE)


@pytest.mark.parametrize(
    "array",
    [
        Array(np.asfortranarray(VALUES)),
        Array(VALUES.astype(">f4")),
        Array(VALUES.astype(np.float16)),
        Array(VALUES.astype(np.uint64)),
        claim("(2, 3) ", VALUES.tobytes()),
        claim("(2, 3)  ", VALUES.tobytes()),
    ],
)
def test_any_way_of_storing_the_numbers_reads_the_same(array):
    assert read(array).values.tolist() == [[-1, 0, 1, 2, 3, 4]]


@pytest.mark.parametrize(
    "array",
    [
        claim((10**6, 10**4)),
        claim((2**62, 2**62), bytes(24)),
        claim((0, 10**30)),
        claim((-2, -3), bytes(24)),
        claim((1,) * 100, bytes(4)),
        headed("(" * 9000),
        headed("-" * 9000 + "1"),
        headed("{'descr': '(1000000,10000)f4', 'fortran_order': False, 'shape': (2, 3)}"),
    ],
)
def test_a_claim_of_a_huge_array_is_refused_before_memory_is_taken(array):
    tracemalloc.start()
    try:
        result = read(array)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.reason.startswith("corrupt array 'w'")
    assert peak < 20e6
    assert FedAvg().aggregate_train(1, replies((1, {"w": array}))) == (None, None)


@pytest.mark.parametrize(
    "tensor", [torch.tensor(7), torch.ones(0, 2), torch.eye(3)[::2].half(), torch.tensor([True])]
)
def test_tensors_are_encoded_as_flower_encodes_them(tensor):
    assert encode({"w": tensor})["w"] == Array(tensor)


def test_a_pickle_is_not_opened():
    stream = io.BytesIO()
    np.save(stream, np.full((2, 3), None))
    assert read(raw(stream.getvalue())).reason.endswith("it does not hold real numbers")


@st.composite
def mutated(draw):
    start = draw(st.integers(0, len(WHOLE)))
    cut, patch = draw(st.integers(0, 4)), draw(st.binary(max_size=4))
    data = WHOLE[:start] + patch + WHOLE[start + cut :]
    return raw(data, draw(st.sampled_from(["float32", "bfloat16", ""])))


shapes = st.just((2, 3)) | hnp.array_shapes(min_dims=0, min_side=0, max_side=3)
arrays = mutated() | hnp.arrays(hnp.scalar_dtypes(), shapes).map(Array)
values = st.integers() | st.floats() | st.lists(st.floats(), max_size=2)
models = st.dictionaries(st.sampled_from(["w", "x\n"]), arrays).map(record)
metrics = st.dictionaries(st.sampled_from(["num-examples", "train-loss"]), values).map(MetricRecord)
plausible = st.builds(
    lambda count, array, loss: content(count, {"w": array}, **{"train-loss": loss}),
    st.integers(1, 10**12),
    arrays,
    values,
)
records = st.dictionaries(st.sampled_from("abc"), models | metrics | st.builds(ConfigRecord))


@settings(seeded, max_examples=250)
@given(plausible | records.map(RecordDict))
def test_any_reply_gives_a_result_or_a_clear_rejection(body):
    result = read_reply("a", reply(2, body), Layout.of_weights(BASE), BASE)
    if isinstance(result, Rejection):
        assert result.reason.isprintable()
        assert 0 < len(result.reason) <= 500
    else:
        assert result.values.shape == (1, 6)
    messages, base = replies(body, *[(1, VALUES)] * 3), np.ones((2, 3))
    np.testing.assert_array_equal(one_round(Median(), base, messages)["w"], VALUES)
    strategy = FedAvg()
    assert np.isfinite(one_round(strategy, base, messages)["w"]).all()
    assert strategy.skipped is None
