"""Finds the rows that a site sets aside when a question asks it to trim."""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from securefed.arrays import Flags, Matrix
from securefed.federation.schema import Schema
from securefed.federation.study import Study
from securefed.tables.table import Table

_CHANCE = 1e-6
"""With which a row of Gaussian data is taken for a stray."""
# Strays widen the covariance and so hide each other, but every pass also eats into an honest long tail.
_PASSES = 3


def strays(table: Table, schema: Schema, columns: Sequence[str], among: Flags) -> Flags:
    """Mark those of these rows that lie far from the others, by Mahalanobis distance.

    Categories do not count, nor do columns in which most people have one value: to differ from it is no mistake.
    """
    numbers = [table.column(name)[among] for name in columns if schema.of(name).kind == "number"]
    measured = [column for column in numbers if not is_heaped(column, 0.5)]
    kept = np.ones(int(among.sum()), bool)
    if measured:
        values = np.column_stack(measured)
        for _ in range(_PASSES):
            kept[kept] = ~_far(values[kept])
    marked = np.zeros_like(among)
    marked[among] = ~kept
    return marked


def is_heaped(column: Matrix, share: float) -> bool:
    """Say whether one value has more than this share of the rows."""
    # A value that fills so long a stretch of the sorted column stands at both of its ends.
    ordered, stretch = np.sort(column), max(int(share * len(column)), 2)
    return bool((ordered[stretch:] == ordered[:-stretch]).any())


def exposed(table: Table, columns: Sequence[str], stray: Flags, rest: Flags, study: Study, order: int) -> Flags:
    """Mark the columns in which one stray would dominate the difference of two totals, with and without the strays.

    The rule of close rows fills a small difference up with ordinary people. Each other site is taken to add as many.
    """
    least, limit = study.rules.min_differing, study.rules.max_row_share
    values = np.column_stack([table.column(name) for name in columns])
    powers = np.square(values - values[rest].mean(axis=0)) ** (order - 1)
    ordinary = powers[rest].mean(axis=0) * max(least * len(study.sites) - stray.sum(), 0)
    return np.asarray(powers[stray].max(axis=0) > limit * (powers[stray].sum(axis=0) + ordinary))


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
