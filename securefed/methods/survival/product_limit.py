"""The Kaplan-Meier estimate for one arm, from its counts on a grid of times."""

from __future__ import annotations

import math
from collections.abc import Collection

import numpy as np
from scipy.special import ndtri

from securefed.array_types import Matrix
from securefed.methods.survival.life_table import ArmCounts
from securefed.results.result import finite
from securefed.results.sections import CurvePoint

_ROUNDING = 1e-3
_NEGLIGIBLE = 0.005
"""A curve may stay flat over its last few events if they would lower it by less than this."""


class ProductLimit:
    """One arm's curve. It is known at the grid's edges, and is shown only at the ends of its steps.

    Args:
        least: How many events a step must hold, and how many patients must be at risk. With 0, nothing is merged.
        kept: The times at which a step should end if it can. If it cannot, the curve is interpolated there.
    """

    def __init__(self, counts: ArmCounts, least: int, kept: Collection[float], confidence: float) -> None:
        self._edges, self._is_merged, self._kept = counts.edges, bool(least), kept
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
        survival = np.cumprod(1 - events / exposed)
        with np.errstate(divide="ignore", invalid="ignore"):
            greenwood = np.maximum(np.cumsum(events / (exposed * (exposed - events))), 0)
        log_variance = greenwood + np.append(0, counts.noise[:-1]) / exposed**2
        self._ends = self._ends_of_steps(events, survival, least)
        self._survival = np.minimum.accumulate(np.append(1, survival[self._ends]))[1:]
        self._log_variance = log_variance[self._ends]

    @property
    def end(self) -> float:
        """The time up to which the curve is known."""
        return float(self._edges[self._last])

    @property
    def steps(self) -> list[CurvePoint]:
        return [self.at(time) for time in self._edges[self._ends].tolist()]

    def at(self, time: float) -> CurvePoint:
        """Read the curve. A merged step drops in the middle of its interval, throughout which its interval is wider."""
        at_risk = round(float(np.interp(time, self._edges, self._at_risk, right=0)))
        ends = self._edges[self._ends]
        done = int(np.searchsorted(ends, time, "right"))
        survival, low, high = self._after(done)
        if time > self.end and survival > 0:
            return CurvePoint(time, at_risk, None, None, None)
        begin = ends[done - 1] if done else 0
        if self._is_merged and done < len(ends) and time > begin:
            at_end, share = self._after(done + 1), float((time - begin) / (ends[done] - begin))
            if time in self._kept and done:
                survival, low, high = (
                    np.multiply(at_end, share) + np.multiply((survival, low, high), 1 - share)
                ).tolist()
            else:
                survival += (at_end[0] - survival) * (share if time in self._kept else round(share))
                low = at_end[1]
        return CurvePoint(time, at_risk, survival, finite(low), finite(high))

    def median(self) -> tuple[float | None, ...]:
        """Return the time at which the curve reaches one half, and the times at which its interval's ends do."""
        times = np.append(0, self._edges[self._ends])
        curves = np.transpose([self._after(done) for done in range(len(times))])
        medians: list[float | None] = []
        for curve in curves:
            reached = np.flatnonzero(curve <= 0.5 + 1e-12)
            if not len(reached):
                medians.append(None)
            elif self._is_merged:
                step = [reached[0], reached[0] - 1]
                medians.append(float(f"{np.interp(0.5, curve[step], times[step]):.3g}"))
            else:
                medians.append(float(times[reached[0]]))
        return tuple(medians)

    def _after(self, steps: int) -> tuple[float, float, float]:
        """Return the survival after so many steps, with Greenwood's interval on the scale of log(-log(survival))."""
        if not steps:
            return 1.0, 1.0, 1.0
        survival = float(self._survival[steps - 1])
        if not 0 < survival < 1:
            return survival, survival, survival
        margin = min(self._quantile * math.sqrt(self._log_variance[steps - 1]) / -math.log(survival), 50)
        return survival, survival ** math.exp(margin), survival ** math.exp(-margin)

    def _ends_of_steps(self, events: Matrix, survival: Matrix, least: int) -> list[int]:
        """Merge neighbouring intervals until each holds enough events. Return the edges at which the steps end."""
        if not least:
            return np.flatnonzero(events > _ROUNDING).tolist()
        is_kept = np.isin(range(len(self._edges)), np.searchsorted(self._edges, list(self._kept), "right") - 1)
        ends: list[int] = []
        waiting = 0.0
        for edge in range(self._last + 1):
            waiting += events[edge]
            if waiting >= least:
                ends.append(edge)
                waiting = 0
            elif is_kept[edge] and ends and not is_kept[ends[-1]]:
                ends[-1], waiting = edge, 0  # too few for a step of their own, so they join the step before
        if not ends or survival[ends[-1]] - survival[self._last] > _NEGLIGIBLE:
            ends[-1:] = [self._last]
        return ends
