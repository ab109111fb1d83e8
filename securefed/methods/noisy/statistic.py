"""What a site sends for private effects and discovery: sums of products of its rows, and a few counts.

One row may move the sums only so far, so something must be done about a value that is past its column's bounds.

- If the column is a treatment or a covariate, the row is left out. Choosing rows by a regression's predictors does not
  bias its slopes, whereas clipping them does.
- In any other column, leaving the row out would bias the slopes too. The value is kept as far as the sensitivity
  allows, and is clipped only beyond that. The site also sums the rows that it did clip, so that the standard errors
  can allow for what was cut off.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from securefed.analysis.private_table import PrivateStatistic, sum_within_limit
from securefed.array_types import Flags, Indices, Matrix
from securefed.crypto.stream import Stream, new_seed
from securefed.errors import InputError
from securefed.forking import cached_property
from securefed.methods.noisy.box import SLACK, UNIT, Box, weighted
from securefed.privacy.mechanism import Mechanism
from securefed.privacy.sampler import discrete_gaussian
from securefed.tables.coverage import Coverage
from securefed.tables.questions import PRIVATE_MOMENTS
from securefed.tables.rows import Rows, not_allowed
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
_REACH = 2
"""How far a term may lie from the site's centre. That is the whole width of its bounds."""
EXCESS_BANDS = np.array([1, 31])
"""What is clipped from a value is summed in two bands of these widths, in halves of the bounds' width. The narrow band
measures a small excess precisely, and the wide one takes what lies beyond it."""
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
        if not self.pooled:
            return self.box.radius_squared
        # This is enough for a row in a corner of the box, together with its part of `_sums_of_clipped`.
        corner = self.box.corner_squared + 1
        return math.sqrt(corner * (corner + 1))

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
    """Sums of products of two or three terms, and counts of the rows that were clipped or dropped.

    Centring on a site's exact mean would let one row change what every other row adds. So the site first releases a
    noisy mean to itself, and centres on that.
    """

    name = PRIVATE_MOMENTS

    pooled: bool = False
    """Do not centre: the rows are to be treated as one table."""
    third: bool = False
    """Also sum the products of three terms."""
    predictors: tuple[str, ...] = ()
    """The columns in which a value past the bounds leaves its row out."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "with noise: the sums of products of two or three clipped columns; the sums of the rows that were clipped; "
            "and how many rows were used, were past their bounds or had a missing value"
        )

    def label(self) -> str:
        orders = "two and three" if self.third else "two"
        return f"noisy sums of products of {orders} clipped columns, with noisy counts of rows"

    def weights(self, coverage: Coverage) -> EntryWeights:
        return EntryWeights(Box(coverage.schema, coverage.variables), self.cost, self.pooled, self.third)

    def clipped_terms(self, box: Box) -> list[int]:
        """List the positions of the terms that may be clipped."""
        names = [term.column for term in box.terms]
        return [at for at, name in enumerate(names) if box.schema.of(name).bounds and name not in self.predictors]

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
        if not set(self.predictors) <= set(coverage.variables):
            raise not_allowed("a predictor is not among the question's columns")
        products = {f"order {order}": np.zeros(cell_count(weights.size, order, "full")) for order in self._orders}
        products["clipped"] = np.zeros((len(self.clipped_terms(weights.box)), len(EXCESS_BANDS), weights.size))
        return {"rows": 0, "flow": np.zeros(len(coverage.variables) + 2), "sites": np.zeros(2), **products}

    def compute(self, rows: Rows) -> dict[str, Any]:
        weights = self.weights(rows.coverage)
        if self.pooled:
            return self.about(rows, np.zeros(len(weights.box.terms)))
        centre, count = _noisy_centre(self.centre_sums(rows), weights.centring)
        sums = self.about(rows, centre)
        if count < weights.fewest_rows:
            # The counts are still sent, since they may show why the rows are so few.
            return self.shape(rows.coverage) | {"flow": sums["flow"], "sites": np.array([SITE_WEIGHT, 0])}
        # The error in the centre inflates the sums of products. The site subtracts the expected inflation, and reports
        # the variance of what remains, so that the coordinator can widen the standard errors.
        excess = (np.eye(len(centre)) + np.outer(centre, centre)) * weights.centring.noise_std(1) ** 2 / count
        at = cells(len(centre), 2).T
        sums["order 2"] -= [*map(Fraction, excess[*at] * weights.of_cells(2))]
        variance = (excess.diagonal().mean() * weights.of_order(2)) ** 2
        return sums | {"sites": np.array([0, min(SITE_WEIGHT * variance, self.encoding.bound)])}

    def without_noise(self, rows: Rows) -> dict[str, Any]:
        if self.pooled:
            return self.compute(rows)
        count, *sums = map(float, self.centre_sums(rows))
        return self.about(rows, np.array(sums) / (count or 1))

    def centre_sums(self, rows: Rows) -> list[Fraction]:
        """Return the count of the rows in use, and then the sum of each term, clipped to the bounds."""
        box = self.weights(rows.coverage).box

        def sums_of(marked: Flags) -> list[Fraction]:
            values = complete_rows(rows, marked)
            terms = box.place(values[~self._is_left_out(box, values).any(axis=1)])
            return [Fraction(len(terms)), *(Fraction(int(total), UNIT) for total in terms.sum(axis=0))]

        return list(sum_within_limit(rows, sums_of))

    def about(self, rows: Rows, centre: Matrix) -> dict[str, Any]:
        """Return the sums about this centre. What a row adds depends on no other patient, which bounds its effect."""
        sums = sum_within_limit(rows, lambda marked: self._sums(rows, marked, centre))
        return {**sums, "sites": np.zeros(2)}

    def _sums(self, rows: Rows, marked: Flags, centre: Matrix) -> dict[str, Any]:
        weights, values = self.weights(rows.coverage), complete_rows(rows, marked)
        box, incomplete = weights.box, int(marked.sum()) - len(values)
        is_left_out = self._is_left_out(box, values)
        values = values[~is_left_out.any(axis=1)]

        # A pooled row is measured from the middle of the box, and its radius leaves no room beyond the bounds.
        reach = (1 if self.pooled else _REACH) * UNIT
        unclipped = box.place(values, reach=_REACH + 1 + EXCESS_BANDS.sum()) - np.rint(centre * UNIT)
        terms = np.clip(unclipped, -reach, reach)
        excesses = unclipped - terms
        if self.pooled:
            terms = np.column_stack([terms, np.full(len(terms), UNIT)])
        terms, is_far = _pulled_in(terms, weights.radius_squared)

        # A row is counted once at most: for its first column past the bounds, or else for having been pulled in.
        first_terms = [[term.column for term in box.terms].index(name) for name in box.variables]
        flow = _count_first(np.column_stack([excesses[:, first_terms] != 0, is_far]))
        flow[:-1] += _count_first(is_left_out)
        sums: dict[str, Any] = {
            "rows": len(values) * Fraction(weights.count),
            "flow": weighted([*flow, incomplete], weights.flow),
        }
        for order in self._orders:
            sums[f"order {order}"] = weighted(_products(terms, order), weights.of_cells(order) / UNIT**order)
        of_clipped = _sums_of_clipped(terms, excesses[:, self.clipped_terms(box)], weights.radius_squared)
        return sums | {"clipped": weighted(of_clipped, weights.of_order(2) / UNIT**2)}

    def _is_left_out(self, box: Box, values: Matrix) -> Flags:
        """Mark the cells of these rows that are a predictor's, and past its bounds."""
        return np.asarray(box.is_past_bounds(values) & np.isin(box.variables, self.predictors))

    @property
    def _orders(self) -> tuple[int, ...]:
        return (2, 3) if self.third else (2,)


