"""The randomness that privacy rests on."""

import math
import secrets
from dataclasses import dataclass

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from strategies import randomness

_KEY_BYTES = 16
_SLACK = 16  # The cipher may ask for a block more room than it fills.
# So many numbers stay in the cache, and hide the cost of the calls that make them.
_TILE = 1 << 16
# Above this, a uniform number made of 63 bits still has 43 significant ones.
_SMALLEST_UNIFORM = 2.0**-20


class Stream:
    """Numbers from AES in counter mode. A key serves one stream, so the nonce can be fixed."""

    def __init__(self, key: bytes) -> None:
        # GCM encrypts in counter mode, and OpenSSL runs it twice as fast as plain CTR. It raises
        # before its counter would repeat, after 2³³ numbers.
        self._cipher = Cipher(algorithms.AES(key), modes.GCM(bytes(12))).encryptor()

    def integers(self, count: int) -> NDArray[np.int64]:
        """Uniform over all of int64."""
        room = np.empty(8 * count + _SLACK, np.uint8)
        self._cipher.update_into(bytes(8 * count), room.data)
        return room[:-_SLACK].view("<i8")

    def exponentials(self, count: int, mean: float) -> NDArray[np.float64]:
        """Exponentially distributed, with no largest value."""
        uniform = self.integers(count).astype(np.float64)
        np.abs(uniform, out=uniform)
        uniform *= 2.0**-63
        # The tail is drawn again: past any point, an exponential is that point plus another.
        (tail,) = (uniform < _SMALLEST_UNIFORM).nonzero()
        uniform[tail] = _SMALLEST_UNIFORM
        values = np.log(uniform, out=uniform)
        values *= -mean
        if len(tail):
            values[tail] += self.exponentials(len(tail), mean)
        return values

    def normals(self, count: int) -> NDArray[np.float64]:
        """Standard Gaussians: points at a Rayleigh radius and a uniform angle (Box and Muller)."""
        pairs = (count + 1) // 2
        radius = self.exponentials(pairs, 2)
        np.sqrt(radius, out=radius)
        # With t the tangent of half the angle, the cosine is 2/(1 + t²) − 1 and the sine is
        # 2t/(1 + t²). NumPy vectorises the tangent in float64, and neither of those.
        x, y = points = np.empty((2, pairs))
        y[:] = self.integers(pairs)
        y *= math.pi * 2.0**-64
        np.tan(y, out=y)
        np.square(y, out=x)
        x += 1
        np.divide(radius, x, out=x)
        x *= 2
        y *= x
        x -= radius
        return points.reshape(-1)[:count]


@dataclass(frozen=True)
class Noise:
    """AES in counter mode, keyed afresh by the operating system for each draw.

    No key is kept, so there is nothing to save, leak or share between forked processes. With a
    `seed`, draws follow from it and from their `key`: reproducible, and not private.
    """

    seed: int | None = None

    def stream(self, *key: object) -> Stream:
        """A stream for one purpose."""
        if self.seed is None:
            return Stream(secrets.token_bytes(_KEY_BYTES))
        return Stream(randomness.integer("noise", self.seed, *key).to_bytes(_KEY_BYTES))

    def add(self, vector: Tensor, deviation: float, *key: object) -> None:
        """Add Gaussian noise to a flat `vector`, in place.

        The sum is made in float64 and then rounded, which for float32 drops the low bits where
        floating-point noise is known to leak.
        """
        stream = self.stream(*key)
        for tile in vector.split(_TILE):
            noise = torch.from_numpy(stream.normals(tile.numel())).to(vector.device)
            tile.copy_(tile.double().add_(noise, alpha=deviation))

    def poisson_sample(self, size: int, rate: float, *key: object) -> list[int]:
        """Each of `range(size)` independently with chance `rate`. The cost follows the result."""
        if rate in (0, 1):
            return list(range(size if rate else 0))
        # The gaps between those chosen are geometric, which is an exponential rounded down.
        stream, places = self.stream(*key), np.array([-1.0])
        while places[-1] < size:
            count = math.ceil((size - places[-1]) * rate) + 16
            gaps = np.floor(stream.exponentials(count, -1 / math.log1p(-rate))) + 1
            places = np.concatenate([places, places[-1] + gaps.cumsum()])
        chosen: list[int] = places[places < size][1:].astype(np.int64).tolist()
        return chosen
