"""SCAFFOLD's client variates, on disk.

A variate is filed under the round that made it. A round that is redone after a crash therefore
starts from the same variate as its first try did.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fl_app.federation import Assignment
from fl_app.storage import write_whole
from fl_app.training.jobs import Job
from strategies.layout import all_finite
from strategies.scaffold import Scaffold
from strategies.updates import Rejection, Updates

_SUFFIX = ".safetensors"


class Variates:
    """The variates of any number of clients."""

    def __init__(self, folder: Path, schedule: Scaffold, *, durable: bool) -> None:
        self.folder, self.schedule, self.durable = folder, schedule, durable

    def correction(self, assignment: Assignment, name: str) -> Tensor:
        """A client's `c − c_i` for a round."""
        control, home = assignment.control, self._home(name)
        assert control is not None
        earlier = []
        for made in _rounds(home):
            if made > assignment.counted.get(name, made):
                _file(home, made).unlink()
            elif made < assignment.round:
                earlier.append(made)
        if not earlier:
            return control
        return control - safetensors.torch.load_file(_file(home, max(earlier)))["c"].to(
            control.device
        )

    def remember(
        self, assignment: Assignment, jobs: Sequence[Job], results: Iterable[Updates | Rejection]
    ) -> Iterator[Updates | Rejection]:
        """Pass the jobs' results on, each after its client's next variate is stored."""
        corrections = {job.name: job.correction for job in jobs}
        for result in results:
            if isinstance(result, Updates):
                for sender, update in zip(result.senders, result.values, strict=True):
                    correction = corrections[sender.name]
                    assert correction is not None
                    variate = self.schedule.client_variate(
                        correction.to(update.device), update[: len(correction)], sender.count
                    )
                    if all_finite(variate):
                        self._store(assignment, sender.name, variate)
            yield result

    def _store(self, assignment: Assignment, name: str, variate: Tensor) -> None:
        home, data = self._home(name), safetensors.torch.save({"c": variate.cpu()})
        home.mkdir(parents=True, exist_ok=True)
        write_whole(_file(home, assignment.round), data, durable=self.durable)
        for made in sorted(made for made in _rounds(home) if made <= assignment.saved_round)[:-1]:
            _file(home, made).unlink(missing_ok=True)

    def _home(self, name: str) -> Path:
        return self.folder / hashlib.sha256(name.encode()).hexdigest()[:24]


def _file(home: Path, made: int) -> Path:
    return home / f"{made}{_SUFFIX}"


def _rounds(home: Path) -> list[int]:
    """The rounds whose variates a client's folder holds."""
    try:
        return [int(path.stem) for path in home.iterdir() if path.suffix == _SUFFIX]
    except FileNotFoundError:
        return []
