"""What a real server answers to strangers, and to devices with something wrong."""

import dataclasses
import http.client
import shutil
import ssl
import time
from base64 import b64encode
from datetime import UTC, datetime

import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_TYPES

from deploy import flower_internals as flower
from deploy import wire
from deploy.address import Address
from deploy.certificates import Authority
from deploy.device import connection as connection_module
from deploy.device.connection import FleetConnection, TurnedAway
from deploy.device.doctor import examine
from deploy.flower_internals import fleet_pb2, message_pb2
from deploy.home import Home
from deploy.kit import DeviceState, Kit
from deploy.local import free_address
from deploy.server.fleet import ENDPOINTS
from deploy.storage import write_private
from fl_app.errors import UserError
from tests.deploy.harness import Deployment, until


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("port")) as deployment:
        deployment.start_server()
        until(lambda: "listening" in deployment.log("server"))
        yield deployment


@pytest.fixture
def kit(deployment):
    return Kit.read(deployment.enroll(f"d{len(deployment.home.enrolments())}"))


@pytest.fixture
def diagnosis(tmp_path):
    def diagnose(kit):
        try:
            return list(examine(kit, DeviceState(tmp_path)))[-1]
        except UserError as error:
            return str(error)

    return diagnose


def ask(deployment, path, method="POST", headers=None):
    tls = ssl.create_default_context(cafile=deployment.home.authority_certificate)
    link = http.client.HTTPSConnection("127.0.0.1", deployment.home.server.port, context=tls)
    try:
        link.request(method, path, headers=headers or {})
        response = link.getresponse()
        return response.status, response.read().decode()
    finally:
        link.close()


