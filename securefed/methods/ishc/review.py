"""Checks a discovered graph against the data, in one more sum: its fit, its directions, and its errors."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import chdtri

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.methods.fit_check import asking, features
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.graphs import pdag
from securefed.methods.ishc.cumulants import Tensor
from securefed.methods.linear.combinations import MAX_WEIGHTS, Nodes
from securefed.option_text import option
from securefed.results.sections import FitCheck
from securefed.tables.collinearity import correlation

_MOST_PAIRS = 20_000


@dataclass(frozen=True, eq=False)
class Review:
    """Matrices are over the nodes, indexed [cause, effect]."""

    fit: FitCheck
    steepness: Matrix
    """Each edge's slope, in standard deviations of the two variables' noise."""
    certainty: Matrix
    """NaN where it is not known."""
    is_misfit: Flags
    """Marks the nodes of the pairs that are not independent."""
    robust_errors: Matrix | None


class Reviewer:
    """Takes the nodes' causal order; and their edges, and those that the user forbids, [cause, effect]."""

    def __init__(self, session: Session, nodes: Nodes, order: list[int], edges: Flags, forbidden: Flags) -> None:
        self._session, self._nodes, self._order, self._edges = session, nodes, order, pdag.pairs(edges)
        size, self._cells = len(order), np.nonzero(edges)
        self._noise = nodes.in_order(order)
        # For each edge, what the effect's other causes leave of the cause; and for each node, its residual.
        self._causes, self._residuals = np.zeros((len(self._edges), size)), np.eye(size)
        for effect in range(size):
            if causes := pdag.members(edges[:, effect]):
                precision = np.linalg.inv(nodes.covariance.matrix[np.ix_(causes, causes)])
                self._causes[np.ix_(self._cells[1] == effect, causes)] = precision / precision.diagonal()[:, None]
                self._residuals[effect, causes] = -precision @ nodes.covariance.matrix[causes, effect]
        spreads = nodes.spreads(self._noise)
        self._steepness = -self._residuals.T * np.outer(spreads, 1 / spreads) * edges
        self._freedom = nodes.covariance.rows - edges.sum(axis=0)[self._cells[1]]
        self._missed = self._missed_edges(edges, forbidden) if nodes.covariance.is_complete else {}

    def review(self, is_wanted: bool, method: str, is_fixed: Flags, fourth: Tensor | None) -> Review:
        """Take the method that found the graph, the nodes held fixed, and the fourth cumulants if all were summed."""
        session, nodes, size = self._session, self._nodes, len(self._order)
        certainty, is_misfit = np.full((size, size), np.nan), np.zeros(size, bool)
        if missed := [" → ".join(self._named(pair)) for pair in self._missed]:
            session.warnings.append(
                f"the data clearly show {quoted(missed, 8)}, which the background knowledge forbids; other edges and "
                "their weights then stand in for it, so check that knowledge"
            )
        try:
            asking.check_possible(session, nodes.covariance, is_wanted)
            asked, sums = asking.sum_first_allowed(session, self._ladder(is_fixed))
        except asking.NotCheckedError as why:
            fit = asking.not_checked(session, why)
            return Review(fit, self._steepness, certainty, is_misfit, self._errors_from(fourth))
        pairs, rows = tuple(np.transpose(asked.pairs)), nodes.covariance.rows
        certainty[pairs] = features.certainty(asked, sums, rows, self._steepness[pairs])
        dependence = features.dependence(asked, sums, rows)
        failed = {
            asked.pairs[at]: dependence[at] for at in pdag.members(dependence > features.threshold(len(dependence)))
        }
        failed |= self._missed
        is_misfit[[node for pair in failed for node in pair]] = True
        most = chdtri(max(session.sites_taking_part - 1, 1), features.LEVEL / max(len(self._edges), 1))
        differing = pdag.members(sums["disagreement"] > most)
        fit = asking.conclude(
            session,
            len(asked.pairs),
            {self._named(pair): value for pair, value in failed.items()},
            [self._named(self._edges[at]) for at in differing],
            "Do not trust the edges at these variables"
            + ("; if values may be stray, try " + option("outliers", "trim") if session.trimmed is None else "")
            + ("; " + option("method", "entropy") + " is less easily misled" if method != "entropy" else ""),
        )
        products = sums["squared scores"] * session.rows / nodes.covariance.unblurred_rows**2
        errors = self._errors(products) if len(products) == len(self._edges) else self._errors_from(fourth)
        return Review(fit, self._steepness, certainty, is_misfit, errors)

    def _missed_edges(self, edges: Flags, forbidden: Flags) -> dict[tuple[int, int], float]:
        """Return z² for the forbidden edges that the data want. The check's sum sees only the order, and not these."""
        covariance, missed = self._nodes.covariance, {}
        pairs = [pair for pair in combinations(self._order, 2) if forbidden[pair]]
        for cause, effect in pairs:
            left = np.array([self._nodes.residual(cause, pdag.members(edges[:, effect])), self._residuals[effect]])
            squared = covariance.rows * correlation(left @ covariance.matrix @ left.T)[0, 1] ** 2
            if squared > features.threshold(len(pairs)):
                missed[cause, effect] = squared
        return missed

    def _ladder(self, is_fixed: Flags) -> list[FitSums]:
        """All pairs, or else just those that an edge joins, where most faults show."""
        session, nodes, size = self._session, self._nodes, len(self._order)
        continuous = [node for node in self._order if not session.is_discrete(nodes.names[node])]
        if not (pairs := [pair for pair in combinations(continuous, 2) if not is_fixed[pair[1]]]):
            raise asking.NotCheckedError("it takes two continuous columns")
        joined = [pair for pair in pairs if self._steepness[pair]]
        weights = nodes.standardised(np.vstack([self._noise, self._residuals, self._causes]))
        slopes = [(2 * size + at, size + effect) for at, (_, effect) in enumerate(self._edges)]
        if weights.size > MAX_WEIGHTS:
            weights, slopes = weights[:size], []
            session.notes.append("With so many edges, it was not tested whether the sites agree on them.")
        listed = weights.tolist()
        return [FitSums(listed, own, slopes) for own in (pairs, joined) if 0 < len(own) <= _MOST_PAIRS]

    def _errors_from(self, fourth: Tensor | None) -> Matrix | None:
        if fourth is None:
            return None
        causes, residuals = (
            own / self._nodes.spreads(own)[:, None] for own in (self._causes, self._residuals[self._cells[1]])
        )
        # A cumulant from few rows can come out lower than any distribution has it.
        return self._errors(np.maximum(1 + fourth.of_squares(causes, residuals), 0.1))

    def _errors(self, products: Matrix) -> Matrix:
        """Return White's errors (HC1), from the mean of cause² × residual² for each edge, both standardised."""
        nodes, errors = self._nodes, np.zeros_like(self._steepness)
        ratio = nodes.spreads(self._residuals)[self._cells[1]] / nodes.spreads(self._causes)
        errors[self._cells] = ratio * np.sqrt(products / self._freedom)
        return errors

    def _named(self, pair: tuple[int, int]) -> tuple[str, str]:
        return self._nodes.names[pair[0]], self._nodes.names[pair[1]]
