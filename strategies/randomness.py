"""Reproducible randomness, keyed by what it is for: never by arrival order or by worker.

A key is a purpose with a seed, and a round and client name where they apply. Privacy noise does
not come from here.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray


def _stream(key: tuple[object, ...], size: int) -> bytes:
    return hashlib.shake_128("\0".join(map(str, key)).encode()).digest(size)


def integer(*key: object) -> int:
    """A 56-bit number that depends on the key alone."""
    return int.from_bytes(_stream(key, 7))


def uniform(*key: object) -> float:
    """A number in [0, 1) that depends on the key alone."""
    return (integer(*key) >> 3) / 2**53


def permutation(size: int, *key: object) -> NDArray[np.int64]:
    """A shuffle of `range(size)`: the same on every machine, and cheap for a small client."""
    return np.frombuffer(_stream(key, 8 * size), "<u8").argsort()


def generator(*key: object) -> np.random.Generator:
    """A NumPy generator that depends on the key alone."""
    return np.random.default_rng(integer(*key))