def test_the_server_has_one_port(deployment):
    sockets = psutil.Process(deployment.processes["server"].pid).net_connections("all")
    listening = [tuple(s.laddr) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", deployment.home.server.port)]


def test_every_other_route_of_flower_is_refused(deployment):
    others = [route for route in PROTOBUF_REQUEST_TYPES if route[1] not in ENDPOINTS]
    assert {"/v1/control/start-run", "/v1/fleet/register-node"} <= {path for _, path in others}
    for method, path in [*others, ("GET", "/health"), ("GET", "/v1/fleet/get-run")]:
        status, text = ask(deployment, path, method)
        assert (status, "enrolled devices only" in text) == (404, True), path


def test_the_port_serves_all_of_flowers_fleet_api_but_registration():
    fleet = {path for _, path in PROTOBUF_REQUEST_TYPES if path.startswith(wire.PREFIX)}
    assert fleet ^ set(ENDPOINTS) == {f"{wire.PREFIX}{un}register-node" for un in ("", "un")}


@pytest.mark.parametrize(
    "path",
    [
        "/v1/fleet/../control/start-run",
        "/v1/fleet/%2e%2e/control/start-run",
        "/v1/fleet/get-run/../../control/start-run",
        "/v1/fleet/get-run%2f..%2f..%2fcontrol%2fstart-run",
        "//v1/fleet/get-run",
        "/v1/fleet/get-run/",
        "/v1/fleet/get-run?/v1/control/start-run",
    ],
)
def test_odd_paths_lead_nowhere(deployment, path):
    assert ask(deployment, path)[0] == 404


def test_an_unsigned_call_is_refused_before_its_body_is_read(deployment):
    for path in ENDPOINTS:
        status, text = ask(deployment, path, headers={"content-length": str(10**12)})
        assert (status, "not signed" in text) == (401, True)


def test_plain_http_gets_no_answer(deployment):
    link = http.client.HTTPConnection("127.0.0.1", deployment.home.server.port)
    link.request("POST", "/v1/fleet/get-run")
    with pytest.raises((ConnectionError, http.client.HTTPException)):
        link.getresponse()
    link.close()


def signed(kit, key):
    stamp = datetime.now(UTC).isoformat()
    return {
        flower.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(FleetConnection(kit, "a").public_key),
        flower.FLEET_HTTP_SIGNATURE_HEADER: b64encode(flower.sign_message(key, stamp.encode())),
        flower.TIMESTAMP_HEADER: stamp,
    }


def test_a_device_cannot_send_an_oversized_call(deployment, kit):
    headers = signed(kit, kit.key) | {"content-length": str(7 << 20)}
    status, text = ask(deployment, "/v1/fleet/push-object", headers=headers)
    assert (status, "at most 6 MiB" in text) == (413, True)


def test_a_devices_public_key_is_not_enough(deployment, kit):
    headers = signed(kit, ec.generate_private_key(ec.SECP384R1()))
    status, text = ask(deployment, "/v1/fleet/activate-node", headers=headers)
    assert (status, "does not match its key" in text) == (401, True)


def test_a_device_reaches_nothing_that_is_not_open_for_it(kit):
    request = message_pb2.PullObjectRequest(run_id=1, object_id="../server.pem")
    with pytest.raises(TurnedAway, match="no such request"):
        FleetConnection(kit, "a").post("pull-object", request)


def test_doctor_passes_a_good_kit_and_names_its_revocation(deployment, kit, diagnosis):
    assert "accepts this key" in diagnosis(kit)
    assert deployment.command("revoke", kit.name).returncode == 0
    until(lambda: "revoked key" in diagnosis(kit), 10)
    done = deployment.command("device", deployment.kit(kit.name))
    assert (done.returncode, "revoked key" in done.stderr) == (1, True)


def test_doctor_names_an_unknown_key(kit, diagnosis):
    stranger = dataclasses.replace(kit, key=ec.generate_private_key(ec.SECP384R1()))
    assert "unknown key" in diagnosis(stranger)


def test_doctor_names_a_foreign_authority(kit, diagnosis, tmp_path):
    Home.create(tmp_path / "other", kit.server).enroll("a", tmp_path / "a.kit")
    assert "foreign certificate authority" in diagnosis(Kit.read(tmp_path / "a.kit"))


def test_doctor_names_a_closed_port(kit, diagnosis):
    assert "cannot reach" in diagnosis(dataclasses.replace(kit, server=free_address()))


@pytest.mark.parametrize(("shift", "side"), [(120, "ahead of"), (-900, "behind")])
def test_doctor_and_status_name_a_wrong_clock(deployment, kit, diagnosis, monkeypatch, shift, side):
    clock = type("Clock", (), {"time": staticmethod(lambda: time.time() + shift)})
    monkeypatch.setattr(connection_module, "time", clock)
    assert f"s {side} the server's" in diagnosis(kit)
    until(lambda: "wrong clock" in deployment.device(kit.name).last_error, 10)


def test_doctor_names_another_release(kit, diagnosis, monkeypatch):
    monkeypatch.setattr(wire, "RELEASE", "99.0.0")
    assert "version mismatch: the device has fl-app 99.0.0" in diagnosis(kit)


def test_a_second_copy_of_a_kit_is_locked_out_and_a_restart_is_not(kit, diagnosis):
    for _ in range(2):
        FleetConnection(kit, "first").post("activate-node", fleet_pb2.ActivateNodeRequest())
    assert "locked out" in diagnosis(kit)


def test_a_renewal_mends_a_wrong_name_and_an_expiry_in_a_running_server(deployment, kit, diagnosis):
    home = deployment.home
    key, certificate = home.operator / "ca.key", home.authority_certificate
    authority = Authority.load(key.read_bytes(), certificate.read_bytes())
    write_private(home.server_pem, authority.issue(["elsewhere.example"]))
    until(lambda: "wrong certificate name" in diagnosis(kit), 10)
    write_private(home.server_pem, authority.issue(["127.0.0.1"], days=-0.5))
    until(lambda: "expired certificate" in diagnosis(kit), 10)
    assert deployment.command("renew").returncode == 0
    until(lambda: "accepts this key" in diagnosis(kit), 10)


def test_the_way_in_by_command_and_a_quiet_way_out(tmp_path):
    with Deployment(tmp_path) as deployment:
        shutil.rmtree(deployment.home.path)
        assert deployment.command("init", free_address()).returncode == 0
        assert deployment.command("enroll", "clinic").returncode == 0
        deployment.start_server()
        deployment.start_device("clinic")
        until(lambda: deployment.device("clinic").state == "online")
        assert "accepts this key" in deployment.command("doctor", "clinic.kit").stdout
        worker = deployment.child("clinic")
        for name in ("server", "clinic"):
            deployment.processes[name].terminate()
            assert deployment.processes[name].wait(60) == 0
            assert "Traceback" not in deployment.log(name)
        assert not worker.is_running()
        assert "not running" in deployment.command("status").stdout


def test_a_second_server_and_a_taken_port_are_named(deployment, tmp_path):
    assert "already running" in deployment.command("server").stderr
    Home.create(tmp_path / "home", Address("127.0.0.1", deployment.home.server.port))
    assert "cannot listen" in deployment.command("server", "--home", tmp_path / "home").stderr
