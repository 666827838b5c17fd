"""The ClientApp, for Flower's own runtime: `flwr run`, or a stock `flower-supernode`.

Its node config may give `data` (which overrides `task.data`), `name`, and `partition-id` with
`num-partitions`, as Flower's simulation does.
"""

import os
from functools import lru_cache
from pathlib import Path

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fl_app.config import anchored, load_config
from fl_app.messaging.protocol import Request
from fl_app.messaging.responder import Responder, reply_to

# Flower's simulation serves many nodes from one process, and they share the model and the data.
_responder = lru_cache(maxsize=1)(Responder)


def build(root: Path) -> ClientApp:
    """The app, taking the run config's relative paths from `root`."""
    app = ClientApp()

    def handle(message: Message, context: Context) -> Message:
        return reply_to(message, lambda: _answer(message, context, root))

    for register in (app.query, app.train, app.evaluate):
        register()(handle)
    return app


def _answer(message: Message, context: Context, root: Path) -> RecordDict:
    node, settings = context.node_config, dict(context.run_config)
    if "data" in node:
        settings["task.data"] = str(Path(str(node["data"])).expanduser().absolute())
    if "num-partitions" in node and not settings.get("num-supernodes"):
        settings["num-supernodes"] = node["num-partitions"]
    # On disk, because Flower loses `context.state` when a node restarts.
    home = Path(os.environ.get("FLWR_HOME", Path.home() / ".flwr"))
    state = home / "fl-app" / Request.of(message).run
    responder = _responder(anchored(load_config(settings), root), state)
    partition = int(node["partition-id"]) if "partition-id" in node else None
    return responder.answer(message, str(node.get("name", f"node-{context.node_id}")), partition)


app = build(Path())
