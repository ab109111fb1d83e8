"""Random seeds, and their expansion into long pseudorandom streams with AES-256 in counter mode.

Two parties with the same 32-byte seed get the same stream. So they can share a mask of any length by sharing a seed.
"""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from securefed import threads
from securefed.arithmetic.integers import Buffer, Integers, Terms, Words, combined
from securefed.errors import ProtocolError

SEED_BYTES = 32
_ZEROS = memoryview(bytes(1 << 19))
_AES_BLOCK = 16
_SLACK = 15  # update_into asks for room for one more block


def new_seed() -> bytes:
    return os.urandom(SEED_BYTES)


class Stream:
    """The pseudorandom bytes of one seed. A seed always gives the same bytes, so never use it for two purposes.

    Args:
        start: How many bytes to skip. That takes no time, so each thread can read its own stretch of one stream.
    """

    def __init__(self, seed: Buffer, start: int = 0) -> None:
        if len(seed) != SEED_BYTES:
            raise ProtocolError(
                f"a party sent damaged data: expected a seed of {SEED_BYTES} bytes, but got {len(seed)}"
            )
        counter, within_block = divmod(start, _AES_BLOCK)
        self._cipher = Cipher(algorithms.AES256(seed), modes.CTR(counter.to_bytes(_AES_BLOCK))).encryptor()
        if within_block:
            self.read(within_block)

    def read(self, size: int) -> NDArray[np.uint8]:
        output = np.empty(size + _SLACK, np.uint8)
        self.write_to(output.data, size)
        return output[:size]

    def write_to(self, space: memoryview, size: int) -> None:
        """Write the next `size` bytes into `space`, which must have 15 bytes to spare."""
        for start in range(0, size, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: size - start], space[start:])

    def below(self, limits: Sequence[int], length: int) -> NDArray[np.uint32]:
        """For each limit, draw a row of `length` integers that are uniform below that limit.

        Numbers that are too large are drawn again. Reducing them modulo the limit would favour the small values.
        """
        drawn = self.read(4 * len(limits) * length).view("<u4").reshape(len(limits), length)
        while drawn.max(initial=0) >= min(limits):  # a quick test, which nearly always ends the loop
            rejected = drawn >= np.array(limits, np.uint32)[:, None]
            if not rejected.any():
                break
            drawn[rejected] = self.read(4 * int(np.count_nonzero(rejected))).view("<u4")
        return drawn


def draw_below(seeds: Sequence[Buffer], limits: Sequence[int], length: int) -> NDArray[np.uint32]:
    """Return what `Stream.below` gives for each seed, but faster.

    Numbers are rarely too large. So all streams are drawn and checked together, and only those with such a number are
    redone.
    """
    size = 4 * len(limits) * length
    space = np.empty(len(seeds) * size + _SLACK, np.uint8)

    def draw(span: slice) -> None:
        for number in range(span.start, span.stop):
            Stream(seeds[number]).write_to(space.data[number * size :], size)

    threads.over_positions(draw, len(seeds), size)
    drawn = space[:-_SLACK].view("<u4").reshape(len(seeds), len(limits), length)
    for number in np.flatnonzero(drawn.max(axis=(1, 2), initial=0) >= min(limits)).tolist():
        drawn[number] = Stream(seeds[number]).below(limits, length)
    return drawn


def apply_masks(values: Integers, seeds: Iterable[Buffer], subtract: bool | NDArray[np.bool_] = False) -> Integers:
    """Expand each seed into a uniformly random mask, and add the masks to the values.

    `subtract` is one flag for all the masks, or one for each. A stream supplies all the words of one value before the
    next.
    """
    seeds = list(seeds)
    is_subtracted = np.broadcast_to(subtract, len(seeds)).tolist()
    value_bytes = 8 * len(values.words)

    def masks_from(start: int) -> Terms:
        streams = [Stream(seed, start * value_bytes) for seed in seeds]

        def masks(block: slice) -> Iterator[tuple[Words, bool]]:
            length = block.stop - block.start
            size = length * value_bytes
            # Each mask overwrites the one before, in the same memory.
            space = np.empty(size + _SLACK, np.uint8)
            view = space.data
            mask = space[:size].view("<u8").reshape(length, -1).T
            for stream, flag in zip(streams, is_subtracted, strict=True):
                stream.write_to(view, size)
                yield mask, flag

        return masks

    return combined(values.words, values.bits, len(seeds), masks_from)
