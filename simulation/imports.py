"""Importing large libraries without the garbage collector's walks over them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Collect nothing in the block, and never any object that is alive at its end.

    Collections take a quarter of torch's import, and later ones would walk all of its objects in
    mid-round. This is for our own processes, not for a caller's.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
