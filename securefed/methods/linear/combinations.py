"""Linear combinations of the columns, such as residuals.

The coordinator sends a combination as one coefficient for each term, and a site computes it for each of its rows.
The terms are first the numeric and binary columns, and then an indicator for each level of a category but its first.
Some statistics add the pieces of splines after those.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Annotated

import msgspec
import numpy as np
from scipy.linalg import block_diag

from securefed.analysis.profile import Profile
from securefed.analysis.statistic import Statistic
from securefed.analysis.terms import Term, terms_of
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, quoted
from securefed.methods.linear.covariance import Covariance
from securefed.methods.linear.splines import Spline
from securefed.methods.linear.statistic import FURTHER_EQUATIONS
from securefed.tables.collinearity import correlation
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.tensor_cells import cells

MAX_WEIGHTS = 200_000
Weights = list[list[Annotated[float, msgspec.Meta(ge=-1e60, le=1e60)]]]


class Combined(Statistic):
    """A statistic of linear combinations of the columns, which a site centres on its own means.

    The coordinator scales each combination to a variance near 1, so that the sums fit the encoding.
    """

    encoding = Encoding(2.0**50, 2.0**-40)
    counted_with = FURTHER_EQUATIONS
    needs_independent_rows = True

    weights: Weights
    """[combination, term]: the coefficients. These are public, unlike the rows' secret weights."""

    def __post_init__(self) -> None:
        if not 0 < sum(map(len, self.weights)) <= MAX_WEIGHTS:
            raise ValueError(
                f"the parameter 'weights', which lists linear combinations of the columns, must hold from 1 to "
                f"{MAX_WEIGHTS:,} coefficients in all"
            )

    def moment(self) -> tuple[int, int]:
        return 2, 1

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [cells(len(coverage.variables), 2)]

    def added_splines(self) -> Sequence[Spline]:
        """Return the splines whose pieces are further terms. A statistic that overrides this needs its own name."""
        return ()

    def chunks(self, rows: Rows, width: int) -> Iterator[tuple[Matrix, Matrix]]:
        """Yield the combinations' values [combination, row] for a few rows at a time, with those rows' secret weights.

        `width` is how many numbers the caller will compute from each row. It sets the size of a chunk.
        """
        terms, splines = terms_of(rows.coverage), self.added_splines()
        size = len(terms) + sum(spline.size for spline in splines)
        if any(len(weights) != size for weights in self.weights):
            raise not_allowed("a combination does not have one weight for each term")
        if any(spline.column not in rows.columns or rows.has_levels(spline.column) for spline in splines):
            raise not_allowed("a spline needs a column of measurements")
        column_means = dict(zip(rows.columns, rows.mean, strict=True))
        columns, means = [], []
        for name, level in terms:
            if level is None:
                columns.append(rows[name])
                means.append(column_means[name])
            else:
                indicator = (rows[name] == level).astype(float)
                columns.append(indicator)
                means.append(rows.weights @ indicator / rows.count)
        for spline in splines:
            pieces = spline.pieces(rows[spline.column])
            columns += list(pieces)
            means += list(pieces @ rows.weights / rows.count)
        weights, step = np.array(self.weights), rows.chunk_rows(width)
        for start in range(0, len(rows), step):
            centred = np.array([column[start : start + step] for column in columns]) - np.c_[means]
            yield weights @ centred, rows.weights[start : start + step]