def _share_of_centre(pooled: bool) -> float:
    return 0 if pooled else _SHARE_OF_CENTRE


def complete_rows(rows: Rows, among: Flags | slice = slice(None)) -> Matrix:
    values = np.column_stack([rows[name][among] for name in rows.columns])
    return np.asarray(values[~np.isnan(values).any(axis=1)])


def _count_first(marks: Flags) -> Indices:
    """For each column, count the rows whose first mark is in that column."""
    return np.bincount(marks.argmax(axis=1)[marks.any(axis=1)], minlength=marks.shape[1])


def _sums_of_clipped(terms: Matrix, excesses: Matrix, radius_squared: float) -> Any:
    """For each column of `excesses` and each band, add up each row's terms times what was clipped from that column.

    This costs no further noise. A row of length v uses only (v / radius)⁴ of what it may add to the products of two
    terms, and its part here is scaled down if it would take more than the rest.
    """
    is_clipped = excesses.any(axis=1)
    terms, excesses = terms[is_clipped], excesses[is_clipped]
    near = np.clip(excesses, -UNIT, UNIT)
    in_bands = np.stack([near, np.clip((excesses - near) / EXCESS_BANDS[1], -UNIT, UNIT)], axis=2)
    squares = np.square(terms).sum(axis=1)
    room = np.maximum((radius_squared * UNIT**2) ** 2 * SLACK - squares**2, 0)
    factors = np.minimum(np.sqrt(room / np.maximum(squares, 1) / np.square(in_bands).sum(axis=(1, 2))), 1)
    return np.tensordot(np.trunc(in_bands * factors[:, None, None]).astype(np.int64), terms.astype(np.int64), (0, 0))


def _noisy_centre(exact: list[Fraction], mechanism: Mechanism) -> tuple[Matrix, float]:
    """Take `centre_sums`, and return the noisy means and row count."""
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
