"""What the server and a client say to each other, apart from tensors."""

from typing import Annotated, ClassVar, Literal, Self

from flwr.app import ArrayRecord, ConfigRecord, Message
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fl_app.messaging.refusal import Refusal
from strategies.flower.replies import MOST_EXAMPLES

HELLO, TRAIN, EVALUATE = "query", "train", "evaluate"
"""Flower's message types. A hello precedes a node's first round, and follows each restart."""
WEIGHTS, CONTROL, METRICS = "arrays", "control", "metrics"
"""The names of a message's records."""

Fingerprints = dict[str, tuple[float, float]]
_Examples = Annotated[int, Field(ge=0, le=MOST_EXAMPLES)]
_Name = Annotated[str, Field(pattern=r"^[^\p{C}]{1,200}$")]


def arrays_of(message: Message) -> dict[str, ArrayRecord]:
    """A message's array records.

    Flower's `array_records` and `config_records` are reference cycles, which keep the whole message
    in memory until the garbage collector next runs.
    """
    records = message.content.items()
    return {name: record for name, record in records if isinstance(record, ArrayRecord)}


class Note(BaseModel):
    """The small, typed part of a message. It travels as JSON in a config record."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)
    KEY: ClassVar[str] = "fl-app"

    protocol: Literal[1] = 1

    def record(self) -> ConfigRecord:
        """The record to put into a message under `KEY`."""
        return ConfigRecord({"json": self.model_dump_json(exclude_none=True)})

    @classmethod
    def of(cls, message: Message) -> Self:
        """The note in a peer's message."""
        record = message.content.get(cls.KEY)
        text = record.get("json") if isinstance(record, ConfigRecord) else ""
        try:
            return cls.model_validate_json(str(text))
        except ValidationError:
            raise Refusal(
                f"no valid {cls.__name__.lower()} in the message; do both sides run the same "
                "release of fl-app?"
            ) from None


class Request(Note):
    """What the server asks. A node may be a new process each time, so nothing is implied."""

    run: Annotated[str, Field(pattern="^[0-9a-f]{1,32}$")]
    """Names the run across restarts of the server, which change Flower's run id."""
    name: _Name | None = None
    """The node's name at enrolment."""
    partition: Annotated[int, Field(ge=0)] | None = None
    frozen: Fingerprints = {}
    """In a hello: the server's tensors that never travel."""
    round: int = 0
    saved_round: int = 0
    counted: int | None = None
    """Under SCAFFOLD: no later round of this client's has counted."""
    noise: Annotated[float, Field(gt=0)] | None = None
    examples: _Examples | None = None
    """Under `record`: the size for which the server accounts."""


class Greeting(Note):
    """A client's answer to a hello."""

    name: _Name
    examples: _Examples | None = None
    """Told under `record` alone, where it is public."""


class Evaluation(Note):
    """A client's scores on its held-out examples, of which it may have none."""

    count: _Examples = 0
    means: Annotated[dict[_Name, float], Field(max_length=100)] = {}
