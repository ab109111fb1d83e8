"""A site's unbiased third and fourth cumulants (k-statistics), times its rows."""

from collections.abc import Callable, Iterable
from functools import cached_property

import numpy as np

from securefed.array_types import Indices, Matrix
from securefed.tables.tensor_cells import Extent

Chunks = Callable[[int], Iterable[tuple[Matrix, Matrix]]]
"""Given how many numbers will be made of each row, yields chunks of centred rows and their weights, longest first."""


class PowerSums:
    def __init__(self, chunks: Chunks, scatter: Matrix, rows: int, extents: dict[int, Extent]) -> None:
        self._chunks, self._scatter, self._rows, self._extents = chunks, scatter, rows, extents

    def cumulants(self, at: Indices) -> Matrix:
        order = at.shape[1]
        if self._rows < order:
            return np.zeros(len(at))  # so few rows say nothing of a cumulant
        sums = self._all.of(at) if self._extents[order] == "full" else _pair_sums(self._chunks, len(self._scatter), at)
        return third(sums, self._rows) if order == 3 else _fourth(sums, self._scatter, at, self._rows)

    @cached_property
    def _all(self) -> "_AllSums":
        return _AllSums(self._chunks, len(self._scatter), self._extents[4] == "full")


def third(sums: Matrix, n: int) -> Matrix:
    return sums * (n * n / ((n - 1) * (n - 2)))


def _fourth(sums: Matrix, scatter: Matrix, at: Indices, n: int) -> Matrix:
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
        self._right = right = np.cumsum([0, *(1 + with_fourth * (size - c) for c in range(size))])
        self._total = np.zeros((left[-1], right[-1]))
        buffer = np.empty((right[-1], 0))
        for chunk, weights in chunks(right[-1]):
            buffer = buffer if buffer.size else np.empty((right[-1], len(chunk)))
            columns, factors = np.ascontiguousarray(chunk.T), buffer[:, : len(chunk)]
            factors[right[:-1]] = columns
            for c in range(size if with_fourth else 0):
                np.multiply(columns[c], columns[c:], out=factors[right[c] + 1 : right[c + 1]])
            for b in range(size):
                products = columns[: b + 1] * (columns[b] * weights)
                self._total[left[b] : left[b + 1], right[b] :] += products @ factors[right[b] :].T

    def of(self, at: Indices) -> Matrix:
        a, b, c, *d = at.T
        return np.asarray(self._total[self._left[b] + a, self._right[c] + (1 + d[0] - c if d else 0)])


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
