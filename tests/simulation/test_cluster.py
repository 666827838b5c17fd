"""Ray's workers: on this machine, and on a cluster that loses a node."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from fl_app.errors import ConfigError, UserError
from simulation.backends import open_backend
from simulation.ray_session import ray, ray_session

HERE = Path(__file__).parent
TASKS = HERE / "cluster_tasks.py"
SHORT = "num-server-rounds=4 task.partition=quantity"


def bits(result):
    return (result.folder / "model.safetensors").read_bytes()


@contextmanager
def two_nodes(gpus=0):
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, HERE / "two_nodes.py", home, str(gpus)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as cluster:
            _, address, second = next(x for x in cluster.stdout if x.startswith("cluster ")).split()
            yield {"init_args": {"address": address}}, second, cluster.stdin


def test_a_node_killed_in_mid_round_changes_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACE_FOLDER", str(tmp_path))
    settings = f"task.name={TASKS}:Traced task.partition=quantity num-server-rounds=12"
    expected = run(settings)
    with two_nodes(gpus=1) as (config, second, orders), open_backend("ray", config) as workers:
        for _ in range(100):  # Until both workers have started.
            assert bits(run(settings, backend=workers)) == bits(expected)
            if len(list(tmp_path.glob("*.node"))) == 2:
                break
        # The nodes only claim to have GPUs, but Ray hands them out all the same.
        assert [file.read_text() for file in tmp_path.glob("*.node")] == ["[0]", "[0]"]

        def kill():
            while not (tmp_path / "stalled").exists():
                time.sleep(0.05)
            print("kill", file=orders, flush=True)

        def stall(record):
            if record.round == 2:
                (tmp_path / "stall").write_text(second)

        threading.Thread(target=kill, daemon=True).start()
        found = run(settings, backend=workers, on_round=stall)
    assert (tmp_path / "stalled").exists()
    assert bits(found) == bits(expected)
    assert [r.left_out for r in found.history] == [r.left_out for r in expected.history]


def test_a_private_ray_gives_its_workers_a_runtime_environment():
    with ray_session({"num_cpus": 1, "runtime_env": {"env_vars": {"GREETING": "hello"}}}):
        greeting = ray.remote(lambda: os.environ["GREETING"])
        assert ray.get(greeting.remote(), timeout=60) == "hello"


@pytest.fixture(scope="class")
def local_ray():
    with ray_session({"num_cpus": 2}):
        yield


@pytest.mark.usefixtures("local_ray")
class TestOnThisMachine:
    def test_the_number_of_workers_changes_no_bit(self, run):
        variants = ["task.model=cnn", "strategy.name=median", "train.trainer=per-client"]
        expected = [run(SHORT, variant) for variant in variants]
        for cpus in (1, 2):
            with open_backend("ray", {"client_resources": {"num_cpus": cpus}}) as workers:
                for variant, inline in zip(variants, expected, strict=True):
                    found = run(SHORT, variant, backend=workers)
                    assert bits(found) == bits(inline)
                    assert found.summary.loss == inline.summary.loss

    def test_batched_and_per_client_rounds_agree(self, run):
        batched, reference = (
            run("num-server-rounds=1 task.model=cnn", f"train.trainer={name}").model.state_dict()
            for name in ("cohort", "per-client")
        )
        torch.testing.assert_close(batched, reference, rtol=0, atol=1e-6)

    def test_a_stranger_without_the_token_is_refused(self):
        address = ray.get_runtime_context().gcs_address
        ask = f"from ray._raylet import GcsClient; GcsClient({address!r}).internal_kv_keys(b'')"
        own = os.environ | {"RAY_py_gcs_connect_timeout_s": "2"}
        stranger = own | {"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""}
        for environment, admitted in [(own, True), (stranger, False)]:
            done = subprocess.run([sys.executable, "-c", ask], env=environment, capture_output=True)
            assert (done.returncode == 0) == admitted

    def test_workers_that_fit_no_node_are_refused(self, run):
        with pytest.raises(ConfigError, match="asks for 3 CPUs"):
            run(backend="ray", backend_config={"client_resources": {"num_cpus": 3}})

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("task", "cause"), [("Deaf", "in time"), ("Crashing", "Segmentation fault")]
    )
    def test_trouble_in_c_code_is_placed(self, run, task, cause):
        with pytest.raises(UserError, match=rf"{cause}, at cluster_tasks.py:\d+"):
            run(f"task.name={TASKS}:{task} round-timeout=3", backend="ray")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"client_resources": {"num_cpus": 0}}, "num_cpus = 0"),
        ({"client_resources": {"num_gpus": "one"}}, "num_gpus = 'one'"),
        ({"init_args": {"num_cpu": 1}}, "num_cpu"),
        ({"init_args": {"num_cpus": "two"}}, "init_args"),
    ],
)
def test_a_bad_backend_config_is_named(run, config, message):
    with pytest.raises(ConfigError, match=message):
        run(backend="ray", backend_config=config)
