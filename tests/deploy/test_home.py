import dataclasses
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cryptography import x509

from deploy.address import Address
from deploy.bundle import Bundle, Signed
from deploy.device.ledger import Ledger
from deploy.device.policy import Policy
from deploy.home import Home
from deploy.kit import Kit
from fl_app.errors import UserError

STORED = Path(__file__).parent / "format-1"


@pytest.fixture
def home(tmp_path):
    return Home.create(tmp_path / "home", Address.parse("fl.example:9000"), ["10.1.2.3"])


def test_nobody_else_can_read_a_key_or_a_kit(home, tmp_path):
    home.enroll("a", kit := tmp_path / "a.kit")
    for path in [home.path, *home.path.rglob("*"), kit]:
        assert path.stat().st_mode & 0o077 == 0, path


def test_the_server_keeps_no_private_key_of_a_device(home, tmp_path):
    home.enroll("a", tmp_path / "a.kit")
    holders = {p.name for p in home.path.rglob("*.*") if b"PRIVATE KEY" in p.read_bytes()}
    assert holders == {"ca.key", "signing.key", "server.pem"}


def test_a_second_init_leaves_the_keys_alone(home):
    before = home.server_pem.read_bytes()
    with pytest.raises(UserError, match="not empty"):
        Home.create(home.path, home.server)
    assert home.server_pem.read_bytes() == before


@pytest.mark.parametrize(
    ("server", "alias", "complaint"),
    [("a.example", "https://b", "not an address"), ("0.0.0.0", "b", "no device can call")],
)
def test_a_mistyped_init_leaves_nothing_in_the_way_of_the_next(tmp_path, server, alias, complaint):
    with pytest.raises(UserError, match=complaint):
        Home.create(tmp_path / "home", Address.parse(server), [alias])
    assert not (tmp_path / "home").exists()


@pytest.mark.parametrize("name", ["a\n[Service]\nExecStartPre=+/bin/true", "../a", "a\n"])
def test_a_kit_cannot_bring_a_name_that_enroll_would_refuse(tmp_path, name):
    dataclasses.replace(Kit.read(STORED / "clinic.kit"), name=name).write(tmp_path / "a.kit")
    with pytest.raises(UserError, match="not a device kit"):
        Kit.read(tmp_path / "a.kit")


def test_a_renewal_keeps_the_old_names_and_the_authority(home):
    home.renew(aliases=["new.example"])
    certificate = x509.load_pem_x509_certificate(home.server_pem.read_bytes())
    authority = x509.load_pem_x509_certificate(home.authority_certificate.read_bytes())
    certificate.verify_directly_issued_by(authority)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"fl.example", "new.example", "10.1.2.3"} <= {str(name.value) for name in names}


@pytest.mark.parametrize(
    ("name", "partition", "complaint"),
    [("A", None, "already enrolled"), ("b", 0, "belongs to a"), ("../b", None, "cannot name")],
)
def test_a_clashing_enrolment_is_refused(home, tmp_path, name, partition, complaint):
    home.enroll("a", tmp_path / "a.kit", 0)
    with pytest.raises(UserError, match=complaint):
        home.enroll(name, tmp_path / "other.kit", partition)
    assert len(home.enrolments()) == 1


def test_a_revoked_name_can_get_a_new_key_while_the_old_stays_revoked(home, tmp_path):
    home.enroll("a", tmp_path / "old.kit")
    home.revoke("a")
    home.enroll("a", tmp_path / "new.kit")
    assert sorted(device.revoked for device in home.enrolments()) == [False, True]


@pytest.mark.parametrize(
    ("text", "shown"),
    [("Host.example", "host.example:9092"), ("10.0.0.1:80", "10.0.0.1:80"), ("::1", "[::1]:9092")],
)
def test_addresses(text, shown):
    assert str(Address.parse(text)) == shown


@pytest.mark.parametrize("text", ["", "https://a", "a:0", "a:99999", "a b", "a:b", "me@a"])
def test_what_is_no_address(text):
    with pytest.raises(UserError, match="not an address"):
        Address.parse(text)


def test_a_kit_of_format_1_opens_and_verifies_its_operators_bundle():
    """The stored keys belong to no deployment, and nothing here looks at the date."""
    kit = Kit.read(STORED / "clinic.kit")
    assert (kit.name, str(kit.server), kit.partition) == ("clinic", "fl.example:9092", 2)
    assert kit.key.curve.name == "secp384r1"
    assert "fl-deploy" in x509.load_pem_x509_certificate(kit.authority).subject.rfc4514_string()
    order = Bundle(b"a bundle", Signed.read(STORED / "order.json")).verify(kit.operator)
    assert order.config.num_server_rounds == 7


def test_a_policy_and_a_ledger_of_format_1_open():
    assert Policy.read(STORED / "policy.json").budget == 30
    assert Ledger.read(STORED / "ledger.json").epsilon(1e-5) == pytest.approx(20.6755, abs=1e-3)


def test_a_kit_from_a_later_version_asks_for_an_upgrade(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.kit", "w") as archive:
        archive.writestr("kit.json", json.dumps({"format": 2, "new": True}))
    with pytest.raises(UserError, match=r"format 2.*upgrade"):
        Kit.read(tmp_path / "a.kit")


def test_a_kit_that_was_cut_short_is_called_damaged(tmp_path):
    (tmp_path / "a.kit").write_bytes((STORED / "clinic.kit").read_bytes()[:900])
    with pytest.raises(UserError, match="damaged"):
        Kit.read(tmp_path / "a.kit")


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("deploy.cli", {"torch", "flwr"}),
        ("deploy.runs, deploy.following, deploy.status", {"torch", "flwr"}),
        ("deploy.server.service, deploy.device.agent", {"torch"}),
    ],
)
def test_light_processes_stay_light(module, absent):
    script = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "deploy.address" in loaded
    assert not absent & set(loaded)
