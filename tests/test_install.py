"""The package as users install it: outside the checkout, with nothing but what the wheel holds."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("strategies", "fl_app", "simulation", "deploy")


def test_the_wheel_holds_every_source_file_and_runs_elsewhere(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for package in PACKAGES for path in (ROOT / package).rglob("*") if path.is_file())
    assert shipped == {str(f.relative_to(ROOT)) for f in files if "__pycache__" not in f.parts}

    script = (
        "import simulation; print(simulation.__file__); "
        "simulation.simulate('num-server-rounds=1', backend='inline', out='run')"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    assert output.decode().startswith(str(tmp_path / "site"))
    assert (tmp_path / "run" / "report.html").is_file()
