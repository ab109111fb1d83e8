"""The two sources of independence tests for the PC algorithm: one summed covariance, or the sites' summed votes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from securefed.analysis.session import Session
from securefed.analysis.terms import Term
from securefed.array_types import Flags, Matrix
from securefed.methods.ece.learning import independence
from securefed.methods.ece.learning.independence import Candidates
from securefed.methods.ece.statistics import EdgeVotes, Scatter, SetVotes
from securefed.methods.graphs import pdag
from securefed.methods.linear.combinations import Nodes
from securefed.methods.linear.covariance import Covariance
from securefed.methods.regression.families import LINEAR
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import unpacked
from securefed.methods.regression.statistics import Steps
from securefed.tables.collinearity import correlation
from securefed.tables.tensor_cells import cells, symmetric


class Evidence(Protocol):
    """Answers the PC algorithm's questions about conditional independence."""

    @property
    def rank(self) -> Sequence[int]:
        """The variables in the order that breaks ties."""

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        """Return the edges whose ends no conditioning set of this size makes independent."""

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        """Score how well each candidate set separates its two variables: a whole number of votes, plus a fraction
        below 1 that breaks ties."""


@dataclass(frozen=True, eq=False)
class PooledEvidence:
    """The coordinator runs the tests itself, on a summed covariance."""

    covariance: Covariance
    alpha: float

    @property
    def rank(self) -> Sequence[int]:
        return self.covariance.rank

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        is_separated = independence.largest_p_values(*self._correlation_and_rows, skeleton, size) >= self.alpha
        return skeleton & ~is_separated

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        p_values = np.nan_to_num(independence.candidate_p_values(*self._correlation_and_rows, candidates))
        return np.asarray((p_values >= self.alpha) + p_values / 2)

    @property
    def _correlation_and_rows(self) -> tuple[Matrix, float]:
        return correlation(self.covariance.matrix), self.covariance.effective_rows + 1


@dataclass(frozen=True, eq=False)
class VotedEvidence:
    """Each site runs the tests on its own rows, as in the paper. Each call is one secure sum of their votes."""

    session: Session
    alpha: float
    beta: float
    """The share of the voting sites that must vote to keep an edge."""

    @property
    def rank(self) -> Sequence[int]:
        names = self.session.variables
        return sorted(range(len(names)), key=names.__getitem__)

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        independence.check_layer(skeleton, size)
        edges = np.triu(skeleton)
        sums = self.session.sum(EdgeVotes(pdag.pairs(edges), size, self.alpha)).value
        edges[edges] = sums["keep"] >= self.beta * sums["voters"] - 1e-9
        return pdag.adjacent(edges)

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        sums = self.session.sum(SetVotes(pdag.pairs(np.triu(skeleton)), max_size, self.alpha)).value
        return np.asarray(sums["votes"] + sums["p-values"] / (len(self.session.study.sites) + 1))


def sum_covariance(session: Session, whole_sites: bool) -> Covariance:
    """Sum the covariance of all the variables. With `whole_sites`, a site that lacks one of them adds nothing."""
    profile, size = session.profile, len(session.variables)
    entries, centre = cells(size, 2), profile.scales.centre
    sums = session.sum(
        Scatter(profile.scales.exponents, None if centre is None else centre.tolist(), whole_sites)
    ).value
    _, group = profile.coverage.denominators(entries)
    # Each mean that was subtracted costs a degree of freedom.
    means = profile.contributors(entries) if centre is None else 1
    freedom = sums["rows"][group] - means
    matrix = symmetric(size, entries, sums["products"] / freedom)
    return Covariance.checked(profile, matrix, symmetric(size, entries, freedom))


def sum_given_categories(session: Session, nodes: Sequence[str], categories: Sequence[str]) -> Nodes:
    """Sum the covariance of the nodes with the categories held fixed.

    No statistic of its own is needed. The first Newton step of a linear model of one node, on the other nodes and the
    categories, contains the sums of products of all of them.
    """
    first, *others, last = nodes
    model = Model(LINEAR.name, outcome=last, treatment=first, covariates=(*others, *categories))
    (sums,) = session.sum(Steps(session.profile.scales.exponents, [model])).value
    scatter = np.block(
        [[unpacked(sums["information"]), sums["score"][:, None]], [sums["score"], -2 * sums["likelihood"]]]
    )
    return Nodes.given_levels(session.profile, [*model.terms(session.coverage), Term(last)], scatter)
