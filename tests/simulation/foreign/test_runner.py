"""What the contract with Flower leaves open: resources, crashes and mistakes."""

import json
import sys

import pytest

from fl_app.errors import UserError
from simulation.foreign import run_app
from simulation.ray_session import ray_session

PROJECT = """
[project]
name = "mine"
version = "1.0.0"
[tool.flwr.app]
publisher = "someone"
components = { serverapp = "mine:server", clientapp = "mine:client" }
config = { result = "", crash = false }
"""
CODE = """
import json, os, pathlib
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
import numpy as np

client, server = ClientApp(), ServerApp()

@client.query()
def query(message, context):
    if context.run_config["crash"] and context.node_config["partition-id"] == 1:
        os._exit(1)
    total = int(message.content["arrays"].to_numpy_ndarrays()[0].sum())
    record = MetricRecord({"pid": os.getpid(), "total": total})
    return Message(RecordDict({"facts": record}), reply_to=message)

@server.main()
def main(grid, context):
    content = RecordDict({"arrays": ArrayRecord([np.ones(1000)])})
    replies = grid.send_and_receive([Message(content, n, "query") for n in grid.get_node_ids()])
    seen = [r.error.code if r.has_error() else dict(r.content["facts"]) for r in replies]
    pathlib.Path(context.run_config["result"]).write_text(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def cluster():
    with ray_session({"num_cpus": 2}):
        yield


@pytest.fixture
def run(tmp_path):
    def run(settings=None, backend="inline", code=CODE, **backend_config):
        (tmp_path / "pyproject.toml").write_text(PROJECT)
        (tmp_path / "mine.py").write_text(code)
        settings = {"result": str(tmp_path / "seen")} | (settings or {})
        run_app(tmp_path, 4, settings, backend, backend_config, False)
        return json.loads((tmp_path / "seen").read_text())

    return run


@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("init_args", [{}, {"address": "auto"}], ids=["socket", "ray-calls"])
def test_a_crash_costs_one_reply_and_the_next_node_gets_the_whole_message(run, init_args):
    seen = run({"crash": True}, "ray", init_args=init_args, client_resources={"num_cpus": 2})
    first, crashed, third, fourth = seen
    assert crashed == 8  # Flower's CLIENT_APP_CRASHED.
    assert first["total"] == third["total"] == fourth["total"] == 1000
    # With both CPUs to a client, there is one process at a time.
    assert first["pid"] != third["pid"] == fourth["pid"]


@pytest.mark.usefixtures("cluster")
def test_resources_that_ray_does_not_have_are_refused_and_not_waited_for(run):
    with pytest.raises(UserError, match="asks for 3 CPUs"):
        run(backend="ray", client_resources={"num_cpus": 3})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"settings": {"crsh": True}}, "did you mean crash"),
        ({"code": "import no_such_module"}, "mine:server cannot be loaded.*no_such_module"),
        ({"code": CODE + "client = 1"}, "mine:client is a int, not a ClientApp"),
        ({"code": CODE + "    1 / 0"}, "the ServerApp failed: ZeroDivisionError"),
        ({"client_resources": {"cpus": 1}}, "client_resources.cpus: no such key"),
        ({"resources": {}}, "'resources'"),
    ],
)
def test_a_mistake_is_named_and_the_app_is_forgotten(run, mistake, message):
    with pytest.raises(UserError, match=message):
        run(**mistake)
    assert "mine" not in sys.modules


def test_a_folder_that_is_no_app_is_refused(tmp_path):
    with pytest.raises(UserError, match="not a Flower app"):
        run_app(tmp_path, 2, {}, "inline", {}, False)
