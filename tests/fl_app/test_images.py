import functools
import gzip
import hashlib
import struct
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from sklearn.datasets import load_digits

from fl_app import Client
from fl_app.config import load_config
from fl_app.errors import UserError
from fl_app.tasks import idx
from fl_app.tasks.catalogue import build_model, build_task

PIXELS = (np.arange(3 * 28 * 28) % 251).astype(np.uint8).reshape(3, 28, 28)
FILES = {
    "t10k-images-idx3-ubyte": struct.pack(">4I", 0x803, 3, 28, 28) + PIXELS.tobytes(),
    "t10k-labels-idx1-ubyte": struct.pack(">2I", 0x801, 3) + bytes([9, 0, 4]),
}


def test_digits_are_scikit_learns_with_none_in_both_parts():
    task = build_task(load_config({}))
    parts = task.client_data(Client("all")).train.tensors, task.server_data().tensors
    ours = np.vstack([np.c_[(x.flatten(1) * 6 + 5).round(), y] for x, y in parts])
    assert sorted(ours.tolist()) == sorted(np.c_[load_digits(return_X_y=True)].tolist())
    assert len(parts[1][1]) == 360


@pytest.mark.parametrize(("model", "size"), [("logistic", 7850), ("mlp", 199_210), ("cnn", 44_426)])
def test_models_have_the_published_sizes(model, size):
    task = build_task(load_config({"task.name": "fashion-mnist", "task.model": model}))
    assert sum(parameter.numel() for parameter in build_model(task).parameters()) == size


@pytest.mark.skipif(not idx.DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_debians_files_are_those_that_a_download_must_match():
    for name, digest in idx.SHA256.items():
        data = gzip.decompress((idx.DEBIAN / f"{name}.gz").read_bytes())
        assert hashlib.sha256(data).hexdigest() == digest
    images, labels = build_task(load_config({"task.name": "fashion-mnist"})).server_data().tensors
    assert (images.min(), images.max(), labels.bincount().tolist()) == (0, 1, [1000] * 10)


@pytest.mark.parametrize(("suffix", "pack"), [("", bytes), (".gz", gzip.compress)])
def test_a_folder_is_read_and_a_cut_file_is_named(tmp_path, suffix, pack):
    for name, data in FILES.items():
        (tmp_path / f"{name}{suffix}").write_bytes(pack(data))
    images, labels = idx.fashion_mnist(str(tmp_path), "t10k")
    assert np.array_equal(images, PIXELS)
    assert labels.tolist() == [9, 0, 4]
    (tmp_path / f"{name}{suffix}").write_bytes(pack(data)[:-1])
    with pytest.raises(UserError, match=f"{name}.*fetch it again"):
        idx.fashion_mnist(str(tmp_path), "t10k")


def test_a_download_is_checked_and_then_kept(tmp_path, monkeypatch):
    for name, data in FILES.items():
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(data))
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(idx, "MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(idx, "DEBIAN", tmp_path / "absent")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(UserError, match="does not match its checksum"):
            idx.fashion_mnist(None, "t10k")
        for name, data in FILES.items():
            monkeypatch.setitem(idx.SHA256, name, hashlib.sha256(data).hexdigest())
        idx.fashion_mnist(None, "t10k")
        server.shutdown()
    assert np.array_equal(idx.fashion_mnist(None, "t10k")[0], PIXELS)
