"""Sums the life table: chooses its grid of times, and gets the most out of counts that have noise."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.disclosure.blurring import COUNT_NOISE
from securefed.methods.survival import grids
from securefed.methods.survival.statistics import FollowUp, LifeTable

MOST_TIMES_AS_EDGES = 20
"""Between parties, more chosen times than this do not become edges of the grid. They are read off the curve."""
_MOST_INTERVALS, _PARTS_AT_THE_END = 60, 5
_EXACT = 1e3
"""The weight of a total that is known exactly, beside a noisy count's weight of 1."""


@dataclass(frozen=True, eq=False)
class ArmCounts:
    """One arm's counts, as `LifeTable` describes them. Each has an entry for each edge."""

    edges: Matrix
    events: Matrix
    on_edge: Matrix
    censored: Matrix
    stay: Matrix
    noise: Matrix
    """The variance of the noise in the events up to the next edge, in all."""

    @classmethod
    def of(cls, edges: Sequence[float], totals: Mapping[str, Matrix], arm: int | slice) -> ArmCounts:
        """Take one arm's counts as they are, or add up those of several."""
        counts = (np.atleast_2d(by_arm[arm]).sum(axis=0) for by_arm in totals.values())
        events, on_edge, censored, stay = counts
        return cls(np.array(edges), events, on_edge, censored, stay, np.zeros(len(edges)))

    @property
    def at_risk(self) -> Matrix:
        """The patients at risk at each edge."""
        return np.asarray(self._from_each_edge + self.on_edge)

    @property
    def exposed(self) -> Matrix:
        """The patients at risk in the interval after each edge. Someone who leaves within it counts in part."""
        return np.asarray(self._from_each_edge - self.censored + self.stay)

    @property
    def _from_each_edge(self) -> Matrix:
        return np.asarray((self.events + self.censored)[::-1].cumsum()[::-1])


class SummedLifeTable:
    """Makes up to two sums. The first shows how long the patients are followed, and when they have their events.

    The second has edges at the table's times. Between parties it divides only the intervals that hold many events,
    since every interval adds noise.

    Args:
        least: How many events a step of a curve must hold.
        events: Each arm's events.

    Attributes:
        table_times: The chosen times, or else a few round ones.
    """

    def __init__(
        self, session: Session, follow_up: FollowUp, chosen_times: list[float] | None, least: int, events: Sequence[int]
    ) -> None:
        self._session, self._follow_up = session, follow_up
        self._sums: list[tuple[list[float], dict[str, Any]]] = []
        profile = session.profile
        mean, spread = profile.scales.mean_and_spread(profile.variables.index(follow_up.time))
        if session.shows_everything:
            edges = sorted({*grids.fine(mean, spread, profile.rows), *(chosen_times or ())})
        else:
            edges = grids.coarse(mean, spread)
        everyone = ArmCounts.of(edges, self._sum(edges), slice(None))
        fewest_at_risk = max(least * len(events), profile.patients / 50)
        self.table_times = chosen_times or grids.for_table(edges, everyone.at_risk, fewest_at_risk)

        if session.shows_everything:
            finer = sorted({*edges, *self.table_times})
        else:
            narrowest = grids.narrowest(mean, spread)
            wanted = max(least / max(min(events), 1), 1 / _MOST_INTERVALS) * max(sum(events), 1)
            parts = everyone.events / wanted
            # The curve will end at an edge, so also divide the interval in which the follow-up ends.
            last = np.flatnonzero(everyone.at_risk >= 2 * least * len(events)).max(initial=0)
            parts[last] = max(parts[last], _PARTS_AT_THE_END)
            finer = grids.divided(edges, parts, narrowest)
            if len(self.table_times) <= MOST_TIMES_AS_EDGES:
                reachable = [time for time in self.table_times if time <= 3 * edges[-1]]
                finer = grids.in_round_intervals([*finer, *reachable], narrowest)
        if finer != edges:
            self._sum(finer)

    def of_arm(self, arm: int, patients: int, events: int) -> ArmCounts:
        """Return an arm's counts on the last grid. Noisy counts are fitted to both sums and to the known totals."""
        edges, totals = self._sums[-1]
        counts = ArmCounts.of(edges, totals, arm)
        if not self._session.study.is_blurred:
            return counts
        # Each interval is one equation, also if both grids have it. The last unknown is the events at time 0.
        intervals: dict[tuple[float, float], tuple[float, float]] = {}
        for own_edges, own in self._sums:
            spans = zip(own_edges, [*own_edges[1:], np.inf], strict=True)
            intervals |= zip(spans, zip(own["events"][arm], own["censored"][arm], strict=True), strict=True)
        design = np.array([(low <= counts.edges) & (counts.edges < high) for low, high in intervals], float)
        noisy_events, noisy_censored = np.transpose(list(intervals.values()))

        at_zero = float(counts.on_edge[0])
        with_zero = np.block([[design, np.zeros((len(design), 1))], [np.zeros(len(edges)), 1]])
        fitted, covariance = _least_squares(with_zero, np.append(noisy_events, at_zero), events)
        censored, _ = _least_squares(design, noisy_censored, None if self._follow_up.start else patients - events)
        so_far = np.column_stack([np.tri(len(edges)), np.ones(len(edges))])
        noise = COUNT_NOISE**2 * ((so_far @ covariance) * so_far).sum(axis=1)
        on_edge = np.append(fitted[-1], counts.on_edge[1:])
        return ArmCounts(counts.edges, fitted[:-1], on_edge, censored, counts.stay, noise)

    def _sum(self, edges: list[float]) -> dict[str, Any]:
        totals: dict[str, Any] = self._session.sum(LifeTable(self._follow_up, edges)).value
        self._sums.append((edges, totals))
        return totals


def _least_squares(design: Matrix, noisy: Matrix, total: int | None) -> tuple[Matrix, Matrix]:
    """Return the counts that fit the noisy sums of them best, and their covariance for a noise of variance 1."""
    if total is not None:
        design, noisy = np.vstack([design, np.full(design.shape[1], _EXACT)]), np.append(noisy, _EXACT * total)
    covariance = np.linalg.inv(design.T @ design)
    return covariance @ design.T @ noisy, covariance
