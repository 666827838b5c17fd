"""Running users' code so that, if it raises or hangs, the run says where."""

import faulthandler
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from sysconfig import get_path
from types import FrameType
from typing import IO

from fl_app.errors import UserError, describe

_LIBRARIES = get_path("stdlib"), get_path("purelib"), get_path("platlib"), "<"
_LONGEST_TIMER = 1e8
_GRACE = 2.0

_last_words: IO[str] | None = None


class _Overdue(BaseException):
    """Not an `Exception`, which a trainer would take for one client's failure and carry on."""


def watch(file: Path | None) -> None:
    """In a process that can be spared: end it if it hangs beyond a signal's reach, in C code.

    Its stack goes to `file` or to standard error, as it does if it crashes.
    """
    global _last_words
    _last_words = file.open("w") if file else sys.stderr
    faulthandler.enable(_last_words, all_threads=False)


def place(frames: Iterable[tuple[str, object]]) -> str:
    """The last file and line outside the libraries: the user's own, most likely."""
    own = [f for f in frames if f[0] != __file__ and not f[0].startswith(_LIBRARIES)]
    return f", at {Path(own[-1][0]).name}:{own[-1][1]}" if own else ""


@contextmanager
def blamed(activity: str, seconds: float = _LONGEST_TIMER) -> Iterator[None]:
    """Raise `UserError` if the block raises, or if it is still in Python code after `seconds`."""
    try:
        with _alarm(seconds):
            yield
    except _Overdue as error:
        raise UserError(
            f"{activity} did not end in time{_place(error)}; "
            "if it is only slow, raise round-timeout"
        ) from None
    except (UserError, OSError):
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{activity} failed{_place(error)}: {describe(error)}") from error


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only it gets signals.
        yield
        return
    previous = signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER))
    if _last_words:
        faulthandler.dump_traceback_later(
            min(seconds, _LONGEST_TIMER) + _GRACE, file=_last_words, exit=True
        )
    try:
        yield
    finally:
        if _last_words:
            faulthandler.cancel_dump_traceback_later()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _interrupt(_: int, __: FrameType | None) -> None:
    raise _Overdue


def _place(error: BaseException) -> str:
    return place((f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__))
