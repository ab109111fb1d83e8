"""The two ways to learn from the sites: one summed covariance, or rounds of summed votes and estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Flags, Matrix
from securefed.errors import quoted
from securefed.methods.ece import independence
from securefed.methods.ece.independence import Candidates
from securefed.methods.ece.least_squares import Estimates, Regression, fit
from securefed.methods.ece.statistics import EdgeVotes, Scatter, SetVotes, SiteEstimates
from securefed.methods.graphs import pdag
from securefed.methods.linear.covariance import Covariance
from securefed.option_text import option
from securefed.tables.collinearity import correlation
from securefed.tables.tensor_cells import cells, symmetric


class Evidence(Protocol):
    @property
    def rank(self) -> Sequence[int]:
        """The variables in the order that breaks ties."""

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        """Return the edges that no conditioning set of this size removes."""

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        """Score each candidate as a separating set: its votes, plus a tie-break below 1."""

    def estimate(self, regressions: Sequence[Regression]) -> Estimates: ...


@dataclass(frozen=True, eq=False)
class PooledEvidence:
    """Tests and regressions at the coordinator, on a covariance."""

    covariance: Covariance
    alpha: float

    @classmethod
    def summed(cls, session: Session, alpha: float, whole_sites: bool = False) -> PooledEvidence:
        size = len(session.variables)
        at = cells(size, 2)
        group, centre = session.coverage.denominators(at)[1], session.scales.centre
        sums = session.sum(
            Scatter(session.scales.exponents, None if centre is None else centre.tolist(), whole_sites)
        ).value
        # Each mean that was subtracted costs a degree of freedom.
        freedom = sums["rows"][group] - (session.contributors(at) if centre is None else 1)
        matrix = symmetric(size, at, sums["products"] / freedom)
        return cls(Covariance.checked(session, matrix, symmetric(size, at, freedom)), alpha)

    @property
    def rank(self) -> Sequence[int]:
        return self.covariance.rank

    def surviving_edges(self, skeleton: Flags, size: int) -> Flags:
        return skeleton & ~(independence.largest_p_values(*self._sample, skeleton, size) >= self.alpha)

    def support(self, skeleton: Flags, candidates: Candidates, max_size: int | None) -> Matrix:
        p_values = np.nan_to_num(independence.candidate_p_values(*self._sample, candidates))
        return np.asarray((p_values >= self.alpha) + p_values / 2)

    def estimate(self, regressions: Sequence[Regression]) -> Estimates:
        """The variances are those of sampling alone. What blurring adds depends on whether an effect is corrected."""
        rows = self.covariance.unblurred_rows
        if self.covariance.is_complete:
            return fit(self.covariance.matrix, rows, regressions)
        slopes, variances, freedom = np.zeros((3, len(regressions)))
        for index, regression in enumerate(regressions):
            weights, errors = self.covariance.regress(
                regression.outcome, [regression.treatment, *regression.adjustment]
            )
            slopes[index], variances[index], freedom[index] = weights[0], errors[0], rows - len(weights)
        return Estimates(slopes, variances / self.covariance.inflation, freedom)

    @property
    def _sample(self) -> tuple[Matrix, float]:
        return correlation(self.covariance.matrix), self.covariance.effective_rows + 1


@dataclass(frozen=True, eq=False)
class VotedEvidence:
    """Tests and regressions at the sites, as in the paper. Each call is one sum."""

    session: Session
    alpha: float
    beta: float
    """The share of voting sites that must keep an edge."""
    by_rows: bool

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

    def estimate(self, regressions: Sequence[Regression]) -> Estimates:
        session, least = self.session, self.session.study.min_contributors
        sums = session.sum(SiteEstimates(session.scales.exponents, list(regressions), self.by_rows)).value
        weights = np.where(sums["sites"] >= least, sums["rows" if self.by_rows else "sites"], np.nan)
        if (short := sums["sites"] < session.sites_taking_part).any():
            pairs = dict.fromkeys(
                f"{session.variables[regressions[index].treatment]} → {session.variables[regressions[index].outcome]}"
                for index in pdag.members(short)
            )
            session.warnings.append(
                f"some sites could not fit {quoted(pairs)} and abstained; where fewer than "
                + option("min_contributors", least)
                + " could, the effect is withheld as NaN. "
                + option("method", "score")
                + " needs no site to fit alone"
            )
        if ((sums["sites"] > 0) & np.isnan(weights)).any():
            session.caveats.append(f"The coordinator saw, and withheld, sums of fewer than {least} sites' estimates.")
        slopes, variances = sums["slopes"] / weights, sums["variances"] / weights**2
        return Estimates(slopes, variances, np.full(len(weights), np.inf), sums["rows"], sums["sites"])
