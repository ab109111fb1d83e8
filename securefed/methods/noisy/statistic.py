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
"""The most terms, by the highest order of the products that are summed."""
SITE_WEIGHT = 2**12
"""The factor for the entries under "sites". They depend only on a site's noisy centre, which is already private, so
they are made large enough to stand out from the sum's noise."""

# How the privacy cost is divided. The second moments get what remains.
_SHARE_OF_CENTRE, _SHARE_OF_COUNT, _SHARE_OF_FLOW, _SHARE_OF_THIRD = 0.1, 0.01, 0.02, 0.6
_SHARE_OF_ROUNDING = 1e-4
_ROWS_PER_NOISE = 4
"""A site takes part only if its rows are this many standard deviations of the noise in their count."""
_CHUNK = 2048  # so many products of three terms, each up to 2^14, add up exactly in a float64


@dataclass(frozen=True)
class EntryWeights:
    """The factor by which each entry is multiplied before the noise is added.

    All entries get the same noise, so an entry with a larger factor is more precise. The factors are chosen so that
    one row moves the whole vector by a length of at most 1.
    """

    box: Box
    cost: float
    pooled: bool
    third: bool

    @property
    def size(self) -> int:
        """The number of terms. Pooled rows are not centred, and so get one more term, which is always 1."""
        return len(self.box.terms) + self.pooled

    @property
    def radius_squared(self) -> float:
        return self.box.corner_squared + 1 if self.pooled else self.box.radius_squared

    @property
    def count(self) -> float:
        return math.sqrt(_SHARE_OF_COUNT)

    @property
    def flow(self) -> float:
        """The factor for the counts of rows that were clipped, pulled in or dropped."""
        return math.sqrt(_SHARE_OF_FLOW)

    def of_order(self, order: int) -> float:
        """Return the factor for the square or the cube of a single term."""
        share = _SHARE_OF_THIRD if self.third else 0
        if order == 2:
            share = 1 - share - _SHARE_OF_COUNT - _SHARE_OF_FLOW - _share_of_centre(self.pooled)
        return math.sqrt(share / self.radius_squared**order) * SLACK

    def of_cells(self, order: int) -> Matrix:
        """Return the factor for each distinct product of terms.

        A product such as ab stands for both ab and ba, so its factor grows with the root of how often it occurs in
        the whole tensor. The noise is then the same in every direction.
        """
        distinct = 1 + (np.diff(cells(self.size, order)) != 0).sum(axis=1)
        return np.asarray(
            self.of_order(order) * np.sqrt(np.where(distinct == order, math.factorial(order), 2 * distinct - 1))
        )

    def tensor(self, sums: dict[str, Any], order: int) -> Matrix:
        """Read the sums of products of one order from a total."""
        return symmetric(self.size, cells(self.size, order), sums[f"order {order}"] / self.of_cells(order))

    @cached_property
    def centring(self) -> Mechanism:
        """The noise for a site's centre: its row count and its terms' sums. The site adds it all, and sends neither."""
        length = math.sqrt(self.box.corner_squared + 1) / SLACK
        return Mechanism(length, (_SHARE_OF_CENTRE - _SHARE_OF_ROUNDING) * self.cost, length=len(self.box.terms) + 1)

    @property
    def fewest_rows(self) -> float:
        """A site with fewer rows adds nothing, because its noisy centre would be too far from its true mean."""
        return max(_ROWS_PER_NOISE * self.centring.noise_std(1), 2)


