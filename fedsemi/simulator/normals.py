"""Gaussian noise on a CPU, where drawing it is most of a trial.

`torch.randn` applies the Box–Muller transform to a Mersenne Twister, and waits for the twister. This applies it to
AES in counter mode, which is twice as fast and reaches further into the tails: 6.7 standard deviations, not 5.8.
"""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

# Few enough to stay in the cache, and enough that threads seldom wait for the interpreter's lock.
_PAIRS_AT_ONCE = 2**17
_ZEROS = memoryview(bytes(8 * _PAIRS_AT_ONCE))
# The cipher asks for room for one more block than it writes.
_SPARE_WORDS = 4


class Normals:
    def __init__(self, key: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()

    def fill(self, values: NDArray[np.float32]) -> None:
        """`values` is flat, and of even length."""
        for start in range(0, len(values), 2 * _PAIRS_AT_ONCE):
            part = values[start : start + 2 * _PAIRS_AT_ONCE]
            words = np.empty(len(part) + _SPARE_WORDS, np.int32)
            self._cipher.update_into(_ZEROS[: part.nbytes], words.data.cast("B"))
            box_muller(words[: len(part)].reshape(2, -1), part.reshape(2, -1))


def box_muller(words: NDArray[np.int32], pairs: NDArray[np.float32]) -> None:
    """From two rows of uniform words, which are overwritten, to two rows of independent normals."""
    pairs[:] = words
    radius, angle = words.view(np.float32)
    np.multiply(pairs[1], math.pi * 2**-31, out=angle)
    # Uniform on (0, 1], and finest near 0, where the tails come from.
    np.abs(pairs[0], out=radius)
    radius *= 2**-31
    radius += 2**-32
    np.log(radius, out=radius)
    radius *= -2
    np.sqrt(radius, out=radius)
    np.cos(angle, out=pairs[0])
    np.sin(angle, out=pairs[1])
    pairs *= radius
