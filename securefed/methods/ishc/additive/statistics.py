"""What a site sends for the later stages of `method="auto"`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.screening.rule_counts import NOISY_COUNTS
from securefed.analysis.statistic import Statistic
from securefed.array_types import Matrix
from securefed.methods.ishc.additive import entropy
from securefed.methods.ishc.statistics import AdjustedCumulants
from securefed.methods.linear.combinations import Combined
from securefed.methods.linear.splines import KNOT_COUNTS, Spline
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows

BIN_EDGES = np.sinh(np.linspace(-math.asinh(8), math.asinh(8), 33))
"""In standard deviations from the mean. The bins are narrow where most values are."""


class EntropyMoments(Combined):
    """For each combination, the sums of bounded functions from which `entropy.py` estimates its entropy."""

    name = "entropy moments"
    is_optional = True

    splines: Sequence[Spline]

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            f"if the first graph is in doubt: {entropy.MOMENTS} sums of slowly growing functions for each of some "
            "tens or hundreds of residuals, a few times"
        )

    def label(self) -> str:
        return "the entropies of the residuals of nearby causal orders"

    def moment(self) -> tuple[int, int]:
        """Count as third moments, as the fit check's similar functions do."""
        return 3, 1

    def added_splines(self) -> Sequence[Spline]:
        return self.splines

    def shape(self, coverage: Coverage) -> Matrix:
        return np.zeros((len(self.weights), entropy.MOMENTS))

    def compute(self, rows: Rows) -> Matrix:
        sums = self.shape(rows.coverage)
        for residuals, weights in self.chunks(rows, len(self.weights)):
            sums += entropy.moment_sums(residuals, weights)
        return sums


class SplineProducts(AdjustedCumulants):
    """The sums of products of the columns, their splines' pieces, and the categories' levels."""

    name = "spline products"
    is_optional = True

    splines: Sequence[Spline]

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.third, self.fourth) != ("none", "none"):
            raise ValueError("the pieces of splines have no third or fourth cumulants")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        pieces = max(KNOT_COUNTS) - 2
        most = math.comb((1 + pieces) * len(coverage.variables) + 1, 2)
        return f"if straight effects do not fit: the covariance of the columns and of their splines (up to {most:,})"

    def label(self) -> str:
        return "the covariance of the columns and their splines"

    def added_splines(self) -> Sequence[Spline]:
        return self.splines


class KnotCounts(Statistic):
    """How many rows fall into each of the bins of `BIN_EDGES`, for each named column. The splines' knots follow."""

    name = "knot counts"
    encoding = NOISY_COUNTS
    is_table_of_counts = True
    needs_independent_rows = True

    names: tuple[str, ...]
    means: tuple[Annotated[float, msgspec.Meta(ge=-1e60, le=1e60)], ...]
    spreads: tuple[Annotated[float, msgspec.Meta(ge=1e-60, le=1e60)], ...]

    def __post_init__(self) -> None:
        if not len(set(self.names)) == len(self.names) == len(self.means) == len(self.spreads):
            raise ValueError("each column must be named once, with one mean and one spread")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return f"if straight effects do not fit: for each column, the counts of rows in {len(BIN_EDGES) - 1} bins"

    def label(self) -> str:
        return "a histogram of each continuous column"

    def shape(self, coverage: Coverage) -> Any:
        return np.zeros((len(self.names), len(BIN_EDGES) - 1))

    def compute(self, rows: Rows) -> Any:
        counts = self.shape(rows.coverage)
        for of_column, name, mean, spread in zip(counts, self.names, self.means, self.spreads, strict=True):
            # The outermost bins also take the values beyond them.
            bins = np.searchsorted(mean + spread * BIN_EDGES[1:-1], rows[name])
            of_column += np.bincount(bins, rows.weights, len(of_column))
            of_column += rows.blur.count_noise(noise_labels(name, range(len(of_column)), f"knots {mean} {spread}"))
        return counts
