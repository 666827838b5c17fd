"""Killed runs, full disks and damaged folders."""

import hashlib
import json
import multiprocessing
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

from fl_app import journal
from fl_app.errors import ConfigError, UserError
from fl_app.run_folder import read_run
from simulation import simulate

STATEFUL = (
    "num-supernodes=8 fraction-train=0.5 task.model=logistic evaluate-every=3 "
    "strategy.name=scaffold server.optimizer=adam"
)
PRIVATE = "num-supernodes=4 task.model=logistic privacy.noise-multiplier=5 privacy.mode="
STORED = Path(__file__).with_name("format-1")


def outputs(folder):
    records = [record.model_dump(exclude={"seconds"}) for record in read_run(folder).records]
    summary = read_run(folder).summary.model_dump(exclude={"seconds"})
    return (folder / "model.safetensors").read_bytes(), records, summary


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def carry_on(settings, folder, **options):
    place = "resume" if (folder / "config.toml").exists() else "out"
    return simulate(settings, backend="inline", report=False, **{place: folder}, **options)


def killed(settings, folder, chance):
    """Start or resume the run in a process, and kill -9 it. False if it was over by then."""

    def child():
        # Save every few rounds, so that kills land in saves, and between them.
        journal._LEAST_INTERVAL, journal._INTERVAL_PER_SAVE = 0.02, 0
        carry_on(settings, folder, on_round=lambda _: going.set())

    context = multiprocessing.get_context("fork")  # A new interpreter would take seconds.
    going, process = context.Event(), context.Process(target=child)
    process.start()
    if chance.random() < 0.8:
        while not going.wait(0.01) and process.is_alive():
            pass
    time.sleep(chance.uniform(0, 0.08))
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


@pytest.mark.filterwarnings("ignore:.*fork")
def test_fifty_kills_lose_nothing(tmp_path):
    settings, chance, kills, runs = f"{STATEFUL} num-server-rounds=60", random.Random(0), 0, 0
    expected = outputs(carry_on(settings, tmp_path / "whole").folder)
    while kills < 50:
        folder = tmp_path / str(runs := runs + 1)
        while kills < 50 and not (folder / "summary.json").exists():
            kills += killed(settings, folder, chance)
        assert outputs(carry_on(settings, folder).folder) == expected


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("mode", ["central", "local"])
def test_no_kill_lowers_epsilon(tmp_path, mode):
    settings, chance, folder = (
        f"{PRIVATE}{mode} num-server-rounds=40",
        random.Random(1),
        tmp_path / "a",
    )
    whole, seen = carry_on(settings, tmp_path / "whole").history, {}
    for _ in range(6):
        killed(settings, folder, chance)
        for record in read_run(folder).records if (folder / "config.toml").exists() else []:
            assert record.epsilon >= max(seen.get(record.round, 0), whole[record.round - 1].epsilon)
            seen[record.round] = record.epsilon
    result = carry_on(settings, folder)
    assert [record.round for record in result.history] == list(range(1, 41))
    assert result.summary.epsilon >= max(whole[-1].epsilon, *seen.values())


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    settings = "num-supernodes=4 num-server-rounds=30 task.model=logistic server.momentum=0.5"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(record):
        if record.round == 10:  # From here on, the kernel refuses to make a file any longer.
            room = (tmp_path / "run" / "metrics.jsonl").stat().st_size + 100
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))

    try:
        with pytest.raises(OSError, match=r"metrics\.jsonl"):
            carry_on(settings, tmp_path / "run", on_round=fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = carry_on(settings, tmp_path / "run").folder
    assert outputs(resumed) == outputs(carry_on(settings, tmp_path / "whole").folder)


def test_a_truncated_checkpoint_is_named_and_the_advice_works(run):
    folder = run(STATEFUL, "num-server-rounds=6").folder
    expected, checkpoint = outputs(folder), folder / "checkpoint.safetensors"
    whole = checkpoint.read_bytes()
    for length in (0, 5, 100, len(whole) - 1):
        checkpoint.write_bytes(whole[:length])
        before = contents(folder)
        with pytest.raises(UserError, match=r"checkpoint\.safetensors is truncated"):
            run(resume=folder)
        assert contents(folder) == before
    checkpoint.unlink()
    assert outputs(run(resume=folder).folder) == expected


def test_other_settings_and_a_second_run_are_refused_and_change_nothing(run):
    folder = run("num-server-rounds=1 train.epochs=2").folder
    before = contents(folder)
    with pytest.raises(ConfigError, match=r"train\.epochs = 3: the run in .* has 2"):
        run("train.epochs=3", resume=folder)
    with pytest.raises(UserError, match="is not empty"):
        run(out=folder)
    with pytest.raises(UserError, match="is not a run folder"):
        run(resume=folder.parent)
    assert contents(folder) == before


def test_an_edited_config_is_refused_but_a_time_limit_may_change(run):
    folder = run("num-server-rounds=2 privacy.mode=central privacy.epsilon=1").folder
    assert run("round-timeout=5", resume=folder).task.config.round_timeout == 5
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("fraction-train = 1.0", "fraction-train = 0.3"))
    with pytest.raises(ConfigError, match=r"fraction-train = 0\.3: the run in .* has 1\.0"):
        run(resume=folder)


def test_a_private_run_without_its_checkpoint_keeps_its_model(run):
    folder = run("num-server-rounds=2 privacy.mode=central privacy.epsilon=1").folder
    (folder / "checkpoint.safetensors").unlink()
    before = contents(folder)
    with pytest.raises(UserError, match="cannot start again"):
        run(resume=folder)
    assert contents(folder) == before


@pytest.mark.parametrize("place", ["out", "resume"])
def test_a_folder_in_use_is_refused(run, tmp_path, place):
    def intrude(_):
        with pytest.raises(UserError, match="in use by another run"):
            run(**{place: tmp_path / "run"})

    result = run("num-server-rounds=2", out=tmp_path / "run", on_round=intrude)
    assert [record.round for record in result.history] == [1, 2]


def test_an_interrupted_run_keeps_its_model_and_carries_on(run, tmp_path):
    def interrupt(record):
        if record.round == 3:
            raise KeyboardInterrupt

    settings = "num-server-rounds=6 strategy.name=centered-clipping strategy.mixing=bucketing"
    with pytest.raises(KeyboardInterrupt):
        run(settings, out=tmp_path / "run", on_round=interrupt)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["status"], summary["rounds"]) == ("interrupted", 3)
    assert outputs(run(resume=tmp_path / "run").folder) == outputs(run(settings).folder)


def test_a_hanging_model_is_reported_with_its_line(run, scalar):
    run(scalar("OwnStep", [1]), "num-server-rounds=1")  # Torch's first step imports for seconds.
    with pytest.raises(UserError, match=r"training did not end in time, at scalar_tasks\.py:\d+"):
        run(scalar("OwnStep", [14]), "round-timeout=0.2")


@pytest.mark.parametrize("name", ["scaffold", "local"])
def test_a_stored_run_of_format_1_opens_and_carries_on(run, tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    stored = read_run(folder)
    assert [record.round for record in stored.records] == [1, 2]
    resumed, afresh = run(resume=folder, report=True), run(str(folder / "config.toml"))
    assert resumed.history[:2] == stored.records
    assert resumed.summary.epsilon == pytest.approx(afresh.summary.epsilon)
    assert resumed.summary.rounds == afresh.summary.rounds
    if name != "local":  # Another release may draw other noise from the same seed.
        assert resumed.summary.loss == pytest.approx(afresh.summary.loss, rel=1e-3)
    assert (folder / "report.html").is_file()
