"""One server and three devices, as real processes, through one run after another."""

import dp_accounting
import pytest

from deploy.bundle import Bundle
from deploy.device.ledger import Ledger
from deploy.jobs import Job
from deploy.kit import DeviceState
from fl_app.config import load_config
from fl_app.run_folder import RunFolder
from tests.deploy.harness import PACED, Deployment, distance, records, simulated, summary, until

DEVICES = ("d0", "d1", "d2")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("training")) as deployment:
        deployment.start_rehearsal(3)
        yield deployment


@pytest.fixture
def deployment(running):
    yield running
    pace(running, 0)
    if Job.current(running.home):
        running.command("stop")


def pace(deployment, seconds, clients=range(3)):
    for index in clients:
        (deployment.folder / f"client-{index}.pace").write_text(str(seconds))


def state(deployment, name):
    return DeviceState.of(deployment.kit(name))


def test_devices_train_the_simulations_model_and_leave_its_folder(deployment, tmp_path):
    settings = "num-server-rounds=3 seed=4 train.batch-size=50"
    out, reference = deployment.train(settings), simulated(settings, tmp_path / "simulated")
    assert distance(out, reference) < 1e-5
    assert {path.name for path in out.iterdir()} == {path.name for path in reference.iterdir()}
    for key in ("rounds", "accuracy", "bytes_down", "bytes_up", "clients"):
        assert summary(out)[key] == pytest.approx(summary(reference)[key])
    assert len(summary(out)["client_results"]) == 3
    assert list(deployment.home.spool.iterdir()) == []
    shown = deployment.command("status").stdout
    assert "finished, round 3 of 3" in shown
    assert shown.count("online") == 3


def test_a_tampered_bundle_is_refused_before_any_of_it_is_written(deployment, tmp_path):
    config = load_config({"num-supernodes": 3})
    bundle = Bundle.build(config, deployment.home.signing_key())
    with RunFolder.create(tmp_path / "run", config):
        job = Job.reserve(deployment.home)
    job.submit(Bundle(bundle.content + b"\0", bundle.signed), tmp_path / "run")
    assert "changed after it was signed" in until(job.outcome).reason
    assert not (state(deployment, "d0").runs / bundle.signed.order.run).exists()
    assert "changed after it was signed" in deployment.device("d0").last_error


def test_an_owners_budget_holds_whatever_the_operator_submits(deployment):
    kit, folder = deployment.kit("d0"), state(deployment, "d0")
    two_rounds = dp_accounting.get_epsilon_gaussian(4 / 2 / 2**0.5, 1e-5)
    folder.ledger.unlink(missing_ok=True)
    try:
        assert deployment.command("policy", kit, "--budget", two_rounds + 0.01).returncode == 0
        done, _ = deployment.submit("quorum=1")
        assert done.returncode == 1
        assert "d0: privacy.mode = none: the device's owner requires" in done.stderr
        done, out = deployment.submit(
            "num-server-rounds=4 privacy.mode=local privacy.noise-multiplier=4"
        )
    finally:
        folder.policy.unlink()
    assert done.returncode == 0
    assert "past the device owner's lifetime budget" in done.stderr
    assert [record["voters"] for record in records(out)] == [3, 3, 2, 2]
    assert Ledger.read(folder.ledger).epsilon(1e-5) == pytest.approx(two_rounds)


@pytest.mark.parametrize(
    "setting",
    [
        "attack.name=sign-flip",
        "attack.dropouts=0.1",
        "privacy.reproducible-noise=true privacy.mode=local privacy.epsilon=1",
    ],
)
def test_settings_for_simulation_are_refused_and_nothing_is_made(deployment, setting):
    done, out = deployment.submit(setting)
    assert (done.returncode, out.exists()) == (2, False)
    assert setting.split("=")[0] in done.stderr


