"""SCAFFOLD's client variates, on disk.

A variate is filed under the round that made it. A round that is redone after a crash therefore
starts from the same variate as its first try did.
"""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import safetensors.torch
from torch import Tensor

from fl_app.checkpoint import to_bytes
from fl_app.federation import Assignment
from fl_app.storage import write_whole
from strategies.scaffold import Scaffold
from strategies.updates import Rejection, Updates


class Variates:
    """The variates of any number of clients."""

    def __init__(self, folder: Path, schedule: Scaffold, *, durable: bool) -> None:
        self.folder, self.schedule, self.durable = folder, schedule, durable

    def correction(self, assignment: Assignment, name: str) -> Tensor:
        """A client's `c − c_i` for a round."""
        control = assignment.control
        assert control is not None
        files = self._files(name)
        for made in [made for made in files if made > assignment.counted.get(name, made)]:
            files.pop(made).unlink()
        if not (earlier := [made for made in files if made < assignment.round]):
            return control
        return control - safetensors.torch.load_file(files[max(earlier)])["c"].to(control.device)

    def remember(
        self, assignment: Assignment, results: Iterable[Updates | Rejection]
    ) -> Iterator[Updates | Rejection]:
        """Pass a trainer's results on, each after its client's next variate is stored."""
        for result in results:
            if isinstance(result, Updates):
                for sender, update in zip(result.senders, result.values, strict=True):
                    correction = self.correction(assignment, sender.name).to(update.device)
                    trained = update[: len(correction)]
                    variate = self.schedule.client_variate(correction, trained, sender.count)
                    if variate.isfinite().all():
                        self._store(assignment, sender.name, variate)
            yield result

    def _store(self, assignment: Assignment, name: str, variate: Tensor) -> None:
        self._home(name).mkdir(parents=True, exist_ok=True)
        path = self._home(name) / f"{assignment.round}.safetensors"
        write_whole(path, to_bytes({"c": variate}), durable=self.durable)
        files = self._files(name)
        for made in sorted(made for made in files if made <= assignment.saved_round)[:-1]:
            files[made].unlink(missing_ok=True)

    def _home(self, name: str) -> Path:
        return self.folder / hashlib.sha256(name.encode()).hexdigest()[:24]

    def _files(self, name: str) -> dict[int, Path]:
        return {int(path.stem): path for path in self._home(name).glob("*.safetensors")}
