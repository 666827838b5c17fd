import io
import zipfile

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from deploy.bundle import Bundle, Signed
from fl_app import user_code
from fl_app.config import anchored, load_config, updated
from fl_app.errors import ConfigError
from fl_app.messaging.refusal import Refusal

KEY = Ed25519PrivateKey.generate()
FILES = {
    "task.py": "from . import deploy\nfrom .nets.small import WIDTH\nANSWER = deploy.N * WIDTH\n",
    "deploy.py": "N = 6\n",
    "nets/__init__.py": "",
    "nets/small.py": "from ..sizes import WIDTH\n",
    "sizes.py": "WIDTH = 7\n",
    "schema.toml": "format = 1\nlabel = 'y'\n[columns]\nx = {}\ny = {}\n",
    "passwords.py": "SECRET = 'hunter2'\n",
    "patients.csv": "y\n1\n",
    "runs/old/summary.json": "{}",
}


@pytest.fixture
def config(tmp_path):
    for name, text in FILES.items():
        (path := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    settings = {"task.name": "task.py:ANSWER", "task.schema": "schema.toml", "task.data": "."}
    return anchored(load_config(settings), tmp_path / "project")


def test_only_imported_code_and_the_schema_are_shipped(config):
    names = zipfile.ZipFile(io.BytesIO(Bundle.build(config, KEY).content)).namelist()
    code = {"task.py", "deploy.py", "nets/__init__.py", "nets/small.py", "sizes.py"}
    ours = {"pyproject.toml", "fl_app_bundle.py", ".info/CONTENT"}
    assert set(names) == {f"code-0/{name}" for name in code} | {"schema.toml"} | ours


def test_a_table_in_the_schemas_place_is_not_shipped(config, tmp_path):
    with pytest.raises(ConfigError, match=r"patients\.csv"):
        Bundle.build(updated(config, {"task.schema": f"{tmp_path}/project/patients.csv"}), KEY)


def test_unpacked_code_runs_without_the_operators_folder(config, tmp_path):
    bundle = Bundle.build(config, KEY)
    (tmp_path / "project").rename(tmp_path / "gone")
    assert user_code.load(bundle.unpack(tmp_path / "device").task.name) == 42


def test_the_hash_follows_the_files_alone(config, tmp_path):
    def digest(config):
        return Bundle.build(config, KEY).signed.order.bundle

    first = digest(config)
    assert digest(config.model_copy(update={"seed": 5})) == first
    (tmp_path / "project" / "sizes.py").write_text("WIDTH = 8\n")
    assert digest(config) != first


def test_changed_bytes_changed_settings_and_a_strangers_signature_are_refused(config):
    bundle, public = Bundle.build(config, KEY), KEY.public_key()
    assert bundle.verify(public).config.seed == 0
    with pytest.raises(Refusal, match="changed after it was signed"):
        Bundle(bundle.content.replace(b"N = 6", b"N = 5"), bundle.signed).verify(public)
    text = bundle.signed.text.replace('"seed":0', '"seed":1')
    with pytest.raises(Refusal, match="not signed by this device's operator"):
        Bundle(bundle.content, Signed(text=text, signature=bundle.signed.signature)).verify(public)
    with pytest.raises(Refusal, match="not signed by this device's operator"):
        Bundle.build(config, Ed25519PrivateKey.generate()).verify(public)


def test_an_order_cannot_name_code_outside_its_bundle(config, tmp_path):
    bundle = Bundle.build(config, KEY)
    order = bundle.signed.order.model_copy(update={"settings": {"task.name": "../x.py:T"}})
    with pytest.raises(Refusal, match="outside its bundle"):
        Bundle(bundle.content, Signed.of(order, KEY)).unpack(tmp_path / "device")


def test_a_syntax_error_in_a_neighbour_is_found_before_anything_is_sent(config, tmp_path):
    (tmp_path / "project" / "sizes.py").write_text("\nWIDTH = = 8\n")
    with pytest.raises(ConfigError, match=r"sizes\.py, line 2"):
        Bundle.build(config, KEY)
