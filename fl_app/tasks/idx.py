"""Finding, fetching and reading Fashion-MNIST's IDX files."""

import gzip
import hashlib
import math
import os
import urllib.request
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fl_app.errors import UserError
from fl_app.storage import write_whole

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
MIRROR = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the unpacked bytes, which stay the same when a mirror packs them again.
SHA256 = {
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
}
_UNSIGNED_BYTES = b"\0\0\x08"
_DAMAGED = (gzip.BadGzipFile, EOFError, zlib.error)


def fashion_mnist(folder: str | None, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images and labels of `train` or `t10k`: from `folder`, Debian's package, or the web."""
    names = f"{part}-images-idx3-ubyte", f"{part}-labels-idx1-ubyte"
    paths = [_in(Path(folder).expanduser(), name) if folder else _public(name) for name in names]
    images, labels = map(read, paths)
    if labels.ndim != 1 or images.shape != (len(labels), 28, 28) or labels.max(initial=0) > 9:
        raise UserError(f"{paths[0].parent}: needs 28×28 images, and a label from 0 to 9 for each")
    return images, labels


def read(path: Path) -> NDArray[np.uint8]:
    """The array in an IDX file of bytes, which is packed if its name ends in `.gz`."""
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except _DAMAGED as error:
        raise UserError(f"{path}: damaged ({error}); fetch it again") from None
    start = 4 + 4 * int.from_bytes(data[3:4])
    shape = [int.from_bytes(data[place : place + 4]) for place in range(4, start, 4)]
    if not data.startswith(_UNSIGNED_BYTES) or len(data) != start + math.prod(shape):
        raise UserError(f"{path}: not a whole IDX file of bytes; fetch it again")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def _in(folder: Path, name: str) -> Path:
    for path in (folder / name, folder / f"{name}.gz"):
        if path.is_file():
            return path
    raise UserError(f"task.data = {folder}: there is no {name} or {name}.gz in it")


def _public(name: str) -> Path:
    if (packaged := DEBIAN / f"{name}.gz").is_file():
        return packaged
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "fl-app" / "fashion-mnist" / name
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, _download(name))
    return path


def _download(name: str) -> bytes:
    url = f"{MIRROR}/{name}.gz"
    advice = "install Debian's dataset-fashion-mnist, or set task.data to a folder of IDX files"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = gzip.decompress(response.read())
    except (OSError, *_DAMAGED) as error:
        raise UserError(f"{url} could not be fetched ({error}); {advice}") from None
    if hashlib.sha256(data).hexdigest() != SHA256[name]:
        raise UserError(f"{url} does not match its checksum; {advice}")
    return data
