"""`fl-deploy local`: a whole deployment on loopback, with real processes and TLS."""

import os
import socket
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from deploy import children, runs
from deploy.address import Address
from deploy.following import follow
from deploy.home import Home
from deploy.storage import is_held
from fl_app.config import RunConfig
from fl_app.errors import UserError
from fl_app.messaging.refusal import check_deployable


def free_address() -> Address:
    """A loopback address on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Address(*probe.getsockname())


def rehearse(config: RunConfig, devices: int, out: Path | None) -> None:
    """Train on devices that play the first simulated clients, and leave only the run folder."""
    check_deployable(config)
    # The processes share this machine's cores, and its terminal.
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.cpu_count() or 1) // devices)))
    os.environ.setdefault(children.LOG_LEVEL, "ERROR")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fl-deploy-")))
        home = Home.create(folder / "home", free_address())
        kits = [folder / f"device-{index}.kit" for index in range(devices)]
        for index, kit in enumerate(kits):
            home.enroll(kit.stem, kit, partition=index)
        server = children.spawn("deploy", ["server", "--home", home.path])
        stack.callback(children.end_tree, server)
        while not is_held(home.server_lock):
            if server.poll() is not None:
                raise UserError("the server did not start")
            time.sleep(0.05)
        for kit in kits:
            stack.callback(children.end_tree, children.spawn("deploy", ["device", kit]))
        job = runs.submit(home, config, out)
        try:
            follow(home, job, patience=0)
        except KeyboardInterrupt:
            runs.stop(home)  # So that the run folder gets its model and summary.
            raise
