"""A neighbour of the task, which has the name of one of fl-app's packages."""

import contextlib
import time
from pathlib import Path


def dawdle(client):
    """Sleep for as many seconds as the client's pace file says."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        time.sleep(float(Path(f"{client}.pace").read_text()))
