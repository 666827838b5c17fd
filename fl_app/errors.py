"""Errors that users are meant to read."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Something the user can mend. The message names the thing, the cause and the next step."""


class ConfigError(UserError):
    """A setting that is unknown, of the wrong type, impossible or unsound."""


def describe(error: BaseException) -> str:
    """One line about any exception."""
    text = " ".join(str(error).split())
    return text if isinstance(error, UserError) else f"{type(error).__name__}: {text}"


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Turn an expected error into one line on standard error and a non-zero exit."""
    try:
        yield
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
