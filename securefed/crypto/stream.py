"""Random seeds, and their expansion with AES-256 in counter mode."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from securefed.errors import ProtocolError
from securefed.integers import Buffer, Integers, Words, add_words, changed

SEED_BYTES = 32
_ZEROS = memoryview(bytes(1 << 18))


def new_seed() -> bytes:
    return os.urandom(SEED_BYTES)


class Stream:
    """The key stream of one seed. A seed is used for one purpose only, so the counter starts at 0."""

    def __init__(self, seed: Buffer) -> None:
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
        drawn = self.read(4 * len(limits) * length).view("<u4").reshape(len(limits), length)
        while drawn.max(initial=0) >= min(limits) and (rejected := drawn >= np.array(limits)[:, None]).any():
            drawn[rejected] = self.read(4 * int(rejected.sum())).view("<u4")
        return drawn


def apply_masks(values: Integers, seeds: Iterable[Buffer], subtract: bool = False) -> Integers:
    """Add or subtract one uniform mask per seed. A stream gives each value's words in turn."""
    streams = [Stream(seed) for seed in seeds]

    def apply(block: Words, span: slice) -> None:
        for stream in streams:
            add_words(block, stream.read(block.nbytes).view("<u8").reshape(block.shape[::-1]).T, subtract)

    return changed(values.words, values.bits, apply)
