"""Starting a private Ray without the processes and waits that it has no use for.

Ray has no switch for most of them, so this relies on the internals of the pinned release. Only
`ray_session` imports it.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from ray._private import node, ray_constants, services

ENVIRONMENT = {
    # Workers start with the raylet, and `ray.init` does not wait for them.
    "RAY_enable_worker_prestart": "1",
    "RAY_prestart_worker_first_driver": "0",
    # By default a second's worth of dead objects piles up, and each new one faults in fresh pages.
    "RAY_free_objects_period_milliseconds": "0",
}

_raylet: Any = sys.modules["ray._raylet"]
_AGENT_PORTS = "METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"
_NOT_IN_USE = -1
# The raylet ends if its agent does, and the agent must end with the raylet.
_IDLE_AGENT = """import os, time
while os.getppid() == int(os.environ["RAY_RAYLET_PID"]): time.sleep(0.4)"""
_POLLS, _POLL_MS = 500, 10

_python_command: Any = services._build_python_executable_command_memory_profileable
_start_raylet: Any = node.Node.start_raylet
_get_node: Any = services.get_node


@contextmanager
def trimmed() -> Iterator[None]:
    """In this block, `ray.init` starts no autoscaler, and nothing that serves the dashboard."""
    await_port = partial(_raylet.wait_for_persisted_port, poll_interval_ms=_POLL_MS)
    with (
        patch.object(node.Node, "start_monitor"),
        # It runs for the usage statistics, even with the dashboard off.
        patch.object(services, "start_api_server", return_value=("", None)),
        patch.object(services, _python_command.__name__, _command),
        patch.object(node.Node, "start_raylet", _start_raylet_without_agent),
        patch.object(node, "wait_for_persisted_port", await_port),
        patch.object(services, "get_node", _await_node),
    ):
        yield


def _command(component: str, *arguments: Any) -> list[str]:
    if component == ray_constants.PROCESS_TYPE_DASHBOARD_AGENT:
        return [sys.executable, "-I", "-S", "-c", _IDLE_AGENT]
    return list(_python_command(component, *arguments))


def _start_raylet_without_agent(head: Any, *arguments: Any) -> None:
    for port in _AGENT_PORTS:  # The raylet waits for the agent to announce these.
        name = getattr(_raylet, f"{port}_PORT_NAME")
        _raylet.persist_port(head.get_session_dir_path(), head.node_id, name, _NOT_IN_USE)
    _start_raylet(head, *arguments)


def _await_node(address: str, node_id: str) -> Any:
    client = _raylet.GcsClient(address)
    for _ in range(_POLLS):  # Ray waits too, but looks only once a second.
        if client.get_all_node_info():
            break
        time.sleep(_POLL_MS / 1000)
    return _get_node(address, node_id)
