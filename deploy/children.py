"""Child processes that never outlive their parent, however it ends."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection

LOG_LEVEL = "FL_DEPLOY_LOG_LEVEL"
_CHILD_OF = "FL_DEPLOY_CHILD"
_ENVIRONMENT = {
    _CHILD_OF: "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    # On a poor link, a short piece is cheap to send again, and arrives before its session ends.
    "FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE": str(1 << 20),
}


def spawn(
    module: str, arguments: Sequence[object], keep: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """Run one of our modules, which must call `follow_parent`."""
    # -P keeps the current folder, with any `deploy.py` of the user's, off the path.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | _ENVIRONMENT,
        stdin=subprocess.PIPE,
        pass_fds=keep,
        start_new_session=True,
    )


def spawn_connected(module: str, *arguments: object) -> tuple[subprocess.Popen[bytes], Connection]:
    """Run one of our modules, with a private channel that it opens with `connect_to_parent`."""
    ours, theirs = socket.socketpair()
    with theirs:
        process = spawn(module, [theirs.fileno(), *arguments], [theirs.fileno()])
    return process, Connection(ours.detach())


def connect_to_parent() -> Connection:
    """The child's end of the channel of `spawn_connected`."""
    follow_parent()
    start_logging()
    os.set_inheritable(descriptor := int(sys.argv[1]), False)
    return Connection(descriptor)


def follow_parent() -> None:
    """In a process from `spawn`, die with the parent: the kernel then closes our input."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.killpg(0, signal.SIGKILL)

    if os.environ.pop(_CHILD_OF, None):
        threading.Thread(target=watch, daemon=True).start()


def end(process: subprocess.Popen[bytes]) -> None:
    """Kill a child, if it still runs, and collect it."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    if process.stdin:
        process.stdin.close()


def end_tree(process: subprocess.Popen[bytes]) -> None:
    """Have a server or a device end its own children, and then itself."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(10)
    end(process)


def start_logging() -> None:
    """Log our own lines to standard error. Flower's would name each round's cohort."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("deploy", "fl_app", "__main__"):
        logging.getLogger(package).setLevel(os.environ.get(LOG_LEVEL, "INFO"))
    logging.getLogger("flwr").disabled = True
