"""What a run says about itself: a record a round, and a summary.

A field is None where it was not measured, or where privacy forbids telling it.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """Data that is stored as JSON, in which a number that is not finite becomes null."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Measured(Record):
    """Scores on held-out examples."""

    accuracy: float | None = None
    loss: float | None = None
    metrics: dict[str, float | None] = {}
    """The task's other metrics."""


class LeftOut(Record):
    """A client that had no vote in a round."""

    client: str
    reason: str


class RoundRecord(Measured):
    """A line of `metrics.jsonl`. Its scores are the server's, or else the clients' pooled."""

    round: int
    seconds: float | None = None
    epsilon: float | None = None
    """Spent so far; under `local` and `record`, by the client that has spent most."""
    bytes_down: int | None = None
    """The tensors sent to the clients for training. Evaluation is counted apart."""
    bytes_up: int | None = None
    bytes_evaluation: int | None = None
    """The tensors sent to the clients for evaluation."""
    voters: int | None = None
    skipped: str | None = None
    """Why the model stayed as it was, if it did."""
    left_out: list[LeftOut] = []
    train_loss: float | None = None
    """The voters' mean loss while they trained, weighted by their examples."""
    drift: float | None = None
    """The median distance of the voters' models from the global one, where it was measured."""
    evaluated_on: Literal["server", "clients"] | None = None
    federated: Measured | None = None
    """Scores on the clients' own held-out examples, pooled."""
    not_private: bool = False
    """The noise came from the seed, so `epsilon` promises nothing."""


class ClientResult(Measured):
    """The last model's scores on one client's held-out examples."""

    client: str
    examples: int


class ClientHolding(Record):
    """What one simulated client trains on."""

    client: str
    examples: int
    labels: list[int] = []
    """Its number of examples of each class."""


class Census(Record):
    """What a simulation without privacy knows about its clients' data."""

    classes: list[str] = []
    holdings: list[ClientHolding] = []
    """An even sample of the clients, or all if they are few."""
    data_bytes: int | None = None
    """All clients' training examples as the task stores them, estimated from that sample."""


class PrivacySummary(Record):
    """The guarantee that a private run gives."""

    mode: Literal["central", "local", "record"]
    delta: float
    budget: float | None
    noise_multiplier: float | None
    """None under `record` with a budget, where each client has its own."""
    clip: float | None
    """None if it was adaptive."""
    not_private: bool = False
    """The noise came from the seed, so `epsilon` promises nothing."""


Status = Literal["finished", "budget spent", "interrupted", "failed"]


class Summary(Measured):
    """`summary.json`. Its scores are those of the last evaluated round."""

    status: Status
    error: str | None = None
    """Why the run failed. A private run tells that in the terminal only."""
    rounds: int
    """Rounds that were finished, skipped ones included."""
    skipped_rounds: int = 0
    last_skip: str | None = None
    """Why the last of those was skipped."""
    evaluated_on: Literal["server", "clients"] | None = None
    epsilon: float | None = None
    privacy: PrivacySummary | None = None
    notes: list[str] = []
    """What every reader of the results must be told, each a sentence."""
    seconds: float | None = None
    bytes_down: int | None = None
    bytes_up: int | None = None
    bytes_evaluation: int | None = None
    clients: int | None = None
    parameters: int
    """The number of trained parameters."""
    model_bytes: int
    """One transfer of the model."""
    client_results: list[ClientResult] = []
    census: Census | None = None

    @property
    def learned(self) -> bool:
        """Whether any round moved the model."""
        return self.rounds > self.skipped_rounds
