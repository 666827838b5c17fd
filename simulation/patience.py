"""Running users' code so that, if it raises or hangs, the run says where."""

import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from sysconfig import get_path
from types import FrameType

from fl_app.errors import UserError, describe

_LIBRARIES = get_path("stdlib"), get_path("purelib"), get_path("platlib")
_LONGEST_TIMER = 1e8


class _Overdue(BaseException):
    """Not an `Exception`, which a trainer would take for one client's failure and carry on."""


@contextmanager
def blamed(activity: str, seconds: float = _LONGEST_TIMER) -> Iterator[None]:
    """Raise `UserError` if the block raises, or if it is still in Python code after `seconds`."""
    try:
        with _alarm(seconds):
            yield
    except _Overdue as error:
        raise UserError(
            f"{activity} did not end in {seconds:g} s{_place(error)}; "
            "if it is only slow, raise round-timeout"
        ) from None
    except (UserError, OSError):
        raise
    except Exception as error:
        raise UserError(f"{activity} failed{_place(error)}: {describe(error)}") from error


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # Only it gets signals.
        yield
        return
    previous = signal.signal(signal.SIGALRM, _interrupt)
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def _interrupt(_: int, __: FrameType | None) -> None:
    raise _Overdue


def _place(error: BaseException) -> str:
    """The last line that ran outside the libraries: the user's own, most likely."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename != __file__ and not f.filename.startswith(_LIBRARIES)]
    return f", at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
