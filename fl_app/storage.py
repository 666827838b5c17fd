"""Writing files so that a crash, or a full disk, leaves the old contents or the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"


def write_whole(path: Path, data: bytes | str, *, durable: bool = True, mode: int = 0o666) -> None:
    """Replace a file at once. If `durable`, it also outlasts a power cut."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with _naming(path):
        try:
            partial.touch(mode)
            with partial.open("wb") as file:
                file.write(data.encode() if isinstance(data, str) else data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        if durable:
            sync(path.parent)


def append_line(path: Path, line: str) -> None:
    """Add a line to a file. A crash may leave a part of it, without the line end."""
    with _naming(path), path.open("ab") as file:
        file.write(f"{line}\n".encode())


def whole_lines(path: Path) -> Iterator[bytes]:
    """The lines of a file that were written to their end."""
    with path.open("rb") as file:
        yield from (line for line in file if line.endswith(b"\n"))


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with _naming(path):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    # A failed write says "No space left on device" without saying where.
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
