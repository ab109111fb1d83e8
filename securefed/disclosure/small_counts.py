"""Counts of people that a rule compares with a small limit, sent so that the coordinator does not learn them exactly.

Weights cannot hide a count of 1 from a count of 2, so where totals are blurred these counts get noise added. A count
within two or three of the limit may therefore fall on either side of it. Whether a count is 0 is known exactly.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from securefed.array_types import Indices, Matrix
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows
from securefed.tables.study import Study

_BEYOND_NOISE = 8
"""A site counts this far past the limit, so that noise cannot bring a large count below the limit."""
_SURPLUS = 5
"""The secret surplus of a count that was cut off, as a multiple of the noise in a count. See `to_send`."""


def counted_up_to(study: Study, limit: int) -> int:
    return max(limit, 1) + (_BEYOND_NOISE if study.is_blurred else 0)


def zeros(*shape: int) -> Matrix:
    return np.zeros((2, *shape))


def to_send(rows: Rows, people: Any, labels: NoiseLabels, most: int | None = None) -> Matrix:
    """Take a site's counts of people, and a label for what each one counts. Equal labels get equal noise.

    A count that was cut off at `most` gets a secret surplus. Else the coordinator would know the large sites' parts,
    and the rest of the total would be the noise itself, or a small site's people.
    """
    sent = people + rows.blur.count_noise(labels)
    if most is not None:
        surplus = noise_label("", None, "surplus")
        own, common = (rows.blur.count_noise(one, is_shared=False) for one in (labels ^ surplus, np.array([surplus])))
        sent += np.greater_equal(people, most) * _SURPLUS * (np.abs(own) + np.abs(common))
    return np.array([sent, rows.blur.presence(np.greater(people, 0), labels)])


def read(total: Matrix, limit: int) -> Indices:
    """Return the counts over all sites, up to the limit."""
    people, presence = total
    return np.where(presence > 0, np.clip(np.rint(people).astype(int), 1, max(limit, 1)), 0)


def fewer_than(study: Study, limit: int) -> str:
    return f"fewer than about {limit}" if study.is_blurred else f"fewer than {limit}"


def label_of_stratum(columns: Sequence[str], levels: Sequence[int]) -> NoiseLabels:
    """NoiseLabels are added, so that a cell of a table has one label whichever of its columns is named first."""
    labels = np.array([noise_label(*level) for level in zip(columns, levels, strict=True)], np.uint64)
    return np.asarray(labels.sum(keepdims=True))
