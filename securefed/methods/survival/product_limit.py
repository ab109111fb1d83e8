"""The Kaplan-Meier estimate for one arm, from its counts on a grid of times."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from securefed.array_types import Matrix
from securefed.methods.survival.life_table import ArmCounts
from securefed.results.result import finite
from securefed.results.sections import CurvePoint

_ROUNDING = 1e-3
_NEGLIGIBLE = 0.005
"""A curve may stay flat over its last few events if they would lower it by less than this."""


class _Crossing(NamedTuple):
    """The interpolated time at which a curve reaches some height, and the grid's interval around that time."""

    time: float
    earliest: float
    latest: float


class ProductLimit:
    """One arm's curve. It is known at the grid's edges, and is shown only at the ends of its steps.

    Args:
        least: How many events a step must hold, and how many patients must be at risk. With 0, nothing is merged.
        kept: The times at which a step should end if it can, each with the edge that stands for it.
    """

    def __init__(self, counts: ArmCounts, least: int, kept: Mapping[float, float], confidence: float) -> None:
        self._edges, self._on_edge, self._least, self._kept = counts.edges, counts.on_edge, least, kept
        self._at_risk = np.maximum(counts.at_risk, 0)
        self._quantile = float(ndtri((1 + confidence) / 2))

        # From here on, each edge has the interval that ends there. The first has the events at time 0.
        events = np.append(counts.on_edge[0], counts.events[:-1])
        exposed = np.append(counts.at_risk[0], counts.exposed[:-1])
        is_followed = exposed >= max(least, _ROUNDING)
        self._last = int(np.flatnonzero(is_followed & (self._at_risk >= least)).max(initial=0))
        self.has_gaps = not is_followed[1 : self._last].all()
        """Whether too few patients were at risk at some time before the end, as they may be with late entry."""

        events, exposed = np.where(is_followed, np.minimum(events, exposed), 0), np.where(is_followed, exposed, np.inf)
        self._events, self._hazards = events, events / exposed
        survival = np.cumprod(1 - self._hazards)
        with np.errstate(divide="ignore", invalid="ignore"):
            greenwood = np.maximum(np.cumsum(events / (exposed * (exposed - events))), 0)
        self._log_variance = greenwood + np.append(0, counts.noise[:-1]) / exposed**2
        self._ends = self._ends_of_steps(survival)
        self._survival = np.minimum.accumulate(np.append(1, survival[self._ends]))[1:]

    @property
    def end(self) -> float:
        """The time up to which the curve is known."""
        return float(self._edges[self._last])

    @property
    def steps(self) -> list[CurvePoint]:
        return [self.at(time) for time in self._edges[self._ends].tolist()]

    @property
    def drops(self) -> list[float]:
        """The time at which each step is drawn: that by which the curve has fallen halfway."""
        return [self._when(step, 0.5).time for step in range(len(self._ends))]

    def at(self, time: float) -> CurvePoint:
        """Read the curve. Throughout a merged step, the interval spans the whole step."""
        on_grid = self._kept.get(time, time)
        at_risk = round(float(np.interp(on_grid, self._edges, self._at_risk, right=0)))
        ends = self._edges[self._ends]
        done = int(np.searchsorted(ends, on_grid, "right"))
        survival, low, high = self._after(done)
        if on_grid > self.end and survival > 0:
            return CurvePoint(time, at_risk, None, None, None)

        is_within_step = self._least and done < len(ends) and on_grid > (ends[done - 1] if done else 0)
        if is_within_step and time in self._kept:
            survival, low, high = self._within_step(done, int(np.searchsorted(self._edges, on_grid)))
        elif is_within_step:
            at_end, low, _ = self._after(done + 1)
            if time >= self._when(done, 0.5).time:
                survival = at_end
        return CurvePoint(time, at_risk, survival, finite(low), finite(high))

    def median(self) -> tuple[float | None, float | None, float | None]:
        """Return the time at which the curve reaches one half, and the times at which its interval's ends do."""
        curves = np.transpose([self._after(done) for done in range(len(self._ends) + 1)])
        median, low, high = map(self._when_halved, curves)
        if median is None:
            return None, low.time if low else None, None
        # If many events fall within one interval of the grid, the median could be anywhere in it.
        earliest = min(low.time, median.earliest) if low else None
        latest = max(high.time, median.latest) if high else None
        return median.time, earliest, latest

    def _when_halved(self, curve: Matrix) -> _Crossing | None:
        reached = np.flatnonzero(curve <= 0.5 + 1e-12)
        if not len(reached):
            return None
        before, after = curve[reached[0] - 1], curve[reached[0]]
        return self._when(int(reached[0]) - 1, min((before - 0.5) / (before - after), 1))

    def _when(self, step: int, share: float) -> _Crossing:
        """Return when the curve has fallen by this share of a step."""
        if not self._least:
            end = float(self._edges[self._ends[step]])
            return _Crossing(end, end, end)
        first = self._first_edge(step)
        fallen = 1 - np.cumprod(1 - self._hazards[first : self._ends[step] + 1])
        wanted = share * fallen[-1]
        within = int(np.argmax(fallen >= wanted))
        edge = first + within
        before = fallen[within - 1] if within else 0
        earliest, latest = float(self._edges[max(edge - 1, 0)]), float(self._edges[edge])
        are_most_on_edge = self._on_edge[edge] > max(self._events[edge], self._least) / 2
        if are_most_on_edge or fallen[within] <= before:
            return _Crossing(latest, latest, latest)
        time = np.interp(wanted, [before, fallen[within]], [earliest, latest])
        return _Crossing(float(np.clip(float(f"{time:.3g}"), earliest, latest)), earliest, latest)

    def _within_step(self, step: int, edge: int) -> tuple[float, float, float]:
        """Return the survival and its interval at an edge inside a step. The events are rounded, to hide any one."""
        so_far, unit = slice(self._first_edge(step), edge + 1), self._least / 2
        survival, low, high = self._after(step)
        events = self._events[so_far].sum()
        rounded = unit * round(events / unit)
        if rounded > 0:
            lower = survival * float(np.prod(1 - self._hazards[so_far] * rounded / events))
            return self._with_interval(float(np.clip(lower, self._after(step + 1)[0], survival)), edge)
        # The events were rounded to none, so the interval must allow for a few.
        return survival, min(low, survival * (1 - unit / max(self._at_risk[edge], self._least))), high

    def _first_edge(self, step: int) -> int:
        return self._ends[step - 1] + 1 if step else 0

    def _after(self, steps: int) -> tuple[float, float, float]:
        """Return the survival after so many steps, and its interval."""
        if not steps:
            return 1.0, 1.0, 1.0
        return self._with_interval(float(self._survival[steps - 1]), self._ends[steps - 1])

    def _with_interval(self, survival: float, edge: int) -> tuple[float, float, float]:
        """Add Greenwood's interval, on the scale of log(-log(survival))."""
        if not 0 < survival < 1:
            return survival, survival, survival
        margin = min(self._quantile * math.sqrt(self._log_variance[edge]) / -math.log(survival), 50)
        return survival, survival ** math.exp(margin), survival ** math.exp(-margin)

    def _ends_of_steps(self, survival: Matrix) -> list[int]:
        """Merge neighbouring intervals until each holds enough events. Return the edges at which the steps end.

        This may also move the curve's end back to its last step.
        """
        events, least = self._events, self._least
        if not least or not events.any():
            return np.flatnonzero(events > _ROUNDING).tolist()
        is_kept = np.isin(self._edges, list(self._kept.values()))
        ends: list[int] = []
        waiting = 0.0
        for edge in range(self._last + 1):
            waiting += events[edge]
            if waiting >= least:
                ends.append(edge)
                waiting = 0
            elif is_kept[edge] and ends and not is_kept[ends[-1]]:
                ends[-1], waiting = edge, 0  # too few for a step of their own, so they join the step before
        if ends and survival[ends[-1]] - survival[self._last] <= _NEGLIGIBLE:
            return ends
        # The last few events join the step before. But if that step ends at the table's last time, the curve ends too.
        if ends and ends[-1] == np.flatnonzero(is_kept[: self._last + 1]).max(initial=-1):
            self._last = ends[-1]
        ends[-1:] = [self._last]
        return ends
