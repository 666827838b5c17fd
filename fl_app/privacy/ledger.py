"""A run's privacy spend: a file that only grows, with a line on disk before each round starts."""

import os
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from fl_app.errors import UserError
from fl_app.records import Record
from fl_app.storage import append_line, sync, whole_lines


class Use(Record):
    """So many steps of a Gaussian mechanism, for some clients or, under `central`, for all."""

    noise_multiplier: float
    rate: float
    steps: int
    clients: list[str] = []


class Charge(Record):
    """A line of the ledger. A round that is redone after a crash is charged again."""

    format: Literal[1] = 1
    round: int
    epsilon: float
    """The run's ε with this charge."""
    uses: list[Use]
    population: int | None = None
    """Under `central`, the public number of clients, which a resume must keep."""


class Ledger:
    """The charges of a run and its resumes.

    Attributes:
        charges: how many there are.
        epsilon: the largest ε that was ever written.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.charges, self.epsilon = path, 0, 0.0
        self._length: int | None = 0

    def read(self, at_least: int) -> list[Charge]:
        """The charges so far, of which the run is known to have made `at_least`."""
        lines = list(whole_lines(self.path)) if self.path.exists() else []
        advice = "restore it from a backup: without it, the run's ε cannot be known"
        try:
            charges = [Charge.model_validate_json(line) for line in lines]
        except ValidationError:
            raise UserError(f"{self.path} is damaged, or from a later release; {advice}") from None
        if len(charges) < at_least:
            raise UserError(f"{self.path} has {len(charges)} of {at_least} charges; {advice}")
        self.charges, self._length = len(charges), sum(map(len, lines))
        self.epsilon = max((charge.epsilon for charge in charges), default=0.0)
        return charges

    def add(self, charge: Charge) -> None:
        """Return only once the charge is on disk."""
        if self._length is not None:
            # It names clients. And the round of a line that was cut short never started.
            self.path.touch(0o600)
            os.truncate(self.path, self._length)
            sync(self.path.parent)
            self._length = None
        append_line(self.path, charge.model_dump_json())
        sync(self.path)
        self.charges += 1
        self.epsilon = max(self.epsilon, charge.epsilon)
