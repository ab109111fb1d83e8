"""Summaries of a set of rows, of a fixed size, from which a site can later tell by how many people two sets differ."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_BUCKETS = 256
_MOST_COMBINED = 100
"""With nearly as many sketches as buckets, any sketch would be a combination of the others."""


def bucket_counts(digests: NDArray[np.uint64]) -> bytes:
    """Count the digests that fall into each bucket, modulo 2¹⁶."""
    return np.bincount(_buckets(digests), minlength=_BUCKETS).astype("<u2").tobytes()


def people_changed(now: bytes, earlier: bytes) -> int:
    """Return a lower bound on the people who were added, removed or changed between two `bucket_counts`."""
    change = (np.frombuffer(now, "<u2") - np.frombuffer(earlier, "<u2")).view("<i2").astype(int)
    return int(max(change[change > 0].sum(), -change[change < 0].sum()))


def count_sketch(digests: NDArray[np.uint64]) -> bytes:
    """Add 1 or -1 to a bucket for each person. The sketch is linear, and its squared length estimates their number."""
    signs = np.where(digests & np.uint64(2), 1, -1)
    return np.bincount(_buckets(digests), signs, _BUCKETS).astype("<i2").tobytes()


def people_isolated(now: bytes, earlier: Sequence[bytes]) -> float:
    """Estimate how many people are left when the best combination of earlier sets is subtracted from this set."""
    sketch = np.frombuffer(now, "<i2").astype(float)
    known = np.array([np.frombuffer(one, "<i2") for one in list(dict.fromkeys(earlier))[-_MOST_COMBINED:]], float)
    squares = np.square(sketch - np.linalg.lstsq(known.T, sketch, rcond=1e-9)[0] @ known)
    if squares.max() < 1e-6:
        return 0
    # People who are left with a coefficient under 1 hide each other just as well.
    return float(squares.sum() / min(squares.max(), 1))


def _buckets(digests: NDArray[np.uint64]) -> NDArray[np.intp]:
    return (digests >> np.uint64(56)).astype(np.intp)
