"""Starting a private Ray without the processes and waits that it has no use for.

Ray has no switch for most of them, so this relies on the internals of the pinned release. Only
`ray_session` imports it.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from ray._private import node, ray_constants, services

ENVIRONMENT = {
    # Workers start with the raylet, and not only once the driver has connected.
    "RAY_enable_worker_prestart": "1",
    # By default a second's worth of dead objects piles up, and each new one faults in fresh pages.
    "RAY_free_objects_period_milliseconds": "0",
}

_raylet: Any = sys.modules["ray._raylet"]
_AGENT_PORTS = "METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"
_NOT_IN_USE = -1
_STAND_IN = [sys.executable, "-I", "-S", str(Path(__file__).with_name("ray_stand_in.py"))]
_POLLS, _POLL_MS = 500, 10

_python_command: Any = services._build_python_executable_command_memory_profileable
_start_raylet: Any = node.Node.start_raylet
_get_node: Any = services.get_node


@contextmanager
def trimmed() -> Iterator[None]:
    """In this block, `ray.init` starts no autoscaler or dashboard, and agents only on demand."""
    await_port = partial(_raylet.wait_for_persisted_port, poll_interval_ms=_POLL_MS)
    with (
        patch.object(node.Node, "start_monitor"),
        # It runs for the usage statistics, even with the dashboard off.
        patch.object(services, "start_api_server", return_value=("", None)),
        patch.object(node.Node, "start_raylet", _start_raylet_with_stand_ins),
        patch.object(node, "wait_for_persisted_port", await_port),
        patch.object(services, "get_node", _await_node),
    ):
        yield


def _start_raylet_with_stand_ins(head: Any, *arguments: Any) -> None:
    folder = head.get_session_dir_path()
    for port in _AGENT_PORTS:  # The raylet waits for the dashboard's agent to announce these.
        name = getattr(_raylet, f"{port}_PORT_NAME")
        _raylet.persist_port(folder, head.node_id, name, _NOT_IN_USE)

    def command(agent: str, *rest: Any) -> list[str]:
        if agent == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
            return [*_STAND_IN, "never"]
        file = _raylet.get_port_filename(head.node_id, _raylet.RUNTIME_ENV_AGENT_PORT_NAME)
        real = _python_command(agent, *rest)
        return [*_STAND_IN, str(Path(folder, file)), head.node_ip_address, *real]

    with patch.object(services, _python_command.__name__, command):
        _start_raylet(head, *arguments)


def _await_node(address: str, node_id: str) -> Any:
    client = _raylet.GcsClient(address)
    for _ in range(_POLLS):  # Ray waits too, but looks only once a second.
        if client.get_all_node_info():
            break
        time.sleep(_POLL_MS / 1000)
    return _get_node(address, node_id)
