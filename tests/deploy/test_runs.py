import pytest

from deploy import runs
from deploy.address import Address
from deploy.home import Home
from deploy.jobs import Job, Outcome, Progress
from deploy.storage import exclusive
from fl_app.config import load_config


@pytest.mark.parametrize(
    ("state", "reached", "reopened"),
    [("finished", 3, False), ("finished", 2, True), ("failed", 3, True), ("stopped", 1, True)],
)
def test_resume_reopens_every_run_but_a_complete_one(tmp_path, state, reached, reopened):
    home = Home.create(tmp_path / "home", Address.parse("127.0.0.1"))
    home.enroll("a", tmp_path / "a.kit")
    with exclusive(home.server_lock, "taken"):
        job = runs.submit(home, load_config({"num-server-rounds": 3}), tmp_path / "run")
        job.report(Progress(round=reached))
        job.end(Outcome(state=state))
        assert runs.resume(home, None) == job
    assert Job.current(home) == (job if reopened else None)
