"""Turns columns into terms whose sizes are known without the data. protocols/privacy derives the lengths."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.array_types import Matrix
from securefed.methods.regression.model import Term, terms_of_column
from securefed.tables.schema import Column, Schema

UNIT = 2**13
"""A term is rounded to a whole number of these parts of 1, so that its products add up exactly."""
SLACK = 1 - 1e-9
"""Each weight is lowered by this, which outweighs the errors of the floats in which it was worked out."""

# By kind, what a column adds to a row's squared length: at most from its midpoint, at most from any other row, and as
# allowed for on average.
_SQUARES = {"number": (1, 4, 0.5), "binary": (0.25, 1, 0.5), "category": (1, 2, 1)}
_ROOM_FOR_ONE_EXTREME, _ROOM_FOR_TWO = 3.5, 7.5


@dataclass(frozen=True)
class Box:
    """A number is put between −1 and 1, a binary column at ±½, and each level but the first at 0 or 1."""

    schema: Schema
    variables: Sequence[str]

    @cached_property
    def terms(self) -> list[Term]:
        return [term for name in self.variables for term in terms_of_column(self.schema, name)]

    @cached_property
    def spans(self) -> Matrix:
        """By column, how much of its own unit is 1 in its terms."""
        return np.array([half_range(self.schema.of(name)) for name in self.variables])

    @property
    def corner_squared(self) -> float:
        """The squared length of the longest row."""
        return float(self._squares[0])

    @property
    def radius_squared(self) -> float:
        """Of the distance from its site's centre, to which a row is pulled in. Few real rows are so far out.

        A row may be at the far ends of two columns, since a rare treatment's effect on a rare outcome is all in such.
        """
        _, most, usual = self._squares
        return float(min(most, max(usual + _ROOM_FOR_ONE_EXTREME, usual / 2 + _ROOM_FOR_TWO)))

    def place(self, values: Matrix) -> Matrix:
        """Take complete rows of the variables, and return their terms in `UNIT`s."""
        placed = np.empty((len(values), len(self.terms)))
        for column, (name, level) in zip(placed.T, self.terms, strict=True):
            own, declared = values[:, self.variables.index(name)], self.schema.of(name)
            column[:] = scaled(own, declared) if declared.bounds else own - 0.5 if level is None else own == level
        return np.asarray(np.rint(placed * UNIT))

    @property
    def _squares(self) -> Matrix:
        return np.asarray(np.sum([_SQUARES[self.schema.of(name).kind] for name in self.variables], axis=0))


def half_range(declared: Column) -> float:
    return (declared.bounds[1] - declared.bounds[0]) / 2 if declared.bounds else 1.0


def scaled(values: Matrix, declared: Column) -> Matrix:
    """Clip a number to its bounds, and put those at −1 and 1."""
    assert declared.bounds is not None
    low, high = declared.bounds
    return np.asarray(np.clip(2 * (np.clip(values, low, high) - low) / (high - low) - 1, -1, 1))


def weighted(sums: Any, weights: Any) -> NDArray[np.object_]:
    """Multiply whole numbers by floats, without rounding."""
    pairs = np.broadcast(np.asarray(sums, object), np.asarray(weights, float))
    return np.array([int(total) * Fraction(weight) for total, weight in pairs], object).reshape(pairs.shape)
