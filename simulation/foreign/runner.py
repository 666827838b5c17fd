"""From an app's folder to its finished ServerApp."""

import functools
import logging
import secrets
import traceback
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fl_app.config import Settings
from fl_app.errors import UserError, describe
from simulation.backend_config import client_resources
from simulation.flower_private import SUPERLINK_NODE_ID, Run, act_as
from simulation.foreign.actors import ray_workers
from simulation.foreign.grid import VirtualGrid
from simulation.foreign.project import coming_first, load_app, read_project
from simulation.foreign.worker import handle

DEFAULT_NODES = 2
"""As on Flower."""


def run_app(
    app: Path,
    num_supernodes: int | None,
    settings: Settings,
    backend: str | None,
    backend_config: Mapping[str, Any],
    verbose: bool,
) -> None:
    """Run the Flower app in a folder: its ServerApp here, its ClientApp on virtual nodes.

    Args:
        settings: changes to the app's own `[tool.flwr.app.config]`.
        backend: `ray`, the default, or `inline` for one thread of this process.
        backend_config: Flower's `init_args` and `client_resources`.

    Raises:
        UserError: if the app cannot be loaded, or its ServerApp raises.
    """
    project, resources = read_project(app, settings), client_resources(backend_config)
    nodes = num_supernodes or DEFAULT_NODES
    run = replace(Run.create_empty(secrets.randbits(63)), override_config=dict(settings))
    act_as(run.run_id, SUPERLINK_NODE_ID)
    if verbose:
        for handler in logging.getLogger("flwr").handlers:
            handler.setLevel(logging.DEBUG)
    grid = VirtualGrid(run, nodes, project.run_config)
    with ExitStack() as stack:
        actors = []
        if backend != "inline":
            init_args = backend_config.get("init_args", {})
            actors = stack.enter_context(
                ray_workers(project, run.run_id, nodes, resources, init_args)
            )
        # Only now: Ray finds the actors' class by the name of our package.
        stack.enter_context(coming_first(project.folder))
        server = load_app(project.server_app, ServerApp)
        for actor in actors:
            if failure := actor.failure():
                raise UserError(failure)
        stack.callback(grid.close)
        grid.serve(actors or [functools.partial(handle, load_app(project.client_app, ClientApp))])
        try:
            server(grid, Context(run.run_id, 0, {}, RecordDict(), dict(project.run_config)))
        except Exception as error:
            traceback.print_exc()
            raise UserError(f"the ServerApp failed: {describe(error)}") from error
