"""Why a client was left out, as text that is safe to show. This module does not import torch."""

_LONGEST_REASON = 500


def printable(text: str, longest: int | None = _LONGEST_REASON) -> str:
    """A peer's text as one short line, with nothing in it that a terminal would obey."""
    return "".join(c if c.isprintable() else " " for c in text[:longest])
