"""Computes a site's unbiased third and fourth cumulants (k-statistics), each multiplied by the site's rows."""

from collections.abc import Callable, Iterable

import numpy as np

from securefed.array_types import Indices, Matrix
from securefed.forking import cached_property
from securefed.tables.tensor_cells import Extent

Chunks = Callable[[int], Iterable[tuple[Matrix, Matrix]]]
"""Yields chunks of centred rows with their weights. No chunk is longer than the first.

Its argument is how many numbers will be computed from each row, which sets the size of a chunk.
"""


class PowerSums:
    """Sums products of three and four columns over a site's rows, and turns the sums into cumulants."""

    def __init__(self, chunks: Chunks, scatter: Matrix, rows: int, extents: dict[int, Extent]) -> None:
        self._chunks, self._scatter, self._rows, self._extents = chunks, scatter, rows, extents

    def cumulants(self, at: Indices) -> Matrix:
        """Return the cumulant of the three or four variables in each row of `at`."""
        order = at.shape[1]
        if self._rows < order:
            return np.zeros(len(at))  # so few rows say nothing of a cumulant
        if self._extents[order] == "full":
            sums = self._all.of(at)
        else:
            sums = _pair_sums(self._chunks, len(self._scatter), at)
        return third(sums, self._rows) if order == 3 else fourth(sums, self._scatter, at, self._rows)

    @cached_property
    def _all(self) -> "_AllSums":
        return _AllSums(self._chunks, len(self._scatter), self._extents[4] == "full")


def third(sums: Matrix, n: int) -> Matrix:
    """Turn sums of products of three centred columns over n rows into n times their k-statistic."""
    return sums * (n * n / ((n - 1) * (n - 2)))


def fourth(sums: Matrix, scatter: Matrix, at: Indices, n: int) -> Matrix:
    """Turn sums of products of four centred columns over n rows into n times their k-statistic."""

    def entry(row: int, column: int) -> Matrix:
        return scatter.take(at[:, row] * len(scatter) + at[:, column])

    pairings = entry(0, 1) * entry(2, 3) + entry(0, 2) * entry(1, 3) + entry(0, 3) * entry(1, 2)
    return np.asarray((float(n) * (n + 1) * sums - (n - 1) * pairings) * (n / ((n - 1) * (n - 2) * (n - 3))))


class _AllSums:
    """The sums of the products of any three columns, and of any four if they are wanted.

    For a ≤ b ≤ c ≤ d, the products ab multiply the columns c and the products cd. One matrix product for each b
    then gives every distinct cell once.
    """

    def __init__(self, chunks: Chunks, size: int, with_fourth: bool) -> None:
        # Where each b begins among the left factors, and each c among the right ones.
        self._left = left = np.cumsum(np.arange(size + 1))
        widths = [1 + size - c if with_fourth else 1 for c in range(size)]
        self._right = right = np.cumsum([0, *widths])
        self._total = np.zeros((left[-1], right[-1]))
        buffer = np.empty((right[-1], 0))
        for chunk, weights in chunks(right[-1]):
            if not buffer.size:
                buffer = np.empty((right[-1], len(chunk)))
            columns, factors = np.ascontiguousarray(chunk.T), buffer[:, : len(chunk)]
            factors[right[:-1]] = columns
            if with_fourth:
                for c in range(size):
                    np.multiply(columns[c], columns[c:], out=factors[right[c] + 1 : right[c + 1]])
            for b in range(size):
                products = columns[: b + 1] * (columns[b] * weights)
                self._total[left[b] : left[b + 1], right[b] :] += products @ factors[right[b] :].T

    def of(self, at: Indices) -> Matrix:
        a, b, c = at.T[:3]
        right = self._right[c]
        if at.shape[1] == 4:
            right = right + 1 + at[:, 3] - c
        return np.asarray(self._total[self._left[b] + a, right])


def _pair_sums(chunks: Chunks, size: int, at: Indices) -> Matrix:
    """Sum the products of powers of two columns."""
    order, first, last = at.shape[1], at[:, 0], at[:, -1]
    total = np.zeros((order, size, size))
    for chunk, weights in chunks(size):
        powers = {1: chunk, 2: chunk * chunk, 3: chunk * chunk * chunk}
        for times in range(1, order):
            total[times] += (powers[times].T * weights) @ powers[order - times]
    times_first = np.minimum((at == first[:, None]).sum(axis=1), order - 1)
    return np.asarray(total[times_first, first, last])
