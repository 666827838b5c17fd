import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# For this process and all that it starts, before torch or Flower is imported.
os.environ |= {
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "OMP_NUM_THREADS": "1",
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture
def run(tmp_path):
    """Simulate in this process, from `key=value` strings, into a new folder."""
    from fl_app.config import read_settings
    from fl_app.run_folder import new_folder
    from simulation import simulate

    def run(*texts, **options):
        if "resume" not in options:
            options.setdefault("out", new_folder(tmp_path / "runs"))
        return simulate(read_settings(texts), **{"backend": "inline", "report": False} | options)

    return run


@pytest.fixture
def scalar(tmp_path):
    """The settings of a task in `tests/scalar_tasks.py`, whose clients hold the given numbers."""
    import json

    def scalar(name, *clients):
        file = tmp_path / f"numbers-{len(list(tmp_path.glob('numbers-*')))}.json"
        file.write_text(json.dumps(clients))
        return f"task.name={Path(__file__).with_name('scalar_tasks.py')}:{name} task.data={file}"

    return scalar
