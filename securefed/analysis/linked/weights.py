"""The secret weights that blur the moments of linked tables. The key holder draws them, and the sites get only shares.

No site may know the weights. Every update draws them anew, so a site that knew them would get new equations in the
other sites' values from each published result. A dozen results would name every case of a rare outcome.

The key holder sees no values, so a weight's variance cannot suit its row, as it does in `disclosure/blurring.py`. All
rows get one *level* of noise: the lowest that hides the patient who stands out most.

The logarithm of a weight is a sum of Gaussian layers, each drawn from the patient's tag. Half of the variance is new in
every question. The other half is shared out among the columns, and comes back in the other questions of that size and
level, so that asking many cannot average it away. All tags, and so all weights, change whenever any table does.
"""

import hmac
import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from securefed.crypto.keyed import keyed_digests
from securefed.protocol.question import packed

EXACT, HIGHEST_LEVEL = 0, 20
LARGEST_WEIGHT = 255
"""Weights are whole numbers up to this. Only their ratios matter."""
_REACH = 3.5
"""A weight's logarithm is cut off at this many standard deviations."""


def variance(level: int) -> float:
    """Return the variance of a weight, divided by the square of its mean. Every second level doubles it, up to 1."""
    return 0 if level == EXACT else math.pow(2, (level - HIGHEST_LEVEL) / 2)


def level_for(least_variance: float) -> int:
    """Return the lowest level that has this variance, or one above `HIGHEST_LEVEL` if none has."""
    enough = (level for level in range(1, HIGHEST_LEVEL + 1) if variance(level) >= least_variance)
    return next(enough, HIGHEST_LEVEL + 1)


def draw(secret: bytes, level: int, columns: Iterable[str], patients: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return the weights of one question.

    Args:
        secret: A key that only the key holder has.
        patients: A word from the tag of each patient in the question.
    """
    names = sorted(set(columns))
    layers: dict[str | tuple[str, ...], float] = dict.fromkeys(names, 0.5 / len(names))
    layers[tuple(names)] = 0.5
    normal = np.zeros(len(patients))
    for layer, share in layers.items():
        # The same draws at two scales would reveal the noise, so each scale has its own.
        key = hmac.digest(secret, packed(["weights", layer, level, len(names)]), "sha256")
        normal += math.sqrt(share) * ndtri(((keyed_digests(key, patients) >> np.uint64(32)) + 0.5) / 2**32)
    spread = math.sqrt(math.log1p(variance(level)))
    below_largest = np.exp(spread * (np.clip(normal, -_REACH, _REACH) - _REACH))
    return np.asarray(np.rint(LARGEST_WEIGHT * below_largest), np.int64)
