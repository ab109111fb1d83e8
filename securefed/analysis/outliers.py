"""Finds the rows that a site sets aside when a question asks it to trim."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from securefed.array_types import Flags, Matrix
from securefed.tables.schema import Schema
from securefed.tables.table import Table

_CHANCE = 1e-6
"""The probability that a row of Gaussian data is taken for an outlier."""
# Outliers widen the covariance and so hide each other, which calls for several passes. But each pass also trims a
# little more of a genuine long tail.
_PASSES = 3


def outliers(table: Table, schema: Schema, columns: Sequence[str], among: Flags) -> Flags:
    """Mark the rows that lie far from the others by Mahalanobis distance, considering only the rows in `among`.

    Categories are ignored. So are columns in which most people have the same value, since any other value would seem
    far out there.
    """
    numbers = [table.column(name)[among] for name in columns if schema.of(name).kind == "number"]
    measured = [column for column in numbers if not is_heaped(column, 0.5)]
    kept = np.ones(int(among.sum()), bool)
    if measured and among.any():
        values = np.column_stack(measured)
        for _ in range(_PASSES):
            kept[kept] = ~_far(values[kept])
    marked = np.zeros_like(among)
    marked[among] = ~kept
    return marked


def is_heaped(column: Matrix, share: float) -> bool:
    """Say whether one value has more than this share of the rows."""
    # In the sorted column, such a value is found at two positions that are `stretch` apart.
    ordered, stretch = np.sort(column), max(int(share * len(column)), 2)
    return bool((ordered[stretch:] == ordered[:-stretch]).any())


def _far(values: Matrix) -> Flags:
    centred = values - values.mean(axis=0)
    spread = np.linalg.norm(centred, axis=0)
    axes, lengths, _ = np.linalg.svd(centred / np.where(spread > 0, spread, 1), full_matrices=False)
    axes = axes[:, lengths > 1e-7]
    count, rank = axes.shape
    if not 0 < rank < count - 1:
        return np.zeros(count, bool)
    # A row's leverage is its squared distance over n − 1. Its law is a beta (Wilks, 1963), which tends to χ².
    limit = betaincinv(rank / 2, (count - rank - 1) / 2, 1 - _CHANCE) * (count - 1) / count
    return np.asarray((axes**2).sum(axis=1) > limit)