def test_after_each_kill_and_a_stop_the_model_is_the_unbroken_simulations(deployment, tmp_path):
    settings = (
        "num-server-rounds=30 task.model=logistic train.batch-size=2000 quorum=1 "
        "strategy.name=scaffold server.optimizer=adam"
    )
    pace(deployment, 1)
    out = deployment.train(f"{PACED} {settings}", "--detach")
    deployment.advance(2)
    deployment.child("server").kill()
    deployment.advance(2)
    before = records(out)[:4]
    deployment.kill("server")
    deployment.kill("d0")
    deployment.start_device("d0")
    deployment.start_server()
    deployment.advance(1)
    assert deployment.command("stop").returncode == 0
    assert summary(out)["status"] == "interrupted"
    pace(deployment, 0)
    done = deployment.command("resume")
    assert done.returncode == 0, done.stderr
    assert [record["round"] for record in records(out)] == list(range(1, 31))
    assert records(out)[:4] == before
    assert distance(out, simulated(settings, tmp_path / "simulated")) < 1e-4


def test_slow_and_killed_devices_miss_rounds_come_back_and_are_never_undercharged(deployment):
    pace(deployment, 0.2)
    out = deployment.train(
        f"{PACED} num-server-rounds=100000 task.model=logistic train.batch-size=2000 "
        "round-timeout=3 privacy.mode=local privacy.noise-multiplier=50",
        "--detach",
    )

    def voters(count):
        until(lambda: records(out)[-1]["voters"] == count)

    deployment.advance(1)
    voters(3)
    # Its next worker takes longer to start than a request that nobody wants is given.
    pace(deployment, 7, ["1-loading"])
    pace(deployment, 1000, [1])
    until(lambda: "round-timeout" in deployment.device("d1").last_error)
    voters(2)
    pace(deployment, 0.2)
    voters(3)
    pace(deployment, 0, ["1-loading"])
    deployment.child("d2").kill()
    voters(2)
    voters(3)
    assert deployment.command("stop").returncode == 0
    run = deployment.job.bundle().signed.order.run
    spent = [Ledger.read(state(deployment, name).ledger).epsilon(1e-5, run) for name in DEVICES]
    assert 0 < max(spent) <= summary(out)["epsilon"] * (1 + 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "least"),
    [
        ("strategy.name=fedavg", 0.7),
        ("strategy.name=trimmed-mean", 0.7),
        ("privacy.mode=central privacy.epsilon=8", 0),
        ("privacy.mode=central privacy.noise-multiplier=0.01 privacy.clip=3", 0.6),
        ("privacy.mode=local privacy.epsilon=8", 0),
        ("privacy.mode=local privacy.noise-multiplier=0.005 privacy.clip=3", 0.6),
        ("privacy.mode=record privacy.epsilon=8 train.learning-rate=0.5", 0.6),
    ],
)
def test_fashion_mnist(deployment, tmp_path, settings, least):
    settings += " task.name=fashion-mnist task.model=logistic task.partition=iid"
    settings += " num-server-rounds=3 train.batch-size=100"
    out = deployment.train(settings)
    result = summary(out)
    print(settings, result["accuracy"], result["epsilon"])
    assert (result["rounds"], result["skipped_rounds"]) == (3, 0)
    assert result["accuracy"] >= least
    if "privacy" not in settings:
        print(gap := distance(out, simulated(settings, tmp_path / "simulated")))
        assert gap < 1e-5
    elif "epsilon" in settings:
        assert 7.9 < result["epsilon"] <= 8


@pytest.mark.slow
def test_shipped_code_runs_once_its_owner_approves_the_hash(deployment):
    kit, folder = deployment.kit("d0"), state(deployment, "d0")
    try:
        deployment.command("policy", kit, "--approved-only")
        done, out = deployment.submit(f"{PACED} num-server-rounds=1 quorum=1")
        (offered,) = folder.offered.iterdir()
        assert (done.returncode, f"--approve {offered.stem}" in done.stderr) == (1, True)
        deployment.command("policy", kit, "--approve", offered.stem)
        assert deployment.command("resume").returncode == 0
    finally:
        folder.policy.unlink()
    assert records(out)[0]["voters"] == 3
