"""Random seeds, and their expansion with AES-256 in counter mode."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from securefed.errors import ProtocolError
from securefed.integers import Integers, add_words

SEED_BYTES = 32
_ZEROS = memoryview(bytes(1 << 18))


def new_seed() -> bytes:
    return os.urandom(SEED_BYTES)


class Stream:
    """The key stream of one seed. A seed is used for one purpose only, so the counter starts at 0."""

    def __init__(self, seed: bytes) -> None:
        if len(seed) != SEED_BYTES:
            raise ProtocolError(f"expected a seed of {SEED_BYTES} bytes but got {len(seed)}")
        self._cipher = Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor()

    def read(self, size: int) -> NDArray[np.uint8]:
        output = np.empty(size + 15, np.uint8)  # update_into asks for room for one more block
        for start in range(0, size, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: size - start], output.data[start:])
        return output[:size]

    def below(self, limits: Sequence[int], length: int) -> NDArray[np.uint32]:
        """Draw a row of integers that are uniform below each limit. Rejection, unlike reduction, leaves no bias."""
        drawn, bounds = self.read(4 * len(limits) * length).view("<u4").reshape(len(limits), length), np.array(limits)
        while (drawn.max(axis=1, initial=0) >= bounds).any():
            rejected = drawn >= bounds[:, None]
            drawn[rejected] = self.read(4 * int(rejected.sum())).view("<u4")
        return drawn


def apply_masks(values: Integers, seeds: Iterable[bytes], subtract: bool = False) -> Integers:
    """Add or subtract one uniform mask per seed, in place. A stream gives each value's words in turn."""
    words, streams = values.words, [Stream(seed) for seed in seeds]
    step = max(1, len(_ZEROS) // (8 * len(words)))
    # Block by block, so that neither the values nor the masks leave the processor's cache.
    for start in range(0, len(values), step):
        block = words[:, start : start + step]
        for stream in streams:
            add_words(block, stream.read(block.nbytes).view("<u8").reshape(block.shape[::-1]).T, subtract)
    return Integers.wrap(words, values.bits)
