"""Writing a run's progress so that it can be killed at any moment, and carry on.

A round's line goes into `metrics.jsonl` first and the checkpoint follows, so a resume only ever
cuts lines that it is about to write again.
"""

import itertools
import os
import time

from fl_app.checkpoint import Checkpoint
from fl_app.errors import UserError
from fl_app.records import RoundRecord
from fl_app.run_folder import CHECKPOINT, LEDGER, METRICS, SUMMARY, RunFolder, require_same
from fl_app.storage import append_line, sync, whole_lines

# Where a lost round can be redone for free, saving takes at most a fiftieth of the time.
_LEAST_INTERVAL = 1.0
_INTERVAL_PER_SAVE = 50


class Journal:
    """The metrics and the checkpoint of a run folder.

    Attributes:
        latest: the run after its last finished round.
        saved_round: the round in the checkpoint on disk.
    """

    def __init__(self, folder: RunFolder, first: Checkpoint, *, every_round: bool) -> None:
        """Find where the run stands: at its checkpoint, or else at `first`. Nothing is written."""
        self._path, self._every_round = folder.path, every_round
        self._metrics, self._checkpoint = folder.path / METRICS, folder.path / CHECKPOINT
        self.latest = first
        if self._checkpoint.exists():
            self.latest = Checkpoint.read(self._checkpoint)
            require_same(first.position.settings, self.latest.position.settings, folder.path)
        elif (folder.path / LEDGER).exists():
            raise UserError(
                f"{self._checkpoint} is missing, and a private run cannot start again on the "
                "budget that it has spent; restore it from a backup, or keep the model as it is"
            )
        self.saved_round = self.latest.position.round
        self._due = time.monotonic() + _LEAST_INTERVAL
        if _form(self.latest) != _form(first):
            raise UserError(f"{self._checkpoint} does not fit the model, whose code has changed")
        lines = whole_lines(self._metrics) if self._metrics.exists() else iter(())
        lengths = [len(line) for line in itertools.islice(lines, self.saved_round)]
        if len(lengths) < self.saved_round:
            raise UserError(
                f"{self._metrics} has {len(lengths)} of the checkpoint's {self.saved_round} "
                "rounds; restore it from a backup"
            )
        self._length = sum(lengths)

    def begin(self) -> None:
        """Drop what was written after the checkpoint."""
        (self._path / SUMMARY).unlink(missing_ok=True)
        self._metrics.touch()
        os.truncate(self._metrics, self._length)
        if self._every_round and not self._checkpoint.exists():
            self.latest.write(self._checkpoint)

    def add(self, record: RoundRecord, checkpoint: Checkpoint) -> None:
        """Record a finished round."""
        append_line(self._metrics, record.model_dump_json())
        self.latest = checkpoint
        if self._every_round or time.monotonic() > self._due:
            self.save()

    def save(self) -> None:
        """Bring the checkpoint up to the last finished round."""
        if self.latest.position.round == self.saved_round:
            return
        started = time.monotonic()
        sync(self._metrics)
        self.latest.write(self._checkpoint)
        self.saved_round, now = self.latest.position.round, time.monotonic()
        self._due = now + max(_LEAST_INTERVAL, _INTERVAL_PER_SAVE * (now - started))


def _form(checkpoint: Checkpoint) -> dict[str, object]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in checkpoint.weights.items()}
