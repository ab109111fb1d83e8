"""Checks a discovered graph against the data in one more sum, which gives its fit, directions and robust errors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import numpy as np
from scipy.special import chdtri

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.methods.fit_check import asking, features, outcome
from securefed.methods.fit_check.statistics import FitSums, SplineFitSums
from securefed.methods.graphs import pdag
from securefed.methods.ishc import wording
from securefed.methods.ishc.conditioning import Roles
from securefed.methods.ishc.cumulants import Tensor
from securefed.methods.linear.combinations import MAX_WEIGHTS, Nodes
from securefed.results.remarks import Remark
from securefed.results.sections import FitCheck
from securefed.tables.collinearity import correlation

_MOST_PAIRS = 20_000

MeanSquares = Callable[[Matrix, Matrix], Matrix]
"""Takes two lists of combinations of the nodes, each of variance 1. Returns the mean product of each pair's squares."""


@dataclass(frozen=True, eq=False)
class Review:
    """What the check found. Matrices are over the nodes' columns, indexed [cause, effect]."""

    fit: FitCheck
    steepness: Matrix
    """Each edge's slope, in standard deviations of the two variables' noise."""
    certainty: Matrix
    """The probability that each direction is right, or NaN if the pair was not tested."""
    is_misfit: Flags
    """Marks the nodes of the pairs that failed."""
    robust_errors: Matrix | None
    """The standard errors of the weights between the scaled columns, if they could be found."""
    remarks: list[Remark]


