"""A client's side of a run: from the server's request to the reply."""

import logging
import math
from collections.abc import Callable
from pathlib import Path

from flwr.app import Error, Message, MetricRecord, RecordDict

from fl_app.config import RunConfig
from fl_app.errors import UserError
from fl_app.federation import Assignment
from fl_app.messaging import frozen, protocol
from fl_app.messaging.protocol import Evaluation, Greeting, Note, Request
from fl_app.messaging.refusal import APP_FAILED, Refusal, check_deployable, shareable
from fl_app.participant import Participant
from fl_app.tasks.catalogue import build_task
from fl_app.tasks.task import Client
from strategies.flower.replies import COUNT_KEY, LOSS_KEY, decode, encode
from strategies.layout import Weights
from strategies.updates import EMPTY, Rejection

log = logging.getLogger(__name__)

Charge = Callable[[float, int], None]
"""Takes a private round's noise multiplier and number of examples first. It may refuse."""
Explain = Callable[[BaseException], str]
"""Words a failure for the server."""


def explain(error: BaseException) -> str:
    """Log an error in full, and return what may be told about it."""
    log.error("%s", error, exc_info=None if isinstance(error, UserError) else error)
    return shareable(error)


def reply_to(
    message: Message, answer: Callable[[], RecordDict], explain: Explain = explain
) -> Message:
    """The answer as a reply, or else an error reply that quotes no example."""
    try:
        return Message(answer(), reply_to=message)
    except Exception as error:
        return Message(Error(APP_FAILED, explain(error)), reply_to=message)


class Responder:
    """Answers one run's requests. It keeps the model and the data between them."""

    def __init__(
        self,
        config: RunConfig,
        state: Path,
        charge: Charge | None = None,
        explain: Explain = explain,
    ) -> None:
        check_deployable(config)
        self._config, self._charge = config, charge
        self._task = build_task(config)
        self._participant = Participant(self._task, state, explain=explain)
        self._frozen: protocol.Fingerprints | None = None
        self._simulated = False

    def answer(self, message: Message, name: str, partition: int | None = None) -> RecordDict:
        """Answer as `name` or as a simulated client, unless the request says whom to be."""
        request = Request.of(message)
        partition = partition if request.partition is None else request.partition
        client = self._client(request.name or name, partition)
        kind = message.metadata.message_type
        if kind == protocol.TRAIN:
            return self._train(client, request, message)
        note: Note = (
            self._greet(client, request)
            if kind == protocol.HELLO
            else self._evaluate(client, self._weights(message))
        )
        return RecordDict({note.KEY: note.record()})

    def _client(self, name: str, partition: int | None) -> Client:
        if partition is None:
            return Client(name)
        if not self._simulated:
            self._task.load()
            self._simulated = True
        names = self._task.clients()
        if partition >= len(names):
            raise Refusal(f"it plays partition {partition}, and the run has {len(names)} clients")
        return Client(names[partition], partition, len(names))

    def _greet(self, client: Client, request: Request) -> Greeting:
        if self._frozen is None:
            self._frozen = frozen.fingerprints(self._participant.model, self._participant.layout)
        frozen.check(self._frozen, request.frozen)
        # Reading the data now shows a wrong path before the first round, and off its clock.
        examples = self._participant.size(client)
        self._participant.warm_up()
        public = self._config.privacy.mode == "record"
        return Greeting(name=client.name, examples=examples if public else None)

    def _train(self, client: Client, request: Request, message: Message) -> RecordDict:
        weights, arrays = self._weights(message), protocol.arrays_of(message)
        control = decode(arrays[protocol.CONTROL])["c"] if protocol.CONTROL in arrays else None
        noise = self._noise(client, request)
        counted = {} if request.counted is None else {client.name: request.counted}
        assignment = Assignment(
            request.round, weights, control, noise, request.saved_round, counted
        )
        (result,) = self._participant.train(assignment, [client])
        if isinstance(result, Rejection):
            if result.reason != EMPTY:
                raise Refusal(result.reason.removeprefix("error: "))
            return RecordDict({protocol.METRICS: MetricRecord({COUNT_KEY: 0})})
        trained = self._participant.layout.add(weights, result.values[0].cpu())
        sender = result.senders[0]
        del result  # A copy of the model, on a device that may have little memory.
        content = RecordDict({protocol.WEIGHTS: encode(trained)})
        if self._config.privacy.mode != "local":
            content[protocol.METRICS] = metrics = MetricRecord({COUNT_KEY: sender.count})
            if sender.loss is not None and not self._config.private:
                metrics[LOSS_KEY] = sender.loss
        return content

    def _noise(self, client: Client, request: Request) -> dict[str, float]:
        privacy = self._config.privacy
        if privacy.mode not in ("local", "record"):
            return {}
        if request.noise is None or request.noise < (privacy.noise_multiplier or 0):
            raise Refusal("the server asks for less noise than the run's config gives")
        examples = self._participant.size(client) if privacy.mode == "record" else None
        if request.examples != examples:
            raise Refusal("its number of examples is not the one that the server accounts for")
        if self._charge:
            self._charge(request.noise, examples or 0)
        return {client.name: request.noise}

    def _evaluate(self, client: Client, weights: Weights) -> Evaluation:
        if self._config.private:
            raise Refusal("a private run has no federated evaluation")
        for result in self._participant.evaluate(weights, [client]):
            means = {name: x for name, x in result.scores.means.items() if math.isfinite(x)}
            return Evaluation(count=result.scores.count, means=means)
        return Evaluation()

    def _weights(self, message: Message) -> Weights:
        weights = decode(protocol.arrays_of(message)[protocol.WEIGHTS])
        ours = {
            entry.name: (entry.shape, entry.dtype) for entry in self._participant.layout.entries
        }
        theirs = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in weights.items()}
        if odd := ours.items() ^ theirs.items():
            name = min(name for name, _ in odd)
            raise Refusal(f"this device's model differs from the server's, first in {name}")
        return weights
