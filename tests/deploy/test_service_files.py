import json
import shutil
import subprocess

import pytest
import yaml

from deploy import service_files
from deploy.address import Address
from deploy.home import Home
from deploy.kit import DeviceState
from fl_app.errors import UserError


@pytest.fixture(params=["server", "device"])
def written(request, tmp_path):
    """A folder of service files, and the awkward path that they must keep as it is."""
    odd = tmp_path / 'my "data" 100% $HOME'
    home = Home.create(odd / "home", Address.parse("fl.example:443"))
    home.enroll("clinic", kit := odd / "clinic.kit")
    if request.param == "server":
        files, path = service_files.for_server(home, odd / "runs"), home.path
    else:
        files, path = service_files.for_device(kit, odd / "rows.csv", DeviceState.of(kit)), kit
    service_files.write(files, tmp_path / "service")
    return tmp_path / "service", str(path)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(written):
    (unit,) = written[0].glob("*.service")
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (done.returncode, unit.name in done.stderr) == (0, False), done.stderr
    assert r"my \"data\" 100%% $$HOME" in unit.read_text()


def test_compose_accepts_the_file(written):
    folder, path = written
    compose = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
    if not shutil.which(compose[0]) or subprocess.run([*compose, "version"]).returncode:
        pytest.skip("needs Docker Compose")
    text = subprocess.check_output([*compose, "config", "--format", "json"], cwd=folder)
    (service,) = json.loads(text)["services"].values()
    # Compose prints its result escaped again.
    assert path in [word.replace("$$", "$") for word in service["command"]]
    assert (folder / service["build"]["dockerfile"]).exists()


def test_an_edited_file_is_not_overwritten(tmp_path):
    (tmp_path / "Dockerfile").write_text("mine")
    with pytest.raises(UserError, match="already exists"):
        service_files.write({"Dockerfile": "ours"}, tmp_path)
    assert (tmp_path / "Dockerfile").read_text() == "mine"


@pytest.mark.parametrize(("port", "granted"), [(443, True), (9092, False)])
def test_the_unit_may_bind_a_low_port_only_where_it_must(tmp_path, port, granted):
    home = Home.create(tmp_path / "home", Address("fl.example", port))
    unit = service_files.for_server(home, tmp_path / "runs")["fl-deploy-server.service"]
    assert ("AmbientCapabilities=CAP_NET_BIND_SERVICE" in unit.splitlines()) == granted


def test_two_devices_on_one_host_are_two_compose_projects(tmp_path):
    home, projects = Home.create(tmp_path / "home", Address.parse("fl.example")), []
    for name in ("Ward.1", "ward-2"):
        home.enroll(name, kit := tmp_path / f"{name}.kit")
        files = service_files.for_device(kit, None, DeviceState.of(kit))
        projects.append(yaml.safe_load(files["compose.yaml"])["name"])
    assert projects == ["fl-deploy-device-ward_1", "fl-deploy-device-ward-2"]
