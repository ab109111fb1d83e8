"""Maps each row into a box of known size, so that one row can move a sum of products only by a known amount.

That amount is the sensitivity, which sets the noise. It must follow from the declared bounds and levels alone, and
never from the data. protocols/privacy derives the lengths that are used here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securefed.analysis.terms import Term, terms_of_column
from securefed.array_types import Flags, Matrix
from securefed.forking import cached_property
from securefed.tables.schema import Column, Schema

UNIT = 2**13
"""Terms are rounded to multiples of 1 / UNIT and held as whole numbers, so that their products add up exactly."""
SLACK = 1 - 1e-9
"""Each weight is multiplied by this, so that rounding errors in the weight cannot raise the sensitivity above 1."""

# What one column of each kind adds to a row's squared distance: at most, from the middle of the box; at most, from
# any other point in the box; and what is allowed for on average, from the site's mean.
_SQUARES = {"number": (1, 4, 0.5), "binary": (0.25, 1, 0.5), "category": (1, 2, 1)}
_ROOM_FOR_ONE_EXTREME, _ROOM_FOR_TWO = 3.5, 7.5


@dataclass(frozen=True)
class Box:
    """The mapping of rows to bounded terms.

    A number is scaled so that its bounds are at −1 and 1. A binary column becomes ±½. A category becomes an indicator,
    0 or 1, for each level but its first.
    """

    schema: Schema
    variables: Sequence[str]

    @cached_property
    def terms(self) -> list[Term]:
        return [term for name in self.variables for term in terms_of_column(self.schema, name)]

    @cached_property
    def spans(self) -> Matrix:
        """For each column, how much a step of 1 in its term is in the column's own unit."""
        return np.array([half_range(self.schema.of(name)) for name in self.variables])

    @property
    def corner_squared(self) -> float:
        """The squared distance from the middle of the box to its farthest corner."""
        return float(self._squares[0])

    @property
    def radius_squared(self) -> float:
        """The largest squared distance of a row from its site's centre. A row that is farther out is pulled in.

        Few real rows are so far out. The radius leaves room for a row to be extreme in two columns, because all the
        evidence for a rare treatment's effect on a rare outcome is in such rows.
        """
        _, most, usual = self._squares
        return float(min(most, max(usual + _ROOM_FOR_ONE_EXTREME, usual / 2 + _ROOM_FOR_TWO)))

    def place(self, values: Matrix, reach: float = 1) -> Matrix:
        """Map complete rows to their terms, multiplied by `UNIT` and rounded. Numbers are clipped to ±`reach`."""
        placed = np.empty((len(values), len(self.terms)))
        for column, (name, level) in zip(placed.T, self.terms, strict=True):
            original, declared = values[:, self.variables.index(name)], self.schema.of(name)
            if declared.bounds:
                column[:] = scaled(original, declared, reach)
            elif level is None:
                column[:] = original - 0.5
            else:
                column[:] = original == level
        return np.asarray(np.rint(placed * UNIT))

    def is_past_bounds(self, values: Matrix) -> Flags:
        """Mark the cells of these rows that lie outside their column's bounds."""
        low, high = np.transpose([self.schema.of(name).bounds or (-np.inf, np.inf) for name in self.variables])
        return np.asarray((values < low) | (values > high))

    @property
    def _squares(self) -> Matrix:
        return np.asarray(np.sum([_SQUARES[self.schema.of(name).kind] for name in self.variables], axis=0))


def half_range(declared: Column) -> float:
    return (declared.bounds[1] - declared.bounds[0]) / 2 if declared.bounds else 1.0


def scaled(values: Matrix, declared: Column, reach: float = 1) -> Matrix:
    """Scale a number so that its bounds are at −1 and 1, and clip it to ±`reach`."""
    assert declared.bounds is not None
    low, high = declared.bounds
    margin = (reach - 1) * half_range(declared)
    within = np.clip(values, low - margin, high + margin)  # first, so that a huge value cannot overflow
    return np.asarray(np.clip(2 * (within - low) / (high - low) - 1, -reach, reach))


def weighted(sums: Any, weights: Any) -> NDArray[np.object_]:
    """Multiply whole numbers by floats exactly, as fractions. A rounding error would add to the sensitivity."""
    pairs = np.broadcast(np.asarray(sums, object), np.asarray(weights, float))
    return np.array([int(total) * Fraction(weight) for total, weight in pairs], object).reshape(pairs.shape)
