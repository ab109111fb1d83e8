"""Summed cumulants, and how to deflate them.

To deflate is to regress a source out of the other variables. The cumulants of the residuals follow from the cumulants
that were summed, so the whole search needs no further sum.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations

import numpy as np

from securefed.array_types import Indices, Matrix
from securefed.forking import cached_property
from securefed.methods.linear.covariance import Covariance
from securefed.tables.tensor_cells import Extent, cells, symmetric


@dataclass(frozen=True, eq=False)
class Tensor:
    """All the cumulants of one order. They are multilinear, so deflation gives the residuals' cumulants exactly."""

    order: int
    folded: Matrix
    """The original variables' cumulants: a row for each pair ab, and a column for each c or each pair cd."""
    residuals: Matrix
    """In each row, one of the remaining variables as a combination of the original variables."""

    def slice(self, times: int) -> Matrix:
        """Return [a, b]: the cumulant that has a `times` times, and b in the other places, such as cum(a, a, b)."""
        return self._slices[times]

    def deflate(self, source: int, effects: Matrix) -> Tensor:
        """Remove the source, and subtract its `effects` from each of the other variables."""
        others = np.delete(self.residuals, source, axis=0)
        return replace(self, residuals=others - np.outer(effects, self.residuals[source]))

    def of_squares(self, first: Matrix, second: Matrix) -> Matrix:
        """Return the fourth cumulant of a, a, b and b, for each combination a of the first and b of the second."""
        return np.asarray(((_squares(first) @ self.folded) * _squares(second)).sum(axis=1))

    @cached_property
    def _slices(self) -> dict[int, Matrix]:
        residuals, size = self.residuals, self.residuals.shape[1]
        squares = _squares(residuals)
        twice = squares @ self.folded
        if self.order == 3:
            mixed = twice @ residuals.T
            return {2: mixed, 1: mixed.T}
        thrice = (residuals[:, None] @ twice.take(_pair_numbers(size), axis=1))[:, 0] @ residuals.T
        return {3: thrice, 2: twice @ squares.T, 1: thrice.T}


@dataclass(frozen=True, eq=False)
class Pairs:
    """The cumulants of one order that involve at most two variables. Its methods are those of `Tensor`.

    These are far fewer numbers. But deflation is not exact: it assumes that the source is independent of the residuals.
    """

    slices: dict[int, Matrix]

    def slice(self, times: int) -> Matrix:
        return self.slices[times]

    def deflate(self, source: int, effects: Matrix) -> Pairs:
        order, own = len(self.slices) + 1, self.slices[1][source, source]
        return Pairs(
            {
                times: without(matrix, source) - own * np.outer(effects**times, effects ** (order - times))
                for times, matrix in self.slices.items()
            }
        )


@dataclass(frozen=True, eq=False)
class Cumulants:
    """The summed covariance and higher cumulants, from which the default solver finds the graph."""

    covariance: Covariance
    third: Tensor | Pairs
    fourth: Tensor | Pairs | None


def assemble(variables: int, at: Indices, values: Matrix, extent: Extent) -> Tensor | Pairs:
    """Arrange a flat list of cumulants. Each row of `at` has the variables of one value."""
    if extent == "full":
        return Tensor(at.shape[1], _fold(variables, at, values), np.eye(variables))
    order, first, last = at.shape[1], at[:, 0], at[:, -1]
    repeats = (at == first[:, None]).sum(axis=1)
    slices = np.zeros((order + 1, variables, variables))
    slices[repeats, first, last] = slices[order - repeats, last, first] = values
    return Pairs({times: slices[times] + slices[order] for times in range(1, order)})


def _squares(weights: Matrix) -> Matrix:
    """Write the square of each combination as weights on the products of pairs."""
    first, second = cells(weights.shape[1], 2).T
    return np.asarray(weights.take(first, axis=1) * weights.take(second, axis=1) * np.where(first == second, 1, 2))


def _fold(variables: int, at: Indices, values: Matrix) -> Matrix:
    order, pair, pairs = at.shape[1], _pair_numbers(variables), len(cells(variables, 2))
    folded = np.zeros((pairs, variables if order == 3 else pairs))
    for chosen in combinations(range(order), 2):
        rest = np.delete(at.T, chosen, axis=0)
        folded[pair[*at.T[list(chosen)]], rest[0] if order == 3 else pair[*rest]] = values
    return folded


@lru_cache(maxsize=8)
def _pair_numbers(variables: int) -> Indices:
    """Return [a, b]: the position of the pair ab in the list of pairs."""
    pairs = cells(variables, 2)
    return symmetric(variables, pairs, np.arange(len(pairs), dtype=float)).astype(np.intp)


def without(matrix: Matrix, index: int) -> Matrix:
    """Delete one variable's row and column."""
    return np.delete(np.delete(matrix, index, axis=0), index, axis=1)