class Reviewer:
    """Works out the residuals of a graph, has the sites sum their features, and reads the totals.

    Args:
        order: The causal order of the nodes. A piece of a spline is a cause like any other, but is not tested.
        edges: The graph over the nodes, indexed [cause, effect].
    """

    def __init__(self, session: Session, roles: Roles, nodes: Nodes, order: list[int], edges: Flags) -> None:
        self._session, self._nodes, self._order = session, nodes, order
        self._columns_in_order = [node for node in order if node < nodes.column_count]
        self._is_fixed = roles.is_fixed[roles.nodes]
        self._edges = pdag.pairs(edges)
        self._cause_of_edge, self._effect_of_edge = np.nonzero(edges)
        size, covariance = len(order), nodes.covariance

        # Three kinds of residual, each with one combination of the nodes in a row.
        self._noise = nodes.in_order(order)
        """Each node's residual on all the earlier nodes. These are tested for independence."""
        self._effect_residuals = np.eye(size)
        """Each node's residual on its causes."""
        self._cause_residuals = np.zeros((len(self._edges), size))
        """For each edge, the cause's residual on the other causes of the same effect."""
        for effect in range(size):
            causes = pdag.members(edges[:, effect])
            if causes:
                precision = np.linalg.inv(covariance.matrix[np.ix_(causes, causes)])
                into_effect = np.ix_(self._effect_of_edge == effect, causes)
                self._cause_residuals[into_effect] = precision / precision.diagonal()[:, None]
                self._effect_residuals[effect, causes] = -precision @ covariance.matrix[causes, effect]

        spreads = nodes.spreads(self._noise)
        self._steepness = -self._effect_residuals.T * np.outer(spreads, 1 / spreads) * edges
        self._freedom = covariance.rows - edges.sum(axis=0)[self._effect_of_edge]
        forbidden = roles.of_nodes(roles.constraints.forbidden & ~roles.is_fixed)
        self._wrongly_forbidden = self._needed_edges(edges, forbidden) if covariance.is_complete else {}

    def review(
        self, advice: str, *, is_wanted: bool = True, fourth: Tensor | None = None, tolerances: Matrix | None = None
    ) -> Review:
        """Run the check, or say why it cannot run.

        Args:
            advice: What the user can do if the check fails.
            fourth: The fourth cumulants, if all were summed. They give robust errors even without the check.
            tolerances: For each column, the dependence that its residual may have on another, beyond chance.
        """
        session, covariance, size = self._session, self._nodes.covariance, self._nodes.column_count
        steepness = self._steepness[:size, :size]
        certainty, is_misfit = np.full((size, size), np.nan), np.zeros(size, bool)
        remarks = self._about_forbidden()
        mean_squares = None if fourth is None else partial(_from_cumulants, fourth)
        try:
            asking.check_possible(session, covariance, is_wanted)
            asked, sums = asking.sum_first_allowed(session, self._choices())
        except asking.NotCheckedError as why:
            return self.unchecked(why, mean_squares)

        pairs = tuple(np.transpose(asked.pairs))
        certainty[pairs] = features.certainty(asked, sums, covariance.rows, self._steepness[pairs])
        dependence = features.dependence(asked, sums, covariance.rows)
        if tolerances is not None:
            dependence -= covariance.rows * np.maximum(tolerances[pairs[0]], tolerances[pairs[1]])
        is_dependent = dependence > features.threshold(len(dependence))
        failed = {asked.pairs[at]: dependence[at] for at in pdag.members(is_dependent)} | self._wrongly_forbidden
        is_misfit[[node for pair in failed for node in pair]] = True
        fit, failures = outcome.checked(
            tested=len(asked.pairs),
            dependent={self._named(pair): value for pair, value in failed.items()},
            disagreeing=self._disagreeing_edges(sums["disagreement"]),
            advice=advice,
        )
        if len(asked.slopes) == len(self._edges):
            errors = self._errors(sums["squared scores"] * session.profile.rows / covariance.unblurred_rows**2)
            return Review(fit, steepness, certainty, is_misfit, errors, remarks + failures)
        remarks += [wording.SITES_NOT_COMPARED, *failures]
        return Review(fit, steepness, certainty, is_misfit, self._errors_from(mean_squares), remarks)

    def unchecked(self, why: asking.NotCheckedError, mean_squares: MeanSquares | None) -> Review:
        """Return what is known without the check. With `mean_squares`, that includes robust errors."""
        size = self._nodes.column_count
        fit, reasons = outcome.not_checked(why)
        return Review(
            fit=fit,
            steepness=self._steepness[:size, :size],
            certainty=np.full((size, size), np.nan),
            is_misfit=np.zeros(size, bool),
            robust_errors=self._errors_from(mean_squares),
            remarks=self._about_forbidden() + reasons,
        )

    def _about_forbidden(self) -> list[Remark]:
        if not self._wrongly_forbidden:
            return []
        return [wording.forbidden_edges_are_needed([self._named(edge) for edge in self._wrongly_forbidden])]

    def _needed_edges(self, edges: Flags, forbidden: Flags) -> dict[tuple[int, int], float]:
        """Return z² for each forbidden edge that the data clearly need.

        The check's sum would miss these, since it tests only the causal order. The covariance shows them.
        """
        covariance, needed = self._nodes.covariance, {}
        pairs = [pair for pair in combinations(self._columns_in_order, 2) if forbidden[pair]]
        for cause, effect in pairs:
            of_cause = self._nodes.residual(cause, pdag.members(edges[:, effect]))
            residuals = np.array([of_cause, self._effect_residuals[effect]])
            z_squared = covariance.rows * correlation(residuals @ covariance.matrix @ residuals.T)[0, 1] ** 2
            if z_squared > features.threshold(len(pairs)):
                needed[cause, effect] = z_squared
        return needed

    def _choices(self) -> list[FitSums]:
        """Return a sum that tests all pairs, and a smaller one for the pairs with an edge, where most faults show."""
        profile, nodes, size = self._session.profile, self._nodes, len(self._order)
        continuous = [node for node in self._columns_in_order if not profile.is_discrete(nodes.names[node])]
        all_pairs = [(earlier, later) for earlier, later in combinations(continuous, 2) if not self._is_fixed[later]]
        if not all_pairs:
            raise asking.NotCheckedError("the fit check needs at least two continuous columns")
        joined_pairs = [pair for pair in all_pairs if self._steepness[pair]]
        weights = nodes.standardised(np.vstack([self._noise, self._effect_residuals, self._cause_residuals]))
        slopes = [(2 * size + number, size + effect) for number, (_, effect) in enumerate(self._edges)]
        if weights.size > MAX_WEIGHTS:
            weights, slopes = weights[:size], []
        sent = weights.tolist()
        choices = [pairs for pairs in (all_pairs, joined_pairs) if 0 < len(pairs) <= _MOST_PAIRS]
        if nodes.splines:
            return [SplineFitSums(sent, pairs, slopes, nodes.splines) for pairs in choices]
        return [FitSums(sent, pairs, slopes) for pairs in choices]

    def _disagreeing_edges(self, disagreement: Matrix) -> list[tuple[str, str]]:
        """Test each edge's summed disagreement against χ², with Bonferroni's correction for the number of edges."""
        freedom = max(self._session.profile.sites - 1, 1)
        limit = chdtri(freedom, features.LEVEL / max(len(self._edges), 1))
        return list(dict.fromkeys(self._named(self._edges[at]) for at in pdag.members(disagreement > limit)))

    def _errors_from(self, mean_squares: MeanSquares | None) -> Matrix | None:
        if mean_squares is None:
            return None
        causes, effects = (
            residuals / self._nodes.spreads(residuals)[:, None]
            for residuals in (self._cause_residuals, self._effect_residuals[self._effect_of_edge])
        )
        return self._errors(mean_squares(causes, effects))

    def _errors(self, products: Matrix) -> Matrix:
        """Return White's errors (HC1), given each edge's mean product of its two standardised residuals' squares."""
        nodes, errors = self._nodes, np.zeros_like(self._steepness)
        ratio = nodes.spreads(self._effect_residuals)[self._effect_of_edge] / nodes.spreads(self._cause_residuals)
        errors[self._cause_of_edge, self._effect_of_edge] = ratio * np.sqrt(products / self._freedom)
        return errors[: nodes.column_count, : nodes.column_count]

    def _named(self, pair: tuple[int, int]) -> tuple[str, str]:
        return self._nodes.names[pair[0]], self._nodes.names[pair[1]]


def _from_cumulants(fourth: Tensor, causes: Matrix, effects: Matrix) -> Matrix:
    # A cumulant that is estimated from few rows can be lower than any distribution allows.
    return np.maximum(1 + fourth.of_squares(causes, effects), 0.1)
