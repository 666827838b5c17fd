"""Stands in for an agent of the raylet, which would import all of Ray at every start.

A raylet ends if its agent does, so this idles until the raylet ends. It runs as a script, with the
standard library alone, in one of two ways:

    ray_stand_in.py never ...
    ray_stand_in.py PORT_FILE HOST COMMAND...

The second announces a port, and becomes the runtime environments' real agent if the raylet ever
calls there. That call is dropped, and the raylet repeats it.
"""

import os
import select
import socket
import sys
from pathlib import Path


def _called(*listeners: socket.socket) -> bool:
    """Wait for a caller, or else for the raylet's end."""
    while os.getppid() == int(os.environ["RAY_RAYLET_PID"]):
        if select.select(listeners, [], [], 0.4)[0]:
            return True
    return False


def _start_on_demand(port_file: str, host: str, *command: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port, partial = listener.getsockname()[1], Path(f"{port_file}.partial")
        partial.write_text(str(port))
        partial.replace(port_file)
        if not _called(listener):
            return
    os.execv(command[0], [*command, f"--runtime-env-agent-port={port}"])


if __name__ == "__main__":
    if sys.argv[1] == "never":
        _called()
    else:
        _start_on_demand(*sys.argv[1:])
