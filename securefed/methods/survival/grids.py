"""Public grids of times. Their edges are round numbers, chosen from totals that are already released."""

import math
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise

import numpy as np

from securefed.array_types import Flags, Matrix

_FINEST, _FINEST_FOR_WHOLE_NUMBERS = 400, 10_000
"""Into how many intervals a median time may be divided, under blurring. See `least_width`."""
_SPREADS = 3
"""By Cantelli's inequality, at least nine in ten times are below their mean plus so many standard deviations."""
_FINE_STEPS, _COARSE_STEPS, _TABLE_STEPS = 3000, 10, 8
_MOST_PARTS = 50
_GROWTH = 1.005
_ROUNDING = 1e-9


def is_round(low: float, high: float) -> bool:
    """Say whether an interval is 1, 2 or 5 times a power of ten wide, and starts at a multiple of its width."""
    width = _round_step((high - low) * (1 - _ROUNDING))
    return math.isclose(width, high - low, rel_tol=_ROUNDING) and _is_multiple(low, width)


def fine(mean: float, spread: float, rows: int) -> list[float]:
    """Return a grid that covers every time, and on which a curve can hardly be told from the one on exact times."""
    edges = _even(0, mean + _SPREADS * spread, _FINE_STEPS)
    step, longest = edges[1], mean + spread * math.sqrt(rows)
    while edges[-1] <= longest:
        edges.append(_rounded(edges[-1] * _GROWTH, step))
    return sorted(set(edges))


def sharpened(edges: Sequence[float], is_busy: Flags, more_edges: int) -> list[float]:
    """Add at most so many round edges within the intervals that are marked as busy."""
    busy = list(compress(pairwise(edges), is_busy))
    most_each = min(more_edges // max(len(busy), 1), _MOST_PARTS)
    finer = list(edges)
    if not most_each:
        return finer
    for low, high in busy:
        finer += [time for time in _even(low, high, most_each) if low < time < high]
    return sorted(set(finer))


def least_width(median: float) -> float:
    """Return the narrowest interval that a site with this median time counts in, under blurring.

    Each narrower one would tell the coordinator a little more. But whole days must be told apart, even over decades.
    """
    return max(min(median / _FINEST, 1), median / _FINEST_FOR_WHOLE_NUMBERS)


def narrowest(mean: float, spread: float) -> float:
    """Return a round width that the sites will accept."""
    return _round_step(least_width(mean + _SPREADS * spread))


def coarse(mean: float, spread: float) -> list[float]:
    """Return a few round intervals, for a first look at when the events happen."""
    least = _round_step((mean + _SPREADS * spread) / _FINEST)
    low, high = max(mean - _SPREADS * spread, 0), mean + _SPREADS * spread
    edges = _even(min(low, high - _COARSE_STEPS * least), high, _COARSE_STEPS)
    return in_round_intervals([*edges[:-1], math.ceil(edges[-1] / least - _ROUNDING) * least], least)


def divided(edges: Sequence[float], most_parts: Matrix, least: float) -> list[float]:
    """Divide each interval evenly into at most so many round intervals, which are at least `least` wide."""
    finer = list(edges)
    for (low, high), most in zip(pairwise(edges), most_parts.tolist(), strict=False):
        widths = [width for width in _widths(high - low, least) if _is_multiple(width, least)]
        widths = [high - low, *(width for width in widths if _is_multiple(high - low, width))]
        parts = max(round((high - low) / width) for width in widths if (high - low) / width <= max(most, 1) + _ROUNDING)
        finer += [_rounded(time, (high - low) / parts) for time in np.linspace(low, high, parts + 1).tolist()]
    return sorted(set(finer))


def in_round_intervals(times: Sequence[float], least: float) -> list[float]:
    """Return a grid of round intervals, at least `least` wide, that has an edge at or near each of these times."""
    edges = [0.0]
    for time in sorted(times):
        while fitting := _fitting_width(edges[-1], time, least):
            edges.append(_rounded(edges[-1] + fitting, fitting))
    return edges


def for_table(edges: Sequence[float], at_risk: Matrix, least: float) -> list[float]:
    """Return a few round times that span the part of a grid at which at least so many patients are at risk."""
    followed = np.take(edges, np.flatnonzero(at_risk >= least))
    if len(followed) < 2:
        return list(edges[:2])
    low, high = float(followed[0]), float(followed[-1])
    return [time for time in _even(low, high, _TABLE_STEPS) if low <= time <= high]


def _fitting_width(low: float, high: float, least: float) -> float:
    """Return the width of the widest round interval from `low` that ends by `high`, or 0 if there is none.

    It must end at a multiple of `least` too, so that other round intervals can go on from there.
    """
    widths = _widths(high - low, least)
    return next((width for width in widths if _is_multiple(low, width) and _is_multiple(width, least)), 0)


def _widths(most: float, least: float) -> Iterator[float]:
    """Yield the round widths from `most` down to `least`."""
    if most < least * (1 - _ROUNDING):
        return
    for exponent in range(math.ceil(math.log10(most)), math.floor(math.log10(least)) - 1, -1):
        for factor in (5, 2, 1):
            if least * (1 - _ROUNDING) <= factor * 10.0**exponent <= most * (1 + _ROUNDING):
                yield factor * 10.0**exponent


def _is_multiple(time: float, width: float) -> bool:
    return abs(time / width - round(time / width)) < 1e-6


def _even(low: float, high: float, most_steps: int) -> list[float]:
    step = _round_step((high - low) / most_steps)
    return [_rounded(at * step, step) for at in range(max(math.floor(low / step), 0), math.ceil(high / step) + 1)]


def _round_step(least: float) -> float:
    """Return the smallest of 1, 2, 5, 10, 20 and so on, or of their tenths, that is at least this large."""
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least)


def _rounded(time: float, step: float) -> float:
    return float(round(round(time / step) * step, 1 - math.floor(math.log10(step))))
