"""What a site sends for private effects and discovery: sums of products of its clipped rows, and a few counts."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from securefed.analysis.private_table import PrivateStatistic
from securefed.array_types import Flags, Matrix
from securefed.crypto.stream import Stream, new_seed
from securefed.errors import InputError
from securefed.methods.noisy.box import SLACK, UNIT, Box, weighted
from securefed.privacy.mechanism import Mechanism
from securefed.privacy.sampler import discrete_gaussian
from securefed.tables.coverage import Coverage
from securefed.tables.questions import PRIVATE_MOMENTS
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cell_count, cells, symmetric

MOST_TERMS = {2: 200, 3: 40}
"""By the highest order that is summed."""
SITE_WEIGHT = 2**12
"""Of the numbers that come from a site's noisy centre alone, which further noise need not hide."""

_SHARE_OF_CENTRE, _SHARE_OF_COUNT, _SHARE_OF_FLOW, _SHARE_OF_THIRD = 0.1, 0.01, 0.02, 0.6
_SHARE_OF_ROUNDING = 1e-4
_ROWS_PER_NOISE = 4
_CHUNK = 2048  # so many products of three terms, each up to 2^14, add up exactly in a float64


@dataclass(frozen=True)
class Weights:
    """How the sensitivity of 1 is divided among the entries, by which each is multiplied before the noise is added."""

    box: Box
    cost: float
    pooled: bool
    third: bool

    @property
    def size(self) -> int:
        """Pooled rows have one more term, which is always 1."""
        return len(self.box.terms) + self.pooled

    @property
    def radius_squared(self) -> float:
        return self.box.corner_squared + 1 if self.pooled else self.box.radius_squared

    @property
    def count(self) -> float:
        return math.sqrt(_SHARE_OF_COUNT)

    @property
    def flow(self) -> float:
        return math.sqrt(_SHARE_OF_FLOW)

    def of_order(self, order: int) -> float:
        """For a cell in which one term is repeated throughout."""
        share = _SHARE_OF_THIRD * self.third
        if order == 2:
            share = 1 - share - _SHARE_OF_COUNT - _SHARE_OF_FLOW - _SHARE_OF_CENTRE * (not self.pooled)
        return math.sqrt(share / self.radius_squared**order) * SLACK

    def of_cells(self, order: int) -> Matrix:
        """A cell counts as often as it stands in the whole tensor. The noise is then the same in every direction."""
        distinct = 1 + (np.diff(cells(self.size, order)) != 0).sum(axis=1)
        return np.asarray(
            self.of_order(order) * np.sqrt(np.where(distinct == order, math.factorial(order), 2 * distinct - 1))
        )

    def tensor(self, sums: dict[str, Any], order: int) -> Matrix:
        """Read the sums of products of one order from a total."""
        return symmetric(self.size, cells(self.size, order), sums[f"order {order}"] / self.of_cells(order))

    @cached_property
    def centring(self) -> Mechanism:
        """Of the row count and the terms' sums, which the site makes private by itself and does not send."""
        length = math.sqrt(self.box.corner_squared + 1) / SLACK
        return Mechanism(length, (_SHARE_OF_CENTRE - _SHARE_OF_ROUNDING) * self.cost, length=len(self.box.terms) + 1)

    @property
    def fewest_rows(self) -> float:
        """With fewer, a site's noisy centre would be too far from its true one."""
        return max(_ROWS_PER_NOISE * self.centring.noise_std(1), 2)


