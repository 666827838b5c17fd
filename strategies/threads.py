"""Spreading pieces of array work over the cores."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
# Every piece holds the interpreter's lock for part of its time, and a block of memory throughout.
_MOST_THREADS = 8


def in_parallel(function: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
    """Map over the pieces on several cores. The pieces fix the result; the cores do not."""
    threads = torch.get_num_threads()
    # One thread a piece, in torch and in NumPy's BLAS: nested pools fight over the cores.
    with _libraries().limit(limits=1, user_api="blas"):
        if len(pieces) <= 1:
            return list(map(function, pieces))
        # The mode belongs to a thread, and tensors made in it can be written only in it.
        function = torch.inference_mode(torch.is_inference_mode_enabled())(function)
        try:
            with ThreadPoolExecutor(
                min(_CORES, _MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,)
            ) as pool:
                return list(pool.map(function, pieces))
        finally:
            torch.set_num_threads(threads)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()
