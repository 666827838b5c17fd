"""Which of a client's rounds counted. A device cannot tell: its reply may have come too late.

SCAFFOLD needs to know, since the server's variate must stay the mean of the clients'.
"""

from fl_app.federation import Assignment
from strategies.intake import Tally


class Votes:
    """Each client's last counted round. Rounds before a restart of the server all stand."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._before_start = 0
        self._open: Assignment | None = None
        self._voters: list[str] = []

    def begin(self, assignment: Assignment) -> None:
        """Close the last round, which was skipped if it has left the very same weights."""
        if self._open is None:
            self._before_start = assignment.round - 1
        elif assignment.weights is not self._open.weights:
            self._last |= dict.fromkeys(self._voters, self._open.round)
        self._open, self._voters = assignment, []

    def add(self, tally: Tally) -> None:
        """Note voters of the open round."""
        self._voters += [voter.name for voter in tally.voters]

    def last_counted(self, name: str) -> int:
        """No later round of this client's has counted."""
        return self._last.get(name, self._before_start)
