"""The site's side of the fit check: sums of bounded functions of the residuals, and of each edge's score."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from securefed.array_types import Matrix, Position
from securefed.methods.linear.combinations import Combined
from securefed.methods.linear.splines import Spline
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows

FEATURES = 3

Pairs = list[tuple[Position, Position]]


class FitSums(Combined):
    """Sums of the residuals' features and of their products. A residual r has 2 tanh(r/2), tanh r and exp(−r²/2).

    The features are bounded, because otherwise one row in the tails of two independent residuals could fail the pair.
    They are smooth, because the sum of a clipped r, subtracted from the covariance, would reveal the clipped rows.
    """

    name = "fit check"

    pairs: Pairs
    """The pairs of residuals to test for independence, as positions in `weights`."""
    slopes: Pairs
    """For each edge, two positions in `weights`: the cause's residual on the effect's other causes, and the effect's
    residual on all its causes. Their product is a row's score for the edge's weight."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(max(pair) >= len(self.weights) for pair in (*self.pairs, *self.slopes)):
            raise ValueError("'pairs' or 'slopes' names a combination that 'weights' does not have")

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "sums of bounded functions of a graph's residuals: 12 for each residual, and 9 for each pair (up to "
            f"{math.comb(len(coverage.variables), 2):,}); for each edge, one number for how far the sites disagree "
            "and one for its robust error"
        )

    @staticmethod
    def most_numbers(variables: int) -> int:
        return 12 * variables + (FEATURES**2 + 2) * math.comb(variables, 2)

    def label(self) -> str:
        return "the residuals' sums for the fit check"

    def moment(self) -> tuple[int, int]:
        """Count as third moments: together with r itself, the features single out an extreme row as well as r² does."""
        return 3, 1

    @property
    def tested(self) -> list[int]:
        """The positions of the residuals that are in some pair."""
        return sorted({member for pair in self.pairs for member in pair})

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        return {
            "own": np.zeros((len(self.tested), math.comb(FEATURES + 1, 2))),
            "with residual": np.zeros((len(self.tested), FEATURES)),
            "derivatives": np.zeros((len(self.tested), FEATURES)),
            "across": np.zeros((len(self.pairs), FEATURES, FEATURES)),
            "disagreement": np.zeros(len(self.slopes)),
            "squared scores": np.zeros(len(self.slopes)),
        }

    def compute(self, rows: Rows) -> dict[str, Any]:
        tested, count = self.tested, rows.count
        causes, effects = np.array(self.slopes, np.intp).reshape(-1, 2).T
        products = np.zeros((FEATURES * len(tested),) * 2)
        totals, with_residual, derivatives = np.zeros((3, len(tested), FEATURES))
        scores, squared_scores, score_variances = np.zeros((3, len(causes)))
        squares = np.zeros(len(self.weights))
        for values, weights in self.chunks(rows, len(self.weights) + len(products)):
            residuals = values[tested]
            features, slopes = _features(residuals, weights)
            totals += features @ weights
            with_residual += (features @ (residuals * weights)[:, :, None])[:, :, 0]
            flat = np.multiply(features, np.sqrt(weights), out=features).reshape(len(products), len(weights))
            products += flat @ flat.T
            derivatives += slopes
            terms = values[causes] * values[effects]
            scores += terms @ weights
            terms *= terms
            squared_scores += terms @ weights
            score_variances += terms @ np.square(weights)
            squares += np.square(values) @ weights
        blocks = (products - np.outer(totals, totals) / count).reshape(totals.shape * 2).swapaxes(1, 2)
        first, second = np.searchsorted(tested, np.array(self.pairs, np.intp).reshape(-1, 2).T)
        # The larger of the robust and the classical variance, since at a small site the robust one can be near 0.
        variances = np.maximum(score_variances, squares[causes] * squares[effects] / rows.effective_rows)
        return {
            "own": blocks[range(len(tested)), range(len(tested))][:, *np.triu_indices(FEATURES)],
            "with residual": with_residual,
            # Multiplied by the site's own variance. For Gaussian noise they then equal "with residual" (Stein's lemma).
            "derivatives": derivatives * squares[tested, None] / count,
            "across": blocks[first, second],
            "disagreement": scores**2 / np.maximum(variances, 1e-12),
            "squared scores": squared_scores,
        }


class SplineFitSums(FitSums):
    """The fit check of a graph with curved effects, whose residuals also subtract pieces of splines."""

    name = "spline fit check"

    splines: Sequence[Spline]

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return "if straight effects do not fit: the sums of the fit check, for a graph with curved effects"

    def added_splines(self) -> Sequence[Spline]:
        return self.splines


def as_from_fewer_rows(sums: Mapping[str, Matrix], inflation: float) -> dict[str, Matrix]:
    """Scale the features' blurred sums down to the number of unweighted rows that would be equally precise."""
    return {**sums, **{name: sums[name] / inflation for name in ("own", "with residual", "derivatives", "across")}}


def _features(residuals: Matrix, weights: Matrix) -> tuple[Matrix, Matrix]:
    """Return the features [residual, feature, row], and the weighted sums of their derivatives."""
    features = np.empty((len(residuals), FEATURES, len(weights)))
    wide, narrow, bump = features.swapaxes(0, 1)
    half = np.tanh(residuals / 2)
    squared = half * half
    np.multiply(half, 2, out=wide)
    np.divide(wide, 1 + squared, out=narrow)
    np.exp(-0.5 * residuals * residuals, out=bump)
    people = weights.sum()
    derivatives = [people - squared @ weights, people - (narrow * narrow) @ weights, -(residuals * bump) @ weights]
    return features, np.column_stack(derivatives)
