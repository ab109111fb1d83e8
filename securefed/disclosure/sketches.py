"""Small summaries of a set of rows, from which a site can later tell by how many people two sets differ.

A site's ledger must remember the rows behind each exact number, but must not grow with the table. So each row's keyed
digest picks one of 256 buckets, and only one number for each bucket is stored.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BUCKETS = 256
_MOST_COMBINED = 100
"""The most earlier sketches to combine. With nearly one for each bucket, they could be combined into any sketch."""


def bucket_counts(digests: NDArray[np.uint64]) -> bytes:
    """Count the digests that fall into each bucket, modulo 2¹⁶."""
    return np.bincount(_buckets(digests), minlength=_BUCKETS).astype("<u2").tobytes()


def people_changed(now: bytes, earlier: bytes) -> int:
    """Return a lower bound on the people who were added, removed or changed between two `bucket_counts`."""
    change = (np.frombuffer(now, "<u2") - np.frombuffer(earlier, "<u2")).view("<i2").astype(int)
    return int(max(change[change > 0].sum(), -change[change < 0].sum()))


def count_sketch(digests: NDArray[np.uint64]) -> bytes:
    """Summarise a set of people by adding 1 or -1 to one bucket for each person.

    Subtracting two sketches gives the sketch of the people by whom the sets differ. The squared length of a sketch
    estimates how many people are in it.
    """
    signs = np.where(digests & np.uint64(2), 1, -1)
    return np.bincount(_buckets(digests), signs, _BUCKETS).astype("<i2").tobytes()


def people_isolated(now: bytes, earlier: Sequence[bytes]) -> float:
    """Estimate how many people are left when the best linear combination of earlier sets is subtracted from this set.

    Each argument holds results of `count_sketch`.
    """
    sketch = np.frombuffer(now, "<i2").astype(float)
    latest = list(dict.fromkeys(earlier))[-_MOST_COMBINED:]
    known = np.array([np.frombuffer(stored, "<i2") for stored in latest], float)
    multiples = np.linalg.lstsq(known.T, sketch, rcond=1e-9)[0]
    squares = np.square(sketch - multiples @ known)
    if squares.max() < 1e-6:
        return 0
    # People who each remain with a coefficient under 1 hide each other just as well, so scale the largest up to 1.
    return float(squares.sum() / min(squares.max(), 1))


def _buckets(digests: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (digests >> np.uint64(56)).astype(np.intp)
