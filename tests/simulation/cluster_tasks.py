"""Digits, with workers that leave a trace or get into trouble."""

import ctypes
import os
import sys
import time
from pathlib import Path

from fl_app.tasks.images import Digits


class Traced(Digits):
    """It notes each worker's node and GPU, and stalls on the node named in the file `stall`."""

    def load(self):
        super().load()
        self.folder, self.driver = Path(os.environ["TRACE_FOLDER"]), os.getpid()

    def loss(self, output, target):
        if os.getpid() != self.driver:
            ray = sys.modules["ray"]
            node, stall = ray.get_runtime_context().get_node_id(), self.folder / "stall"
            (self.folder / f"{node}.node").write_text(str(ray.get_gpu_ids()))
            if stall.exists() and stall.read_text() == node:
                (self.folder / "stalled").touch()
                time.sleep(300)
        return super().loss(output, target)


class Deaf(Digits):
    """It hangs in C code, where no signal handler runs."""

    def loss(self, output, target):
        libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(lock)
        libc.pthread_mutex_lock(lock)


class Crashing(Digits):
    def loss(self, output, target):
        ctypes.string_at(0)
