"""Sums the life table: chooses its grid of times, and gets the most out of counts that have noise."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.disclosure.blurring import COUNT_NOISE
from securefed.methods.survival import grids
from securefed.methods.survival.statistics import MOST_EDGES, FollowUp, LifeTable

_MOST_TIMES_AS_EDGES = 20
"""Between parties, more chosen times than this do not become edges of the grid. They are read off the curve."""
_MOST_INTERVALS, _PARTS_AT_THE_END, _MOST_FINER_GRIDS = 60, 5, 3
_CROWDED, _PARTS_OF_CROWDED = 3, 10.0
"""An interval with so many times the wanted events is divided again, into at most so many parts."""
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
    """Sums the life table on finer and finer grids. The first shows when the patients have their events, and leave.

    The second has edges at the table's times. Between parties it divides only the intervals that hold many events,
    since every interval adds noise. Up to two more sums find the days on which many events fall together.

    Args:
        least: How many events a step of a curve must hold.
        events: Each arm's events.

    Attributes:
        table_times: The chosen times, or else a few round ones.
        edges_for_times: The edge of the grid that stands for each of the table's times, if it has one.
    """

    def __init__(
        self, session: Session, follow_up: FollowUp, chosen_times: list[float] | None, least: int, events: Sequence[int]
    ) -> None:
        self._session, self._follow_up = session, follow_up
        self._sums: list[tuple[list[float], dict[str, Any]]] = []
        profile = session.profile
        mean, spread = profile.scales.mean_and_spread(profile.variables.index(follow_up.time))
        edges = grids.fine(mean, spread, profile.rows) if session.shows_everything else grids.coarse(mean, spread)
        everyone = self._sum(edges)
        fewest_at_risk = max(least * len(events), profile.patients / 50)
        self.table_times = chosen_times or grids.for_table(edges, everyone.at_risk, fewest_at_risk)
        self.edges_for_times: dict[float, float] = {}

        if session.shows_everything:
            is_busy = everyone.events + np.abs(everyone.censored) > 0.5
            finer = grids.sharpened(edges, is_busy, MOST_EDGES - len(edges) - len(self.table_times))
            self._sum(sorted({*finer, *self.table_times}))
        else:
            self._refine(everyone, grids.narrowest(mean, spread), least, events)

    def _refine(self, everyone: ArmCounts, narrowest: float, least: int, events: Sequence[int]) -> None:
        """Between parties, divide the first grid until each interval holds about one step of each arm's curve."""
        wanted = max(least / max(min(events), 1), 1 / _MOST_INTERVALS) * max(sum(events), 1)
        parts = everyone.events / wanted
        # The curve will end at an edge, so also divide the interval in which the follow-up ends.
        last = np.flatnonzero(everyone.at_risk >= 2 * least * len(events)).max(initial=0)
        parts[last] = max(parts[last], _PARTS_AT_THE_END)
        edges = grids.divided(everyone.edges.tolist(), parts, narrowest)
        if len(self.table_times) <= _MOST_TIMES_AS_EDGES:
            reachable = [time for time in self.table_times if time <= 3 * edges[-1]]
            edges = grids.in_round_intervals([*edges, *reachable], narrowest)
            self.edges_for_times = {time: edges[bisect_right(edges, time) - 1] for time in reachable}

        for _ in range(_MOST_FINER_GRIDS):
            if edges != everyone.edges.tolist():
                everyone = self._sum(edges)
            is_crowded = everyone.events - np.append(everyone.on_edge[1:], 0) > _CROWDED * wanted
            edges = grids.divided(edges, is_crowded * _PARTS_OF_CROWDED, narrowest)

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
        if not events:  # the counts of events are nothing but noise
            fitted[:], on_edge[:], noise[:] = 0, 0, 0
        return ArmCounts(counts.edges, fitted[:-1], on_edge, censored, counts.stay, noise)

    def _sum(self, edges: list[float]) -> ArmCounts:
        """Sum the life table on this grid. Return the counts of all arms together."""
        totals: dict[str, Any] = self._session.sum(LifeTable(self._follow_up, edges)).value
        self._sums.append((edges, totals))
        return ArmCounts.of(edges, totals, slice(None))


def _least_squares(design: Matrix, noisy: Matrix, total: int | None) -> tuple[Matrix, Matrix]:
    """Return the counts that fit the noisy sums of them best, and their covariance for a noise of variance 1."""
    if total is not None:
        design, noisy = np.vstack([design, np.full(design.shape[1], _EXACT)]), np.append(noisy, _EXACT * total)
    covariance = np.linalg.inv(design.T @ design)
    return covariance @ design.T @ noisy, covariance
