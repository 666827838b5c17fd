"""What a run ships: a Flower app bundle with the user's code, and the operator's signature."""

import hashlib
import io
import secrets
import shutil
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated, Self

import tomli_w
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ed25519
from pydantic import Field

from deploy.storage import Stored
from deploy.user_files import modules_of
from deploy.wire import RELEASE
from fl_app import user_code
from fl_app.config import RunConfig, Settings, anchored, load_config, to_settings, updated
from fl_app.config.loading import CODE_KEYS
from fl_app.config.schema import is_user_code
from fl_app.errors import ConfigError
from fl_app.messaging.refusal import Refusal
from fl_app.tables.schema import read_schema

MAX_BYTES = 10 << 20
"""Flower's own limit on a bundle."""
PUBLISHER, NAME = "fl-app", "bundle"

# Only a stock SuperNode imports this file; our agent calls the installed app.
_ENTRY = """from pathlib import Path

from fl_app.client_app import build

app = build(Path(__file__).parent)
"""
_SIGNED_AS = b"fl-deploy run, format 1\0"


class Order(Stored):
    """What the operator signs: one run, with its settings and the hash of its bundle."""

    run: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]
    bundle: str
    settings: Settings
    """The run config. Code and schema are named by their places in the bundle."""

    @property
    def config(self) -> RunConfig:
        """The settings, validated."""
        return load_config(self.settings)


class Signed(Stored):
    """An order, as the very text that was signed."""

    text: str
    signature: str

    @property
    def order(self) -> Order:
        """The order, unchecked."""
        return Order.parse(self.text.encode(), "the run's order")

    @classmethod
    def of(cls, order: Order, key: ed25519.Ed25519PrivateKey) -> Self:
        """Sign an order."""
        text = order.model_dump_json()
        return cls(text=text, signature=key.sign(_SIGNED_AS + text.encode()).hex())


@dataclass(frozen=True)
class Bundle:
    """A bundle's bytes, with the signed order that names them."""

    content: bytes
    signed: Signed

    @classmethod
    def build(cls, config: RunConfig, key: ed25519.Ed25519PrivateKey) -> Self:
        """Pack and sign an anchored config. The same files always give the same bundle hash."""
        files, places = _gather(config)
        content = _pack(files)
        settings = to_settings(updated(config, places))
        order = Order(run=secrets.token_hex(16), bundle=digest(content), settings=settings)
        return cls(content, Signed.of(order, key))

    def verify(self, operator: ed25519.Ed25519PublicKey) -> Order:
        """The order, if the operator signed it and these are the bytes that it names."""
        try:
            signature = bytes.fromhex(self.signed.signature)
            operator.verify(signature, _SIGNED_AS + self.signed.text.encode())
        except (InvalidSignature, ValueError):
            raise Refusal(
                "the run is not signed by this device's operator, or was changed after signing"
            ) from None
        order = self.signed.order
        if digest(self.content) != order.bundle:
            raise Refusal("the bundle was changed after it was signed: its hash does not match")
        return order

    def unpack(self, folder: Path) -> RunConfig:
        """Write the files afresh into `folder`, and return the config that points at them."""
        config = self.signed.order.config
        for place in [*user_code.references(config), config.task.schema_file or ""]:
            if place.startswith(("/", "~")) or ".." in PurePosixPath(place).parts:
                raise Refusal(f"the run names {place}, which lies outside its bundle")
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            archive.extractall(draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
        return anchored(config, folder)


def digest(content: bytes) -> str:
    """The hash by which Flower, and a device's owner, know a bundle."""
    return hashlib.sha256(content).hexdigest()


def _gather(config: RunConfig) -> tuple[dict[str, Path], Settings]:
    """The files by their places in the bundle, and the settings that point there."""
    settings = to_settings(config)
    files: dict[str, Path] = {}
    places: Settings = {}
    folders: dict[Path, str] = {}
    for key in CODE_KEYS:
        if not is_user_code(reference := str(settings[key])):
            continue
        file, _, name = reference.rpartition(":")
        entry = _existing(key, file)
        # With its hyphen, the folder cannot hide a package where Flower puts a bundle on the path.
        folder = folders.setdefault(entry.parent, f"code-{len(folders)}")
        files |= {f"{folder}/{path.relative_to(entry.parent)}": path for path in modules_of(entry)}
        places[key] = f"{folder}/{entry.name}:{name}"
    if config.task.schema_file:
        schema = _existing("task.schema", config.task.schema_file)
        read_schema(schema)  # A slip of the path must not ship a table or a key.
        places["task.schema"] = place = "schema.toml"
        files[place] = schema
    if sum(path.stat().st_size for path in files.values()) > MAX_BYTES:
        raise ConfigError(f"the run's code and schema are over {MAX_BYTES >> 20} MiB")
    return files, places


def _existing(key: str, file: str) -> Path:
    if not Path(file).is_file():
        raise ConfigError(f"{key}: there is no file {file}")
    return Path(file).resolve()


def _pack(files: dict[str, Path]) -> bytes:
    app = {
        "publisher": PUBLISHER,
        "components": {"serverapp": "fl_app.server_app:app", "clientapp": "fl_app_bundle:app"},
        # Flower refuses a run's key that the bundle does not list.
        "config": dict.fromkeys(to_settings(RunConfig()), ""),
    }
    project = {"project": {"name": NAME, "version": RELEASE}, "tool": {"flwr": {"app": app}}}
    members = {
        "pyproject.toml": tomli_w.dumps(project).encode(),
        "fl_app_bundle.py": _ENTRY.encode(),
        **{place: files[place].read_bytes() for place in sorted(files)},
    }
    listing = [f"{name},{digest(data)},{8 * len(data)}" for name, data in members.items()]
    members[".info/CONTENT"] = "\n".join(listing).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return buffer.getvalue()
