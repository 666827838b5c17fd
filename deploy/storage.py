"""Files that survive a crash: written whole or not at all, private, and with a format version."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fl_app.errors import UserError
from fl_app.storage import write_whole

FORMAT = 1


def write_private(path: Path, content: bytes) -> None:
    """Replace a file in one step. Only its owner can read it, and it is on disk on return."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_whole(path, content, mode=0o600)


class Stored(BaseModel):
    """A record that is kept as JSON."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1

    @classmethod
    def parse(cls, text: bytes, source: object) -> Self:
        """Read a record, naming `source` if it is damaged or from a later version."""
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            if any(problem["loc"] == ("format",) for problem in error.errors()):
                found = json.loads(text)["format"]
                raise UserError(
                    f"{source} has format {found}, and this fl-app reads {FORMAT}; upgrade fl-app"
                ) from None
            raise UserError(f"{source} is damaged: {error.errors()[0]['msg']}") from None

    @classmethod
    def read(cls, path: Path) -> Self:
        """The record in a file."""
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def read_or_default(cls, path: Path) -> Self:
        """The record in a file, or the default one if there is no file yet."""
        return cls.read(path) if path.exists() else cls()

    def write(self, path: Path) -> None:
        """Replace a file with this record."""
        write_private(path, self.model_dump_json(indent=1).encode())


@contextmanager
def exclusive(path: Path, taken: str) -> Iterator[None]:
    """Hold a lock that the kernel frees when this process ends, or fail with the text `taken`."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with path.open("a") as file, path.with_suffix(".held").open("a") as sign:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(taken) from None
        # Onlookers try a second file, so that looking never makes a starting process fail.
        fcntl.flock(sign, fcntl.LOCK_EX)
        yield


def is_held(path: Path) -> bool:
    """Whether a live process is inside `exclusive(path)`."""
    try:
        with path.with_suffix(".held").open() as sign:
            fcntl.flock(sign, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False
