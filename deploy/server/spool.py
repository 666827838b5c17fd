"""The SuperLink's object store, on disk: memory does not grow with the replies that wait."""

import shutil
from pathlib import Path

from deploy import flower_internals as flower


class Spool(flower.InMemoryObjectStore):
    """Flower's store does the counting, and each object's bytes lie in a file named by its hash.

    The ServerApp reads and writes those files itself, so a model never passes through a pipe.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(verify=False)
        self.folder = folder
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)

    def put(self, object_id: str, object_content: bytes) -> None:
        if flower.get_object_id(object_content) != object_id:
            raise ValueError(f"object {object_id} does not match its hash")
        if object_id in self and not self.holds(object_id):
            (self.folder / object_id).write_bytes(object_content)
        self.adopt(object_id)

    def adopt(self, object_id: str) -> None:
        """Count an object as there, now that its file is."""
        super().put(object_id, b"on disk")

    def holds(self, object_id: str) -> bool:
        """Whether an object's bytes have arrived."""
        return bool(super().get(object_id))

    def get(self, object_id: str) -> bytes | None:
        if self.holds(object_id):
            return (self.folder / object_id).read_bytes()
        return super().get(object_id)

    def delete(self, object_id: str) -> None:
        known = object_id in self
        super().delete(object_id)
        if known and object_id not in self:
            (self.folder / object_id).unlink(missing_ok=True)