class PrivateMoments(PrivateStatistic):
    """Sums of products of two or three clipped terms, and counts of the rows that were clipped or dropped.

    Centring on a site's exact mean would let one row change what every other row adds. So the site first releases a
    noisy mean to itself, and centres on that.
    """

    name = PRIVATE_MOMENTS

    pooled: bool = False
    """Do not centre: the rows are to be treated as one table."""
    third: bool = False
    """Also sum the products of three terms."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "with noise: the sums of products of two or three clipped columns, and how many rows were used, clipped or "
            "had a missing value"
        )

    def label(self) -> str:
        orders = "two and three" if self.third else "two"
        return f"noisy sums of products of {orders} clipped columns, with noisy counts of rows"

    def weights(self, coverage: Coverage) -> EntryWeights:
        return EntryWeights(Box(coverage.schema, coverage.variables), self.cost, self.pooled, self.third)

    def sensitivity(self) -> float:
        """Return the L2 sensitivity once the noisy centre is fixed. The rest of the cost pays for the centre."""
        return math.sqrt(1 - _share_of_centre(self.pooled))

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        weights = self.weights(coverage)
        size, most = len(weights.box.terms), MOST_TERMS[self._orders[-1]]
        if size > most:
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
        # The error in the centre inflates the sums of products. The site subtracts the expected inflation, and reports
        # the variance of what remains, so that the coordinator can widen the standard errors.
        excess = (np.eye(len(centre)) + np.outer(centre, centre)) * weights.centring.noise_std(1) ** 2 / count
        sums, at = self.about(rows, centre), cells(len(centre), 2).T
        sums["order 2"] -= [*map(Fraction, excess[*at] * weights.of_cells(2))]
        variance = (excess.diagonal().mean() * weights.of_order(2)) ** 2
        return sums | {"sites": np.array([0, min(SITE_WEIGHT * variance, self.encoding.bound)])}

    def without_noise(self, rows: Rows) -> dict[str, Any]:
        if self.pooled:
            return self.compute(rows)
        terms = self.weights(rows.coverage).box.place(complete_rows(rows))
        return self.about(rows, terms.sum(axis=0) / max(len(terms), 1) / UNIT)

    def about(self, rows: Rows, centre: Matrix) -> dict[str, Any]:
        """Return the sums about this centre. What a row adds depends on no other row, which bounds the sensitivity."""
        weights, values = self.weights(rows.coverage), complete_rows(rows)
        terms = weights.box.place(values) - np.rint(centre * UNIT)
        if self.pooled:
            terms = np.column_stack([terms, np.full(len(terms), UNIT)])
        terms, is_far = _pulled_in(terms, weights.radius_squared)
        declared = map(rows.coverage.schema.of, rows.coverage.variables)
        low, high = np.transpose([column.bounds or (-np.inf, np.inf) for column in declared])
        # A row is counted once at most: for its first clipped column, or else for having been pulled in.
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


def _share_of_centre(pooled: bool) -> float:
    return 0 if pooled else _SHARE_OF_CENTRE


def complete_rows(rows: Rows) -> Matrix:
    values = np.column_stack([rows[name] for name in rows.columns])
    return np.asarray(values[~np.isnan(values).any(axis=1)])


def _noisy_centre(terms: Matrix, mechanism: Mechanism) -> tuple[Matrix, float]:
    """Return the noisy means and row count."""
    exact = [Fraction(len(terms)), *(Fraction(int(total), UNIT) for total in terms.sum(axis=0))]
    noise, step = discrete_gaussian(Stream(new_seed()), mechanism.scale, len(exact)), Fraction(mechanism.step)
    count, *sums = (float((round(true / step) + int(drawn)) * step) for true, drawn in zip(exact, noise, strict=True))
    return np.clip(np.array(sums) / max(count, 1), -1, 1), count


def _pulled_in(terms: Matrix, radius_squared: float) -> tuple[Matrix, Flags]:
    """Shorten the rows that are longer than the radius, and mark them."""
    squares, most = np.square(terms).sum(axis=1), radius_squared * UNIT**2
    is_far = squares > most
    terms[is_far] = np.trunc(terms[is_far] * (np.sqrt(most / squares[is_far]) * SLACK)[:, None])
    return terms, is_far


def _products(terms: Matrix, order: int) -> Any:
    """Return each cell's sum as a Python integer."""
    size = terms.shape[1]
    first, second = cells(size, 2).T
    step = _CHUNK if order == 3 else _CHUNK * UNIT
    total = np.zeros((len(first), size) if order == 3 else (size, size), object)
    for start in range(0, len(terms), step):
        chunk = terms[start : start + step]
        left = chunk[:, first] * chunk[:, second] if order == 3 else chunk
        total += (left.T @ chunk).astype(np.int64)
    if order == 2:
        return total[first, second]
    return total[np.arange(size) >= second[:, None]]  # each pair with every later term, which is the order of `cells`
