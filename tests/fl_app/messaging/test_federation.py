"""The round loop and the real ClientApp, joined by a Grid that a test can disturb."""

import gc
import itertools
import time
import weakref
from pathlib import Path

import pytest
from flwr.app import Context, Error, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.task_identity import TaskIdentity
from safetensors.torch import load_file

from fl_app import client_app
from fl_app.config import load_config, read_settings, to_settings
from fl_app.errors import UserError
from fl_app.messaging import protocol, roll
from fl_app.messaging.federation import MessageFederation
from fl_app.messaging.link import GridLink, Node
from fl_app.rounds import run_rounds
from fl_app.run_folder import RunFolder, read_run
from fl_app.tasks.catalogue import build_task

BASE = "num-supernodes=3 num-server-rounds=3 task.model=logistic train.batch-size=200"
TASKS = Path(__file__).with_name("odd_tasks.py")


class LoopGrid(Grid):
    """Answers at once. `disturb(index, request, reply)` gives what the server gets, if anything."""

    def __init__(self, config, disturb, online):
        self.settings, self.disturb, self.online = to_settings(config), disturb, online
        self.waiting, self.exchanges, self.most_waiting = {}, [], 0
        self._tickets = itertools.count()

    def get_node_ids(self):
        # Node ids that sort the other way round from the clients' names.
        return [100 - index for index in self.online]

    def push_messages(self, messages):
        (message,) = messages
        message.metadata.__dict__["_message_id"] = ticket = str(next(self._tickets))
        node = message.metadata.dst_node_id
        context = Context(1, node, {"partition-id": 100 - node}, RecordDict(), self.settings)
        reply = client_app.app(message, context)
        self.exchanges.append((message, list(reply.content) if reply.has_content() else None))
        self.waiting[ticket] = self.disturb(100 - node, message, reply)
        if message.metadata.message_type == protocol.TRAIN:
            self.most_waiting = max(self.most_waiting, len(self.waiting))
        return [ticket]

    def pull_messages(self, message_ids):
        return [self.waiting.pop(ticket) for ticket in message_ids if self.waiting.get(ticket)]

    set_run = run = create_message = send_and_receive = None


class Notes:
    def __init__(self):
        self.lines = []

    def waiting(self, text):
        self.lines += [text] if text else []

    def trouble(self, node, text):
        self.lines.append(f"{node}: {text}")


