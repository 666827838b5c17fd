"""A ServerApp that tries its grid out, and writes down what it sees."""

import json
import time
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from strategies import local_step

app = ServerApp()


def order(node, kind, ttl=None, **values):
    content = RecordDict({"order": ConfigRecord(values)})
    return Message(content, node, kind, ttl=ttl, group_id="probe")


def facts(reply):
    if reply.has_error():
        return {"code": reply.error.code, "reason": reply.error.reason}
    return json.loads(reply.content["facts"]["json"]) | {"mod": reply.content["mod"]["saw"]}


@app.main()
def main(grid, context):
    def ask(*messages, timeout=None):
        return [facts(reply) for reply in grid.send_and_receive(messages, timeout=timeout)]

    def wait_for(ids):
        while not (replies := list(grid.pull_messages(ids))):
            time.sleep(0.1)
        return replies

    while len(nodes := sorted(grid.get_node_ids())) < 2:
        time.sleep(0.1)
    first, second = nodes
    seen = {"nodes": nodes, "run": context.run_id, "rate": context.run_config["nested.rate"]}
    seen["module"] = float(local_step(0, 1))
    seen["identities"] = [ask(order(node, "query"))[0] for node in nodes]
    seen["counts"] = [
        ask(order(node, "query.count", fail=fail))[0]
        for node, fail in [(first, 0), (first, 0), (second, 0), (first, 1), (first, 0)]
    ]
    seen["unregistered"] = ask(order(first, "evaluate"))
    seen["nothing"] = ask()

    (sent,) = grid.push_messages([order(second, "query")])
    metadata = wait_for([sent])[0].metadata
    seen["reply"] = {
        "to": metadata.reply_to_message_id == sent,
        "from": metadata.src_node_id,
        "group": metadata.group_id,
        "type": metadata.message_type,
    }
    seen["pulled twice"] = [facts(reply) for reply in grid.pull_messages([sent])]
    seen["no such node"] = list(filter(None, grid.push_messages([order(12345, "query")])))

    start = ArrayRecord([np.zeros(100_000, np.float32)])
    (weights,) = FedAvg(fraction_evaluate=0).start(grid, start, 2).arrays.to_numpy_ndarrays()
    seen["weights"] = np.unique(weights).tolist()

    seen["timed out"] = ask(order(first, "query.sleep", seconds=1.5), timeout=0.2)
    seen["expired"] = ask(order(second, "query.sleep", ttl=0.5, seconds=1.5))
    seen["afterwards"] = ask(order(first, "query.count", fail=0))

    Path(context.run_config["result"]).write_text(json.dumps(seen))
