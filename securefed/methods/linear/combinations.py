"""Linear combinations of the columns, such as residuals: how the coordinator names them, and a site makes them.

A combination is a weight for each term. The terms are the columns that are no categories, and then an indicator for
each level of a category but its first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Annotated

import msgspec
import numpy as np

from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, quoted
from securefed.methods.linear.covariance import Covariance
from securefed.methods.regression.model import Term
from securefed.methods.regression.statistics import ModelStatistic
from securefed.tables.collinearity import correlation
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.tensor_cells import cells

MAX_WEIGHTS = 200_000
Weights = list[list[Annotated[float, msgspec.Meta(ge=-1e60, le=1e60)]]]


def terms_of(coverage: Coverage) -> list[Term]:
    numbers = [Term(name) for name in coverage.variables if coverage.schema.of(name).kind != "category"]
    return numbers + [Term(name, level) for name, level in coverage.levels if level]


class Combined(Statistic):
    """A statistic of combinations about the site's own means. The coordinator scales each to a variance near 1."""

    encoding = Encoding(2.0**50, 2.0**-40)
    counted_with = ModelStatistic.counted_with

    weights: Weights

    def __post_init__(self) -> None:
        if not 0 < sum(map(len, self.weights)) <= MAX_WEIGHTS:
            raise ValueError(f"it takes from 1 to {MAX_WEIGHTS:,} weights")

    def moment(self) -> tuple[int, int]:
        return 2, 1

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [cells(len(coverage.variables), 2)]

    def chunks(self, rows: Rows, width: int) -> Iterator[tuple[Matrix, Matrix]]:
        """Yield [combination, row] for a few rows at a time, with the rows' secret weights.

        `width` is how many numbers the caller makes of each row.
        """
        terms = terms_of(rows.coverage)
        if any(len(weights) != len(terms) for weights in self.weights):
            raise not_allowed("a combination does not have one weight for each term")
        columns = [rows[name] if level is None else 1.0 * (rows[name] == level) for name, level in terms]
        own_means = dict(zip(rows.columns, rows.mean, strict=True))
        means = [
            own_means[name] if level is None else rows.weights @ own / len(rows)
            for (name, level), own in zip(terms, columns, strict=True)
        ]
        weights, step = np.array(self.weights), rows.chunk_rows(width)
        for start in range(0, len(rows), step):
            centred = np.array([column[start : start + step] for column in columns]) - np.c_[means]
            yield weights @ centred, rows.weights[start : start + step]


@dataclass(frozen=True, eq=False)
class Nodes:
    """The scaled columns that a graph is over, each less whatever the levels of any categories explain."""

    names: list[str]
    covariance: Covariance
    basis: Matrix
    """[node, term]: each node as a combination."""

    @classmethod
    def plain(cls, session: Session, names: Sequence[str], covariance: Covariance) -> Nodes:
        return cls(list(names), covariance, scaled_terms(session, list(map(Term, names))))

    @classmethod
    def given_levels(cls, session: Session, terms: Sequence[Term], scatter: Matrix) -> Nodes:
        """Take the sums of products of these scaled terms, about the sites' own means."""
        is_level = np.array([term.level is not None for term in terms])
        levels, across = scatter[is_level][:, is_level], scatter[is_level][:, ~is_level]
        explained, _, rank, _ = np.linalg.lstsq(levels, across, rcond=1e-12)
        freedom = session.rows - session.sites_taking_part - rank
        matrix = (scatter[~is_level][:, ~is_level] - across.T @ explained) / freedom
        if np.linalg.eigvalsh(matrix)[0] < 1e-10 * matrix.diagonal().max():
            names = dict.fromkeys(term.column for term in terms)
            raise InputError(f"some of {quoted(names)} determine another; leave one out")
        covariance = Covariance.of_sums(
            session, matrix, np.full(matrix.shape, freedom), np.ones((1, len(matrix)), bool)
        )
        scaled = scaled_terms(session, terms)
        names_of_nodes = [term.column for term in terms if term.level is None]
        return cls(names_of_nodes, covariance, scaled[~is_level] - explained.T @ scaled[is_level])

    def quote(self, marked: Flags) -> str:
        return quoted(compress(self.names, marked))

    def residual(self, node: int, predictors: Sequence[int]) -> Matrix:
        """Return what least squares leaves of a node, as weights on the nodes."""
        weights = np.zeros(len(self.names))
        weights[node] = 1
        if predictors:
            weights[list(predictors)] = -self.covariance.regress(node, predictors)[0]
        return weights

    def in_order(self, order: Sequence[int]) -> Matrix:
        """Return [node, node]: each node's residual on all before it."""
        arranged, spread = np.ix_(order, order), np.sqrt(self.covariance.matrix.diagonal())
        weights = np.zeros((len(order), len(order)))
        weights[arranged] = np.linalg.inv(np.linalg.cholesky(correlation(self.covariance.matrix)[arranged]))
        return np.asarray(weights / weights.diagonal()[:, None] * np.outer(spread, 1 / spread))

    def spreads(self, combinations: Matrix) -> Matrix:
        """Return the standard deviation of each combination of the nodes."""
        return np.asarray(np.sqrt(((combinations @ self.covariance.matrix) * combinations).sum(axis=1)))

    def standardised(self, combinations: Matrix) -> Matrix:
        """Turn combinations of the nodes into those of the terms, each with variance 1."""
        return np.asarray(combinations / self.spreads(combinations)[:, None] @ self.basis)


def scaled_terms(session: Session, chosen: Sequence[Term]) -> Matrix:
    """Return each of these terms as a combination, scaled as `session.scales` has it."""
    scale, terms = dict(zip(session.variables, session.scales.scale, strict=True)), terms_of(session.coverage)
    weights = np.zeros((len(chosen), len(terms)))
    for row, term in zip(weights, chosen, strict=True):
        row[terms.index(term)] = 1 / scale[term.column] if term.level is None else 1
    return weights
