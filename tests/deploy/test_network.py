"""A server and devices on hosts of their own, which are network namespaces. It needs root."""

import dataclasses
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import dp_accounting
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from deploy.address import Address
from deploy.bundle import Bundle
from deploy.device.ledger import Ledger
from deploy.home import Home
from deploy.jobs import Job
from deploy.kit import DeviceState, Kit
from fl_app.config import load_config
from fl_app.run_folder import RunFolder
from tests.deploy.harness import PACED, Deployment, records, summary, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.geteuid() or not shutil.which("nft"), reason="needs root and nftables"),
]
DEVICES = ("d0", "d1", "d2")
SERVER = Address("10.77.0.1", 9092)


def ip(*words, **options):
    return subprocess.run(["ip", *words], check=True, text=True, capture_output=True, **options)


@pytest.fixture
def deployment(tmp_path):
    """Each host is wired to a bridge on the server's, and to nothing else."""
    hosts = {name: f"fl-{os.getpid()}-{name}" for name in ("server", *DEVICES)}
    hub = hosts["server"]
    try:
        for host in hosts.values():
            ip("netns", "add", host)
            ip("-n", host, "link", "set", "lo", "up")
        ip("-n", hub, "link", "add", "hub", "up", "type", "bridge")
        ip("-n", hub, "address", "add", f"{SERVER.host}/24", "dev", "hub")
        for number, name in enumerate(DEVICES, 2):
            peer = ("peer", "name", "eth0", "netns", hosts[name])
            ip("-n", hub, "link", "add", name, "up", "master", "hub", "type", "veth", *peer)
            ip("-n", hosts[name], "address", "add", f"10.77.0.{number}/24", "dev", "eth0")
            ip("-n", hosts[name], "link", "set", "eth0", "up")
        with Deployment(tmp_path, SERVER, hosts) as deployment:
            yield deployment
    finally:
        for host in hosts.values():
            subprocess.run(["ip", "netns", "delete", host])


@contextmanager
def losing(deployment, name, percent):
    """Drop a share of the packets between a device and the server, each way, as they arrive."""
    device = f"10.77.0.{DEVICES.index(name) + 2}"
    chance = f"numgen random mod 100 < {percent}" if percent < 100 else ""
    ends = {deployment.hosts[name]: SERVER.host, deployment.hosts["server"]: device}
    for host, source in ends.items():
        chain = f"type filter hook input priority 0; ip saddr {source} {chance} counter drop;"
        rules = f"table ip loss {{\n chain input {{ {chain} }}\n}}\n"
        ip("netns", "exec", host, "nft", "-f", "-", input=rules)
    yield
    for host in ends:
        assert "packets 0 " not in ip("netns", "exec", host, "nft", "list", "ruleset").stdout
        ip("netns", "exec", host, "nft", "delete", "table", "ip", "loss")


