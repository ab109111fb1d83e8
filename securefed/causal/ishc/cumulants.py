"""Summed cumulants of one order, and how a source's contribution is taken out of them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from securefed.causal.arrays import Indices, Matrix
from securefed.causal.cells import Extent, symmetric
from securefed.causal.covariance import Covariance


@dataclass(frozen=True, eq=False)
class Tensor:
    """Every cell. Cumulants are multilinear, so deflation gives exactly those of the regression residuals."""

    values: Matrix

    def slice(self, times: int) -> Matrix:
        """Return [a, b]: the cumulant of a, taken `times` times, with b for the rest."""
        return np.asarray(np.einsum("a" * times + "b" * (self.values.ndim - times) + "->ab", self.values))

    def deflate(self, source: int, effects: Matrix) -> Tensor:
        """Replace the other variables by themselves less `effects` times the source."""
        residuals = np.insert(np.eye(len(effects)), source, -effects, axis=1)
        values, order = self.values, self.values.ndim
        if not len(effects):
            return self
        for _ in range(order):
            # Transforms the first axis and moves it to the end, with no copy.
            values = values.reshape(len(effects) + 1, -1).T @ residuals.T
        return Tensor(values.reshape((len(effects),) * order))


@dataclass(frozen=True, eq=False)
class Pairs:
    """The cells of at most two variables. Deflation assumes that the source is independent of the residuals."""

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
    """All that the default solver gets."""

    covariance: Covariance
    third: Tensor | Pairs
    fourth: Tensor | Pairs | None


def assemble(variables: int, at: Indices, values: Matrix, extent: Extent) -> Tensor | Pairs:
    if extent == "full":
        return Tensor(symmetric(variables, at, values))
    order, first, last = at.shape[1], at[:, 0], at[:, -1]
    repeats = (at == first[:, None]).sum(axis=1)
    slices = np.zeros((order + 1, variables, variables))
    slices[repeats, first, last] = slices[order - repeats, last, first] = values
    return Pairs({times: slices[times] + slices[order] for times in range(1, order)})


def without(matrix: Matrix, index: int) -> Matrix:
    return np.delete(np.delete(matrix, index, axis=0), index, axis=1)
