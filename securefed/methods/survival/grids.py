"""Public grids of times. Their edges are round numbers, chosen from totals that are already released."""

import math
from collections.abc import Sequence

import numpy as np

from securefed.array_types import Matrix

_SPREADS = 3
"""By Cantelli's inequality, at least nine in ten times are below their mean plus so many standard deviations."""
_FINE_STEPS, _COARSE_STEPS, _TABLE_STEPS = 3000, 16, 8
_GROWTH = 1.005


def fine(mean: float, spread: float, rows: int) -> list[float]:
    """Return a grid that covers every time, and on which a curve can hardly be told from the one on exact times."""
    edges = _even(0, mean + _SPREADS * spread, _FINE_STEPS)
    step, longest = edges[1], mean + spread * math.sqrt(rows)
    while edges[-1] <= longest:
        edges.append(_rounded(edges[-1] * _GROWTH, step))
    return sorted(set(edges))


def coarse(mean: float, spread: float) -> list[float]:
    """Return a grid for a first look at when the events happen."""
    return sorted({0.0, *_even(max(mean - _SPREADS * spread, 0), mean + _SPREADS * spread, _COARSE_STEPS)})


def by_events(edges: Sequence[float], events: Matrix, intervals: int) -> list[float]:
    """Return about so many intervals with equally many events, given the rough counts of events on another grid."""
    so_far = np.maximum(events[: len(edges)], 1e-9).cumsum()
    places = np.interp(np.linspace(0, so_far[-1], intervals + 1)[1:], so_far, edges)
    widths = np.diff(places, prepend=0)
    rounded = (
        _rounded(place, _round_step(width / 5)) for place, width in zip(places, widths, strict=True) if width > 0
    )
    return sorted({0.0, *rounded})


def for_table(edges: Sequence[float], at_risk: Matrix, least: float) -> list[float]:
    """Return a few round times that span the part of a grid at which at least so many patients are at risk."""
    followed = np.flatnonzero(at_risk[: len(edges)] >= least)
    first, last = (followed[0], followed[-1]) if len(followed) else (0, len(edges) - 1)
    low, high = edges[first], edges[max(last, first + 1) if first + 1 < len(edges) else last]
    return [time for time in _even(low, high, _TABLE_STEPS) if low <= time <= high] if low < high else [low]


def _even(low: float, high: float, most_steps: int) -> list[float]:
    step = _round_step((high - low) / most_steps)
    return [_rounded(at * step, step) for at in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _round_step(least: float) -> float:
    """Return the smallest of 1, 2, 5, 10, 20 and so on, or of their tenths, that is at least this large."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _rounded(time: float, step: float) -> float:
    return float(round(round(time / step) * step, 1 - math.floor(math.log10(step))))
