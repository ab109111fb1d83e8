"""Sends counts of people so that a rule can compare them with a small limit, while no one learns them exactly.

Weights near 1 cannot hide a count of 1 from a count of 2, so where totals are blurred these counts get noise added. A
count within two or three of the limit may therefore fall on either side of it. Whether a count is 0 is known exactly.

Each count travels as two numbers: the noisy count, and a number that is positive only if the true count is.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Indices, Matrix
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows
from securefed.tables.study import Study

_BEYOND_NOISE = 8
"""A site counts this far past the limit, so that noise cannot bring a large count below the limit."""
_SURPLUS = 5
"""The secret surplus of a count that was cut off, as a multiple of the noise in a count. See `to_send`."""


def counted_up_to(study: Study, limit: int) -> int:
    """Return the cap on a count of people that a site sends, for a rule with this limit.

    The rule needs to know only whether the total reaches its limit. A larger count would reveal more for no purpose.
    """
    return max(limit, 1) + (_BEYOND_NOISE if study.is_blurred else 0)


def zeros(*shape: int) -> Matrix:
    """Return zeros in the shape in which `to_send` sends counts of this shape."""
    return np.zeros((2, *shape))


def to_send(rows: Rows, people: Any, labels: NoiseLabels, most: int | None = None) -> Matrix:
    """Add this site's noise to its counts of people.

    Args:
        labels: Say what each count is of. Equal labels get equal noise, so asking again cannot average the noise away.
        most: The number at which the site stopped counting. A count that reached it gets a secret surplus. Otherwise
            the coordinator would know that each large site sent exactly `most`, and could subtract that. The rest of
            the total would then be the noise itself, or a small site's people.
    """
    noisy = people + rows.blur.count_noise(labels)
    if most is not None:
        surplus_label = noise_label("", None, "surplus")
        for_each_count = rows.blur.count_noise(labels ^ surplus_label, is_shared=False)
        for_all_counts = rows.blur.count_noise(np.array([surplus_label]), is_shared=False)
        noisy += np.greater_equal(people, most) * _SURPLUS * (np.abs(for_each_count) + np.abs(for_all_counts))
    return np.array([noisy, rows.blur.presence(np.greater(people, 0), labels)])


def read(total: Matrix, limit: int) -> Indices:
    """Turn the total of `to_send` into whole counts from 0 to `limit`. A count is 0 only if it is truly 0."""
    people, presence = total
    return np.where(presence > 0, np.clip(np.rint(people).astype(int), 1, max(limit, 1)), 0)


def fewer_than(study: Study, limit: int) -> str:
    """Word a limit for a message. Under blurring the count has noise, so the words are "fewer than about"."""
    return f"fewer than about {limit}" if study.is_blurred else f"fewer than {limit}"


def label_of_stratum(columns: Sequence[str], levels: Sequence[int]) -> NoiseLabels:
    """Return the noise label of a subgroup or arm, to be added to the label of a count within it.

    Addition does not depend on order. So "women among the treated" and "the treated among women" get the same noise.
    """
    labels = np.array([noise_label(name, level) for name, level in zip(columns, levels, strict=True)], np.uint64)
    return np.asarray(labels.sum(keepdims=True))


def whole_numbers(noisy: Matrix, total: int) -> NDArray[np.int64]:
    """Round noisy counts to whole numbers of at least 0 that add up to their exact total."""
    if not total:
        return np.zeros(len(noisy), np.int64)
    shares = np.maximum(noisy + (total - noisy.sum()) / len(noisy), 0)
    shares *= total / shares.sum()
    counts = np.floor(shares + 1e-9).astype(np.int64)
    counts[np.argsort(counts - shares)[: total - counts.sum()]] += 1
    return np.asarray(counts)
