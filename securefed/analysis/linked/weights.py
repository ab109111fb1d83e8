"""The secret weights that blur the moments of linked tables.

A patient's row is spread over the sites, so all sites must give it the same weight. That has two consequences.

A weight's variance cannot depend on the row's values, as it does in `disclosure/blurring.py`, or it would show them to
the other sites. So all rows get one *level* of noise: the lowest that hides the patient who stands out most.

And the sites must agree to the last bit, on any hardware. So they draw only integers: for each row a *root* near
`UNIT`, whose fourth power is the weight. Each site multiplies its values by the root, and a product of four values
then carries the weight once.
"""

import hashlib
import hmac
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from securefed.analysis.linked.matching import tags_of
from securefed.crypto.keyed import keyed_digests
from securefed.protocol.question import packed

UNIT = 2**16
EXACT, HIGHEST_LEVEL = 0, 20
_WIDEST_REACH = 23_500
"""The reach at the highest level, where a weight's variance is about 1."""


def reach(level: int) -> int:
    """Return how far each of a root's two uniform draws can move it. Every second level doubles the variance."""
    if level == EXACT:
        return 0
    return math.isqrt(math.isqrt(_WIDEST_REACH**4 >> (HIGHEST_LEVEL - level)))


def largest_root(level: int) -> int:
    return UNIT + 2 * reach(level)


@cache
def variance(level: int) -> float:
    """Return the variance of a weight, divided by the square of its mean."""
    points, shares = np.polynomial.legendre.leggauss(5)  # exact for polynomials up to degree 9
    weights = (1 + np.add.outer(points, points) * reach(level) / UNIT) ** 4
    probabilities = np.outer(shares, shares) / 4
    mean = (probabilities * weights).sum()
    return float((probabilities * (weights / mean - 1) ** 2).sum()) if level else 0.0


def level_for(least_variance: float) -> int:
    """Return the lowest level that has this variance, or one above `HIGHEST_LEVEL` if none has."""
    enough = (level for level in range(1, HIGHEST_LEVEL + 1) if variance(level) >= least_variance)
    return next(enough, HIGHEST_LEVEL + 1)


def digest_of_patients(link_keys: Sequence[str]) -> bytes:
    return hashlib.sha256("\n".join(link_keys).encode(errors="surrogatepass")).digest()


def roots(secret: bytes, level: int, patients_digest: bytes, link_keys: Sequence[str]) -> NDArray[np.int64]:
    """Draw the roots of these patients.

    One draw is new for each set of patients, and hides those by whom two questions differ. The other is the same in
    all questions until some table changes, so that asking many questions cannot average the noise away.

    Args:
        secret: The sites' shared key, which depends on every site's table.
        patients_digest: Stands for all the patients in the analysis.
    """
    drawn = np.full(len(link_keys), UNIT, np.int64)
    if level == EXACT:
        return drawn
    patients = tags_of(secret, link_keys).view("<u8")[::2]
    for layer in (b"", patients_digest):
        key = hmac.digest(secret, packed(["weights", level, layer]), "sha256")
        drawn += (keyed_digests(key, patients) >> np.uint64(1)).astype(np.int64) % (2 * reach(level) + 1) - reach(level)
    return drawn