@dataclass(frozen=True, eq=False)
class Nodes:
    """The variables of a graph: the scaled numeric and binary columns, and then the pieces of any splines.

    If categories are held fixed, each node is its column's residual after regression on the categories' levels.
    """

    names: list[str]
    """A piece has the name of its column."""
    covariance: Covariance
    basis: Matrix
    """[node, term]: each node as a combination of the terms."""
    splines: Sequence[Spline] = ()

    @classmethod
    def plain(cls, profile: Profile, names: Sequence[str], covariance: Covariance) -> Nodes:
        """Return the nodes of an analysis that holds no category fixed."""
        return cls(list(names), covariance, scaled_terms(profile, list(map(Term, names))))

    @classmethod
    def given_levels(
        cls, profile: Profile, terms: Sequence[Term], scatter: Matrix, splines: Sequence[Spline] = ()
    ) -> Nodes:
        """Return the nodes with the categories held fixed.

        Args:
            scatter: The sums of products of the scaled `terms` and the splines' pieces, about each site's own means.
        """
        pieces = [spline.column for spline in splines for _ in range(spline.size)]
        is_level = np.array([term.level is not None for term in terms] + [False] * len(pieces))
        levels, across = scatter[is_level][:, is_level], scatter[is_level][:, ~is_level]
        explained, _, rank, _ = np.linalg.lstsq(levels, across, rcond=1e-12)
        freedom = profile.rows - profile.sites - rank
        matrix = (scatter[~is_level][:, ~is_level] - across.T @ explained) / freedom
        if np.linalg.eigvalsh(matrix)[0] < 1e-10 * matrix.diagonal().max():
            names = dict.fromkeys(term.column for term in terms)
            raise InputError(
                f"the columns {quoted(names)} are collinear: some of them determine another; leave one out"
            )
        covariance = Covariance.of_sums(
            profile, matrix, np.full(matrix.shape, freedom), np.ones((1, len(matrix)), bool)
        )
        scaled = scaled_terms(profile, terms, splines)
        names_of_nodes = [term.column for term in terms if term.level is None] + pieces
        return cls(names_of_nodes, covariance, scaled[~is_level] - explained.T @ scaled[is_level], splines)

    @property
    def column_count(self) -> int:
        """How many of the nodes are columns, and not pieces."""
        return len(self.names) - sum(spline.size for spline in self.splines)

    @property
    def column_names(self) -> list[str]:
        return self.names[: self.column_count]

    def spline_of(self, column: int) -> Spline | None:
        return next((spline for spline in self.splines if spline.column == self.names[column]), None)

    def pieces_of(self, column: int) -> list[int]:
        return [node for node in range(self.column_count, len(self.names)) if self.names[node] == self.names[column]]

    def named(self, marked: Flags) -> list[str]:
        return list(compress(self.names, marked))

    def residual(self, node: int, predictors: Sequence[int]) -> Matrix:
        """Return a node's residual after regression on other nodes, as a combination of the nodes."""
        weights = np.zeros(len(self.names))
        weights[node] = 1
        if predictors:
            weights[list(predictors)] = -self.covariance.regress(node, predictors)[0]
        return weights

    def in_order(self, order: Sequence[int]) -> Matrix:
        """Return each node's residual after regression on all the nodes before it, as one combination in each row."""
        arranged, spread = np.ix_(order, order), np.sqrt(self.covariance.matrix.diagonal())
        weights = np.zeros((len(order), len(order)))
        weights[arranged] = np.linalg.inv(np.linalg.cholesky(correlation(self.covariance.matrix)[arranged]))
        return np.asarray(weights / weights.diagonal()[:, None] * np.outer(spread, 1 / spread))

    def spreads(self, combinations: Matrix) -> Matrix:
        """Return the standard deviation of each combination of the nodes."""
        return np.asarray(np.sqrt(((combinations @ self.covariance.matrix) * combinations).sum(axis=1)))

    def standardised(self, combinations: Matrix) -> Matrix:
        """Turn combinations of the nodes into combinations of the terms, as a site takes them, each with variance 1."""
        return np.asarray(combinations / self.spreads(combinations)[:, None] @ self.basis)


def scaled_terms(profile: Profile, chosen: Sequence[Term], splines: Sequence[Spline] = ()) -> Matrix:
    """Return each chosen term as a combination, divided by its column's scale, and then each piece of the splines.

    Indicators and pieces are not scaled.
    """
    scale = dict(zip(profile.variables, profile.scales.scale, strict=True))
    terms = terms_of(profile.coverage)
    weights = np.zeros((len(chosen), len(terms)))
    for row, term in zip(weights, chosen, strict=True):
        row[terms.index(term)] = 1 / scale[term.column] if term.level is None else 1
    return np.asarray(block_diag(weights, np.eye(sum(spline.size for spline in splines))))
