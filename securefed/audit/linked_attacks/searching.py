"""Looks for thousands of secret byte strings at once, in messages of many megabytes."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

SHORTEST = 6
"""A shorter secret is not looked for, because random bytes would often hold it by chance."""
_CONVINCING_BYTES = 8
_BUCKETS = 2**20


class Secrets:
    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._by_start: dict[int, list[bytes]] = {}
        for secret in dict.fromkeys(secrets):
            if len(secret) >= SHORTEST:
                self._by_start.setdefault(int.from_bytes(secret[:SHORTEST], "little"), []).append(secret)
        self._starts = np.array(list(self._by_start), np.int64)
        self._is_bucket_used = np.zeros(_BUCKETS, bool)
        self._is_bucket_used[self._starts % _BUCKETS] = True

    def found_in(self, data: bytes) -> list[bytes]:
        """Return the secrets that occur in `data`. A single short one could be chance, and does not count."""
        found = [secret for start in self._starts_in(data) for secret in self._by_start[start] if secret in data]
        return found if sum(map(len, found)) >= _CONVINCING_BYTES else []

    def _starts_in(self, data: bytes) -> list[int]:
        # The table of buckets quickly rules out nearly every position.
        candidates = [words[self._is_bucket_used[words & (_BUCKETS - 1)]] for words in _at_every_position(data)]
        return list(np.intersect1d(np.concatenate(candidates), self._starts).tolist())


def _at_every_position(data: bytes) -> Iterator[NDArray[np.int64]]:
    """Read `SHORTEST` bytes from each position of the data, as a little-endian number."""
    padded = data + bytes(16)
    for offset in range(8):
        yield np.frombuffer(padded, "<i8", len(data) // 8 + 1, offset) & (256**SHORTEST - 1)
