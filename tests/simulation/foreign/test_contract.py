"""One app, and one set of expectations, for our grid and for a real SuperLink."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

APP = Path(__file__).with_name("probe-app")
BIN = Path(sys.executable).parent


def run_on_ours(app, settings, backend):
    command = [BIN / "flower-simulation", "--app", ".", "--num-supernodes", "2"]
    command += ["--run-config", settings, "--backend", backend]
    subprocess.run(command, cwd=app, check=True, timeout=120)


def run_on_superlink(app, settings):
    """A SuperLink with Flower's simulation runtime, whose Ray is kept from calling out."""
    home = app.parent
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (home / "config.toml").write_text(
        f'[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    environment = os.environ | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(home),
        "FLWR_HOME": str(home),
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
    }
    command = ["flower-superlink", "--insecure", "--simulation", "--port", str(port)]
    command.append("--disable-runtime-dependency-installation")
    link = psutil.Popen(command, env=environment, cwd=app)
    try:
        wait_until(lambda: listens(port))
        command = ["flwr", "run", app, "here", "--stream", "--run-config", settings]
        command += ["--federation-config", "num-supernodes=2 client-resources-num-cpus=1"]
        subprocess.run(command, env=environment, check=True, timeout=120)
    finally:
        for process in [link, *link.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        link.wait()


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module", params=["ray", "inline", "superlink"])
def seen(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    app, result = shutil.copytree(APP, folder / APP.name), folder / "seen.json"
    settings = f"result='{result}' nested.rate=0.25"
    if request.param == "superlink":
        run_on_superlink(app, settings)
    else:
        run_on_ours(app, settings, request.param)
    return json.loads(result.read_text())


def test_the_apps_own_modules_win_over_ours(seen):
    assert seen["module"] == 2


def test_each_node_has_its_partition_and_its_ids(seen):
    configs = [identity["node_config"] for identity in seen["identities"]]
    assert sorted(config["partition-id"] for config in configs) == [0, 1]
    assert [config["num-partitions"] for config in configs] == [2, 2]
    ids = [identity["own_ids"] for identity in seen["identities"]]
    assert ids == [[node, seen["run"]] for node in seen["nodes"]]


def test_the_run_config_reaches_both_sides(seen):
    assert seen["rate"] == seen["identities"][0]["rate"] == 0.25


def test_mods_wrap_every_handler(seen):
    assert seen["identities"][0]["mod"] == "query"
    assert seen["counts"][0]["mod"] == "query.count"


def test_state_is_kept_for_each_node_and_a_failure_leaves_it_as_it_was(seen):
    assert [count.get("calls") for count in seen["counts"]] == [1, 2, 1, None, 3]


def test_an_exception_becomes_an_error_reply(seen):
    assert seen["counts"][3]["code"] == 2
    assert "told to fail" in seen["counts"][3]["reason"]


def test_a_message_without_a_handler_gets_an_error_reply(seen):
    (reply,) = seen["unregistered"]
    assert reply["code"] == 2
    assert "evaluate" in reply["reason"]


def test_no_messages_give_no_replies(seen):
    assert seen["nothing"] == []


def test_a_reply_names_its_message(seen):
    assert seen["reply"] == {
        "to": True,
        "from": seen["nodes"][1],
        "group": "probe",
        "type": "query",
    }


def test_a_reply_can_be_pulled_once(seen):
    assert [reply["code"] for reply in seen["pulled twice"]] == [3]


def test_a_message_to_no_node_gets_no_id(seen):
    assert seen["no such node"] == []


def test_stock_fedavg_gives_the_weighted_mean(seen):
    assert seen["weights"] == [2 * (1 * 1 + 3 * 2) / 4]


def test_a_late_reply_is_left_out_and_the_node_carries_on(seen):
    assert seen["timed out"] == []
    assert seen["afterwards"][0]["calls"] == 4


def test_a_message_past_its_time_to_live_gets_an_error_reply(seen):
    assert [reply["code"] for reply in seen["expired"]] == [3]