@pytest.fixture
def train(tmp_path, monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    monkeypatch.setenv("FLWR_HOME", str(tmp_path))
    monkeypatch.setattr(roll, "GRACE_SECONDS", 0.1)
    numbers = itertools.count()

    def train(settings="", disturb=lambda _, __, reply: reply, online=(0, 1, 2), capacity=None):
        config, number = load_config(read_settings([BASE, settings])), next(numbers)
        train.grid, train.notes = LoopGrid(config, disturb, online), Notes()
        link, task = GridLink(train.grid), build_task(config)
        link.capacity = capacity or link.capacity
        federation = MessageFederation(task, link, f"{number}", lambda: train.enrolled, train.notes)
        with RunFolder.create(tmp_path / f"run-{number}", config) as folder:
            run_rounds(task, federation, folder, report=False)
        train.model = load_file(folder.path / "model.safetensors")
        return read_run(folder.path)

    train.enrolled = 3
    return train


def in_round(number, request):
    training = request.metadata.message_type == protocol.TRAIN
    return training and protocol.Request.of(request).round == number


def same(model, other, tolerance=0.0):
    return all((model[name] - other[name]).abs().max() <= tolerance for name in model)


@pytest.mark.parametrize("strategy", ["fedavg", "trimmed-mean", "fedprox", "scaffold"])
def test_messages_give_the_simulations_model(train, tmp_path, strategy):
    from simulation import simulate

    settings = f"strategy.name={strategy} train.momentum=0.5"
    run = train(settings)
    result = simulate(read_settings([BASE, settings]), out=tmp_path / "sim", backend="inline")
    assert same(train.model, load_file(result.folder / "model.safetensors"), 1e-5)
    assert run.summary.client_results[0].client == "client-0"


def test_waves_bound_the_waiting_replies_and_change_no_bit(train):
    train()
    whole = train.model
    assert train.grid.most_waiting == 3
    train(capacity=1)
    assert train.grid.most_waiting == 1
    assert same(train.model, whole)


@pytest.mark.parametrize("settings", ["", "privacy.mode=local privacy.noise-multiplier=1"])
def test_a_reply_that_was_added_up_is_freed_without_the_garbage_collector(train, settings):
    sent, held = [], []

    def watch(index, request, reply):
        if request.metadata.message_type == protocol.TRAIN:
            held.append(sum(arrays() is not None for arrays in sent))
            sent.append(weakref.ref(reply.content[protocol.WEIGHTS]))
        return reply

    gc.disable()
    try:
        train(settings, watch, capacity=1)
    finally:
        gc.enable()
    assert held == [0] * 9


def test_a_late_reply_counts_toward_no_round(train):
    late = []

    def drop(index, request, reply):
        return None if index == 1 and in_round(1, request) else reply

    def delay(index, request, reply):
        if drop(index, request, reply) is None:
            late.append(reply)
            return None
        return late.pop() if index == 1 and in_round(2, request) else reply

    def drop_both(index, request, reply):
        return None if index == 1 and in_round(2, request) else drop(index, request, reply)

    train("round-timeout=0.05", drop_both)
    without = train.model
    run = train("round-timeout=0.05", delay)
    assert [record.voters for record in run.records] == [2, 2, 3]
    assert run.records[0].left_out[0].reason.startswith("no reply")
    assert same(train.model, without)


def test_scaffolds_variates_stay_balanced_through_a_lost_reply_and_a_skipped_round(train, tmp_path):
    def lose(index, request, reply):
        lost = (index == 1 and in_round(2, request)) or (index and in_round(3, request))
        return None if lost else reply

    run = train("strategy.name=scaffold num-server-rounds=4 round-timeout=0.05", lose)
    assert [record.voters for record in run.records] == [3, 2, 1, 3]
    clients = [load_file(path)["c"] for path in tmp_path.glob("fl-app/*/*/4.safetensors")]
    server = load_file(tmp_path / "run-0" / "checkpoint.safetensors")["state/control.c"]
    assert (sum(clients) / 3 - server).abs().max() < 1e-3 * server.abs().max()


def test_a_round_without_a_quorum_is_skipped(train):
    run = train("round-timeout=0.05", lambda i, q, reply: None if i and in_round(2, q) else reply)
    assert [record.skipped for record in run.records] == [
        None,
        "no quorum: 1 of 3 clients replied",
        None,
    ]


def test_under_central_privacy_silence_skips_nothing_and_names_nobody(train):
    run = train(
        "round-timeout=0.05 privacy.mode=central privacy.epsilon=5",
        lambda _, request, reply: None if request.metadata.message_type == "train" else reply,
    )
    assert (run.summary.rounds, run.summary.skipped_rounds) == (3, 0)
    assert train.notes.lines == []


def test_a_run_starts_without_an_absent_node_and_takes_it_in_later(train):
    online = [0, 1]

    def arrive(index, request, reply):
        if index == 0 and in_round(2, request):
            online.append(2)
        return reply

    assert [record.voters for record in train("", arrive, online).records] == [2, 2, 3]


def test_kits_that_are_made_during_a_run_do_not_stall_it(train):
    def enroll(index, request, reply):
        if in_round(1, request):
            train.enrolled = 10
        return reply

    assert [record.voters for record in train("wait-timeout=0.2", enroll).records] == [3, 3, 3]


def test_a_node_that_dies_at_each_hello_says_why_and_holds_up_no_run(train, monkeypatch):
    starts = []

    def die(index, request, reply):
        if index != 2:
            return reply
        starts.append(time.monotonic())
        return Message(Error(2, "out of memory"), reply_to=request)

    def nodes(_):
        train.looks += 1
        return [Node(100), Node(99), Node(98, start=len(starts))]

    def receive(link, ticket, wait, receive=GridLink.receive):
        # As on a real link, the restart is seen before the reply.
        reply = link.grid.waiting.get(ticket)
        if reply and reply.has_error() and seen.setdefault(ticket, train.looks) == train.looks:
            return None
        return receive(link, ticket, wait)

    train.looks, seen = 0, {}
    monkeypatch.setattr(GridLink, "nodes", nodes)
    monkeypatch.setattr(GridLink, "receive", receive)
    assert train("num-server-rounds=1 wait-timeout=20", die).records[0].voters == 2
    assert starts[-1] - starts[0] < 10
    assert "node-98: cannot join: out of memory" in train.notes.lines


@pytest.mark.parametrize(
    ("settings", "online"),
    [("", [0]), ("strategy.name=median quorum=1", [0, 1]), ("strategy.name=trimmed-mean", [0, 1])],
)
def test_the_wait_for_enough_nodes_is_visible_and_bounded(train, settings, online):
    with pytest.raises(UserError, match=f"wait-timeout = 0.2 s, {len(online)} of 3 devices"):
        train(f"wait-timeout=0.2 {settings}", online=online)
    assert train.notes.lines[0].startswith("waiting up to 0.2 s")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda request: Message(RecordDict(), reply_to=request),
        lambda request: Message(Error(2, "\x1b[2J" * 1000), reply_to=request),
        lambda request: Message(request.content, reply_to=request),
    ],
)
@pytest.mark.parametrize("kind", [protocol.HELLO, protocol.TRAIN, protocol.EVALUATE])
def test_a_nonsense_reply_costs_only_its_sender(train, kind, spoil):
    def disturb(index, request, reply):
        return spoil(request) if index == 2 and request.metadata.message_type == kind else reply

    run = train("num-server-rounds=1 wait-timeout=0.2", disturb)
    assert run.records[0].voters == (3 if kind == protocol.EVALUATE else 2)
    assert all(line.isprintable() and len(line) < 600 for line in train.notes.lines)


def test_a_local_reply_holds_tensors_alone_and_a_count_would_not_be_believed(train):
    def lie(index, request, reply):
        if in_round(1, request):
            reply.content["more"] = MetricRecord({"num-examples": 0})
        return reply

    run = train("privacy.mode=local privacy.epsilon=5 num-server-rounds=1", lie)
    trained = [keys for request, keys in train.grid.exchanges if in_round(1, request)]
    assert trained == [[protocol.WEIGHTS]] * 3
    assert run.records[0].voters == 3


def test_an_error_that_quotes_an_example_stays_on_the_device(train, caplog):
    run = train(f"task.name={TASKS}:Indiscreet num-server-rounds=1")
    (left,) = run.records[0].left_out
    assert "ValueError at odd_tasks.py" in left.reason
    assert "Jane Roe" in caplog.text
    assert "Jane" not in repr(run) + repr(train.notes.lines)


def test_a_device_with_other_frozen_weights_is_told_so(train, caplog):
    with pytest.raises(UserError, match=r"frozen weights differ from the server's, first in 1\.w"):
        train(f"task.name={TASKS}:UnlikeBase")
    assert "frozen weights differ" in caplog.text


def test_frozen_weights_do_not_travel(train):
    assert train(f"task.name={TASKS}:Frozen").summary.learned
    request = next(request for request, _ in train.grid.exchanges if in_round(1, request))
    assert list(request.content[protocol.WEIGHTS]) == ["2.weight", "2.bias"]