def test_a_run_survives_every_fault_with_no_round_lost_and_no_epsilon_forgotten(deployment):
    rounds, multiplier = 150, 40
    deployment.start_rehearsal(3)

    def pace(seconds, clients=range(3)):
        for index in clients:
            (deployment.folder / f"client-{index}.pace").write_text(str(seconds))

    pace(1)
    out = deployment.train(
        f"{PACED} num-server-rounds={rounds} task.model=logistic train.batch-size=2000 "
        f"round-timeout=10 server.optimizer=adam privacy.mode=local "
        f"privacy.noise-multiplier={multiplier}",
        "--detach",
    )
    finished, started = [], time.monotonic()

    def then(what, voters):
        """Wait for a new round with so many voters, and check that the earlier ones stand."""
        nonlocal finished
        deployment.advance(1)
        until(lambda: records(out)[-1]["voters"] == voters, 180)
        saved = deployment.job.progress().round
        assert records(out)[: len(finished)] == finished
        finished = records(out)[:saved]
        print(f"{time.monotonic() - started:5.0f} s, round {saved}, {voters} voters: {what}")

    then("started", 3)
    deployment.kill("d0")
    then("a device killed", 2)
    deployment.start_device("d0")
    then("the device restarted", 3)
    deployment.child("d1").kill()
    then("a worker killed", 2)
    then("the worker replaced", 3)
    deployment.child("server").kill()
    deployment.advance(1)
    then("the ServerApp killed", 3)
    deployment.kill("server")
    deployment.start_server()
    then("the SuperLink killed and restarted", 3)
    with losing(deployment, "d2", 100):
        then("a partition", 2)
        until(lambda: deployment.device("d2").state == "offline")
    then("the partition healed", 3)
    with losing(deployment, "d2", 20):
        first = len(records(out))
        deployment.advance(10, 300)
        lossy = [record["voters"] for record in records(out)[first:]]
        print("voters under 20% loss:", lossy)
        assert 3 in lossy
    then("the loss ended", 3)
    pace(1000, [0])
    then("a slow device", 2)
    pace(1)
    then("the slow device recovered", 3)
    pace(0)
    assert deployment.command("resume").returncode == 0

    assert [record["round"] for record in records(out)] == list(range(1, rounds + 1))
    assert records(out)[: len(finished)] == finished
    assert summary(out)["skipped_rounds"] == 0
    ledgers = [Ledger.read(DeviceState.of(deployment.kit(name)).ledger) for name in DEVICES]
    releases = [ledger.spends[0].steps for ledger in ledgers]
    assert sum(releases) >= sum(record["voters"] for record in records(out))
    true = dp_accounting.get_epsilon_gaussian(multiplier / 2 / max(releases) ** 0.5, 1e-5)
    print(f"devices released {releases}: ε = {true:.4f}; reported {summary(out)['epsilon']:.4f}")
    assert summary(out)["epsilon"] >= true - 1e-9


ADMINISTER = """
import ssl, sys, httpx
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES
client = httpx.Client(verify=ssl.create_default_context(cafile=sys.argv[2]), trust_env=False)
for method, path in PROTOBUF_REQUEST_TYPES:
    if path.endswith(("/register-node", "/start-run", "/acquire-task", "/claim-task")):
        answer = client.request(method, f"https://{sys.argv[1]}{path}")
        print(path, answer.status_code, answer.json()["detail"])
"""


def test_what_another_host_is_refused(deployment, tmp_path):
    home, good = deployment.home, deployment.enroll("d0")
    deployment.start_server()
    deployment.start_device("d0")
    until(lambda: deployment.device("d0").state == "online")

    script = [sys.executable, "-c", ADMINISTER, str(SERVER), home.authority_certificate]
    answers = ip("netns", "exec", deployment.hosts["d1"], *script).stdout
    print(answers)
    assert all(word in answers for word in ("register-node", "start-run", "-task"))
    assert all(" 404 refused: " in line for line in answers.splitlines())

    stranger = dataclasses.replace(Kit.read(good), key=ec.generate_private_key(ec.SECP384R1()))
    stranger.write(deployment.kit("unknown"))
    deployment.enroll("revoked")
    home.revoke("revoked")
    Home.create(tmp_path / "other", SERVER).enroll("foreign", deployment.kit("foreign"))
    for name in ("unknown", "revoked", "foreign"):
        for command in ("doctor", "device"):
            done = deployment.command(command, deployment.kit(name), host="d1")
            assert (done.returncode, done.stderr.split()[:2]) == (1, ["error:", name])
        print(done.stderr)

    bundle = Bundle.build(config := load_config({}), home.signing_key())
    with RunFolder.create(tmp_path / "run", config):
        job = Job.reserve(home)
    job.submit(Bundle(bundle.content + b"\0", bundle.signed), tmp_path / "run")
    print(reason := until(job.outcome).reason)
    assert "changed after it was signed" in reason