class PrivateMoments(PrivateStatistic):
    """Centring on a site's exact mean would let one row move all the others, so the site centres on a noisy one."""

    name = PRIVATE_MOMENTS

    pooled: bool = False
    """Do not centre: the rows are to be treated as one table."""
    third: bool = False

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "with noise: the sums of products of two or three clipped columns, and how many rows were used, clipped or "
            "had a gap"
        )

    def label(self) -> str:
        return f"noisy sums of products of two{' and three' * self.third} clipped columns, with noisy counts of rows"

    def weights(self, coverage: Coverage) -> Weights:
        return Weights(Box(coverage.schema, coverage.variables), self.cost, self.pooled, self.third)

    def sensitivity(self) -> float:
        """Given the centre."""
        return math.sqrt(1 - _SHARE_OF_CENTRE * (not self.pooled))

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        weights = self.weights(coverage)
        if (size := len(weights.box.terms)) > (most := MOST_TERMS[self._orders[-1]]):
            raise InputError(
                f"under privacy, {size} columns and levels are more than the limit of {most}; use fewer", "not-allowed"
            )
        products = {f"order {order}": np.zeros(cell_count(weights.size, order, "full")) for order in self._orders}
        return {"rows": 0, "flow": np.zeros(len(coverage.variables) + 2), "sites": np.zeros(2), **products}

    def compute(self, rows: Rows) -> dict[str, Any]:
        weights = self.weights(rows.coverage)
        if self.pooled:
            return self.about(rows, np.zeros(len(weights.box.terms)))
        centre, count = _noisy_centre(weights.box.place(complete_rows(rows)), weights.centring)
        if count < weights.fewest_rows:
            return self.shape(rows.coverage) | {"sites": np.array([SITE_WEIGHT, 0])}
        # An error in the centre adds to the products. Its mean is taken off, and its variance is reported.
        excess = (np.eye(len(centre)) + np.outer(centre, centre)) * weights.centring.noise_std(1) ** 2 / count
        sums, at = self.about(rows, centre), cells(len(centre), 2).T
        sums["order 2"] -= [*map(Fraction, excess[*at] * weights.of_cells(2))]
        variance = (excess.diagonal().mean() * weights.of_order(2)) ** 2
        return sums | {"sites": np.array([0, min(SITE_WEIGHT * variance, self.encoding.bound)])}

    def without_noise(self, rows: Rows) -> dict[str, Any]:
        terms = self.weights(rows.coverage).box.place(complete_rows(rows))
        return self.about(rows, terms.sum(axis=0) / max(len(terms), 1) / UNIT * (not self.pooled))

    def about(self, rows: Rows, centre: Matrix) -> dict[str, Any]:
        """Return the sums about this centre. Each row adds what it would add alone."""
        weights, values = self.weights(rows.coverage), complete_rows(rows)
        terms = weights.box.place(values) - np.rint(centre * UNIT)
        terms = np.column_stack([terms, np.full(len(terms), UNIT)]) if self.pooled else terms
        terms, is_far = _pulled_in(terms, weights.radius_squared)
        declared = map(rows.coverage.schema.of, rows.coverage.variables)
        low, high = np.transpose([column.bounds or (-np.inf, np.inf) for column in declared])
        # A row counts for the first thing that was done to it, and so once at most.
        changed = np.column_stack([(values < low) | (values > high), is_far])
        flow = np.bincount(changed.argmax(axis=1)[changed.any(axis=1)], minlength=changed.shape[1])
        products = {
            f"order {order}": weighted(_products(terms, order), weights.of_cells(order) / UNIT**order)
            for order in self._orders
        }
        flows = weighted([*flow, len(rows) - len(values)], weights.flow)
        return {"rows": len(values) * Fraction(weights.count), "flow": flows, "sites": np.zeros(2), **products}

    @property
    def _orders(self) -> tuple[int, ...]:
        return (2, 3) if self.third else (2,)


def complete_rows(rows: Rows) -> Matrix:
    values = np.column_stack([rows[name] for name in rows.columns])
    return np.asarray(values[~np.isnan(values).any(axis=1)])


def _noisy_centre(terms: Matrix, mechanism: Mechanism) -> tuple[Matrix, float]:
    """Return the noisy means and row count."""
    exact = [Fraction(len(terms)), *(Fraction(int(total), UNIT) for total in terms.sum(axis=0))]
    noise, step = discrete_gaussian(Stream(new_seed()), mechanism.scale, len(exact)), Fraction(mechanism.step)
    count, *sums = (float((round(own / step) + int(drawn)) * step) for own, drawn in zip(exact, noise, strict=True))
    return np.clip(np.array(sums) / max(count, 1), -1, 1), count


def _pulled_in(terms: Matrix, radius_squared: float) -> tuple[Matrix, Flags]:
    """Shorten the rows that are longer than the radius, and mark them."""
    squares, most = np.square(terms).sum(axis=1), radius_squared * UNIT**2
    is_far = squares > most
    terms[is_far] = np.trunc(terms[is_far] * (np.sqrt(most / squares[is_far]) * SLACK)[:, None])
    return terms, is_far


def _products(terms: Matrix, order: int) -> Any:
    """Return each cell's sum as a Python integer."""
    first, second = cells(size := terms.shape[1], 2).T
    step = _CHUNK if order == 3 else _CHUNK * UNIT
    total = np.zeros((len(first), size) if order == 3 else (size, size), object)
    for start in range(0, len(terms), step):
        chunk = terms[start : start + step]
        left = chunk[:, first] * chunk[:, second] if order == 3 else chunk
        total += (left.T @ chunk).astype(np.int64)
    # Each pair with every later term is the order of `cells`.
    return total[np.arange(size) >= second[:, None]] if order == 3 else total[first, second]
