"""Finds rows of sums, means and the like by their arithmetic, whatever they are called and wherever they stand.

A patient can be average by chance. So a row counts as a summary only if it is unlikely that any of the rows that were
looked at would fit as well: that chance is estimated from how many of the other rows' cells fit.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise

import numpy as np

from securefed.tables.raw import Flags, Positions, Values

_DOUBT, _DOUBT_IF_LABELLED = 1e-4, 0.02
_LONGEST_BLOCK, _FEWEST_ROWS, _MANY_ROWS, _MOST_GROUPS = 10, 2, 30, 2000
_RANKS = {"minimum": 0.0, "lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75, "maximum": 1.0}
_HUGE = 1e100
_KINDS = 12
"""Of summary, any of which a patient might fit."""
_MIXED = ("sum", "mean", "count")
"""A spreadsheet's total row may hold a different one of these in each column."""


@dataclass(frozen=True)
class _Guess:
    """That these rows summarise the others from `start` to `stop`."""

    rows: Sequence[int]
    start: int
    stop: int
    tried: int = 1
    """Among how many rows they were picked."""
    may_be_unknown: bool = False
    """Whether a labelled row among them may hold a summary that is not known here."""
    may_be_loose: bool = False
    """Whether each cell may hold another summary, and some a ratio or the like."""


@np.errstate(over="ignore")  # a cell near the largest float is as far from a summary as infinity is
def find_summaries(columns: Sequence[Values], labelled: Flags) -> dict[int, str]:
    """Say what each summary row holds.

    Args:
        columns: Columns of measurements, with NaN for gaps. A table without summaries is settled by the first few.
        labelled: Marks the rows with a word where the others have none.
    """
    found, rows = dict[int, str](), np.arange(len(labelled))
    while columns and len(rows) > _FEWEST_ROWS:
        search = _Search([_Column(values) for values in columns], labelled)
        more = search.subtotals() or next(filter(None, map(search.verdict, search.guesses())), {})
        if not more:
            break
        found |= {int(rows[row]): what for row, what in more.items()}
        rows, labelled = np.delete(rows, list(more)), np.delete(labelled, list(more))
        columns = [np.delete(values, list(more)) for values in columns]
    return dict(sorted(found.items()))


class _Search:
    def __init__(self, columns: list[_Column], labelled: Flags) -> None:
        self._columns, self._labelled, self._size = columns, labelled, len(labelled)
        self._labels: list[int] = np.flatnonzero(labelled)[:_MOST_GROUPS].tolist()

    def guesses(self) -> Iterator[_Guess]:
        """Yield the blocks at either end, the labelled rows, and the rows that come nearest to a summary."""
        size = self._size
        for length in range(min(_LONGEST_BLOCK, size - _FEWEST_ROWS), 0, -1):
            yield _Guess(range(size - length, size), 0, size, may_be_unknown=True)
            yield _Guess(range(length), 0, size, may_be_unknown=True)
        yield _Guess(self._labels[: 2 * _LONGEST_BLOCK], 0, size)
        yield _Guess([0, size - 1], 0, size)
        yield from (
            _Guess([row], 0, size, may_be_loose=True) for row in (size - 1, 0, *self._labels[: 2 * _LONGEST_BLOCK])
        )
        for target in ("half the sum", "mean", "standard deviation"):
            near = self._columns[0].near(target)
            row = int(near[np.argmin(sum(column.distances(target, near) for column in self._columns[:3]))])
            for before, after in ((0, 4), (0, 3), (1, 2), (0, 2), (1, 1), (2, 0), (0, 1), (1, 0), (0, 0)):
                yield _Guess(range(max(row - before, 0), min(row + after + 1, size)), 0, size, size)

    def subtotals(self) -> dict[int, str]:
        """Find the rows that summarise the group above them, or if labelled the group below."""
        found, start = dict[int, str](), 0
        while start < self._size - 1 and len(found) < _MOST_GROUPS:
            ends = sorted({*self._columns[0].running_sums(start), *[row for row in self._labels if row > start][:2]})
            guesses = (_Guess([row], start, row, 1 if self._labelled[row] else row - start) for row in ends)
            if not (more := next(filter(None, map(self.verdict, guesses)), {})):
                break
            stop = min(more)
            blocks = (range(stop, end) for end in range(min(stop + _LONGEST_BLOCK, self._size), stop + 1, -1))
            found |= next(filter(None, (self.verdict(_Guess(rows, start, stop)) for rows in blocks)), more)
            start = max(found) + 1
        for row, stop in pairwise([*self._labels, self._size]) if not found else ():
            found |= self.verdict(_Guess([row], row + 1, stop))
        return found

    def verdict(self, guess: _Guess) -> dict[int, str]:
        """Return what each of the rows holds, or nothing if the guess is wrong."""
        others = [_Others(column, guess) for column in self._columns]
        # This rejects nearly every wrong guess without a pass over the rows.
        if not any(self._labelled[row] or self._may_be_moments(row, others, guess) for row in guess.rows):
            return {}
        held, chance = dict[int, str](), 1.0
        for row in guess.rows:
            if fit := self._fit(row, others, guess) or (guess.may_be_loose and self._loose_fit(row, others)):
                held[row], chance = fit[1], chance * min(fit[0] * guess.tried * _KINDS, 1)
            elif guess.may_be_unknown and self._labelled[row]:
                held[row] = "summary"
            else:
                return {}
        doubt = _DOUBT_IF_LABELLED / len(self._labels) if self._labelled[list(held)].all() else _DOUBT
        return held if chance < doubt else {}

    def _may_be_moments(self, row: int, others: list[_Others], guess: _Guess) -> bool:
        near = (own.moments_near(float(own.values[row])) for own in others if not math.isnan(own.values[row]))
        return any(islice(near, 3)) if guess.may_be_loose else all(near)

    def _loose_fit(self, row: int, others: list[_Others]) -> tuple[float, str] | None:
        """Half of the cells must fit. Any of them could have, and could have fitted any summary."""
        cells = [own.fits(float(own.values[row])) for own in others if not math.isnan(own.values[row])]
        chances = [[chance for name, chance in fits.items() if name not in _RANKS] for fits in cells]
        if 2 * sum(map(bool, cells)) < len(cells) or not any(chances):
            return None
        fitting = [min(_KINDS * min(each), 1) for each in chances if each]
        return math.prod(fitting) * math.comb(len(cells), len(fitting)), "summary"

    def _fit(self, row: int, others: list[_Others], guess: _Guess) -> tuple[float, str] | None:
        """Return the chance that a patient would fit as well, and the summary that fits all of the row's cells."""
        chances, filled = dict[str, list[float]](), [own for own in others if not math.isnan(own.values[row])]
        for own in filled:
            fits = own.fits(float(own.values[row]))
            chances = {
                name: [*chances.get(name, []), fits[name]] for name in fits if name in chances or own is filled[0]
            }
            if not chances:
                return None
        # In columns that go together, whoever is in the middle or at the top of one is so in all. Without a label, a
        # rank therefore counts once, and a row that has a twin not at all.
        joint = {
            name: min(each) if name in _RANKS and not self._labelled[row] else math.prod(each)
            for name, each in chances.items()
        }
        if not joint:
            return None
        twins = np.all([own.values[guess.start : guess.stop] == own.values[row] for own in filled], axis=0).sum()
        name = min(joint, key=joint.__getitem__)
        return (1.0 if twins > (guess.start <= row < guess.stop) and name != "sum" else joint[name]), name


class _Others:
    """The cells of one column that a guess says are summarised."""

    def __init__(self, column: _Column, guess: _Guess) -> None:
        self.values, self._column, self._guess = column.values, column, guess

    def moments_near(self, value: float) -> dict[str, float]:
        """Return the moments that a cell could be, each with how far from it the cell may lie."""
        rounding, moments = _rounding(value), self._moments
        # A sum of cells that are shown rounded has all their rounding errors.
        reaches = dict.fromkeys(moments, rounding) | {"sum": rounding * (1 + 2 * math.sqrt(moments["count"]))}
        return {name: reach for name, reach in reaches.items() if abs(value - moments[name]) <= reach}

    def fits(self, value: float) -> dict[str, float]:
        """Return the summaries that a cell could be, each with the chance that a patient's cell could be it."""
        if (count := self._moments["count"]) < _FEWEST_ROWS:
            return {}
        fits = {name: self._chance(value, reach) for name, reach in self.moments_near(value).items()}
        if mixed := [fits[name] for name in _MIXED if name in fits]:
            fits["sum, mean or count"] = min(3 * max(mixed), 1)
        rounding = _rounding(value)
        low, high = self._below(value - rounding), self._below(value + rounding)
        for name, rank in _RANKS.items():
            # Programs interpolate quartiles in different ways. The least and the greatest are values of the column.
            if (high > low or 0 < rank < 1) and low - (rank % 0.5 > 0) <= rank * count <= high + (rank % 0.5 > 0):
                fits[name] = min(max(high - low, 3) / count, 1)
        return fits

    def _chance(self, value: float, reach: float) -> float:
        count, spread = self._moments["count"], self._moments["standard deviation"]
        low, high = self._below(value - reach), self._below(value + reach)
        beyond = abs(value - self._moments["mean"]) if high == 0 or low == count else 0
        # A few rows say little about how closely the values crowd near 0.
        scale = min(max(spread, beyond), math.inf if count >= _MANY_ROWS else abs(value))
        smooth = min(2 * reach / (scale or reach), 1) / (
            count ** (1 + (beyond > 20 * spread)) if beyond > 5 * spread > 0 else 1
        )
        return max((high - low) / count, smooth)

    def _below(self, limit: float) -> int:
        stretch = self.values[self._guess.start : self._guess.stop]
        return int(np.count_nonzero(stretch < limit)) - sum(value < limit for value in self._left_out)

    @cached_property
    def _left_out(self) -> list[float]:
        cells = (float(self.values[row]) for row in self._guess.rows if self._guess.start <= row < self._guess.stop)
        return [value for value in cells if abs(value) < _HUGE]

    @cached_property
    def _moments(self) -> dict[str, float]:
        return self._column.moments(self._guess.start, self._guess.stop, self._left_out)


class _Column:
    def __init__(self, values: Values) -> None:
        self.values, self._sums = values, dict[tuple[int, int], tuple[float, float, float, float]]()

    def moments(self, start: int, stop: int, left_out: Sequence[float] = ()) -> dict[str, float]:
        """Of a stretch of rows, without some of its values."""
        if (start, stop) not in self._sums:
            present = (stretch := self.values[start:stop])[np.abs(stretch) < _HUGE]
            present -= (centre := float(present[len(present) // 2]) if len(present) else 0.0)  # keeps squares precise
            self._sums[start, stop] = len(present), float(present.sum()), float(present @ present), centre
        *sums, centre = self._sums[start, stop]
        count, total, squares = (
            whole - sum((own - centre) ** power for own in left_out) for power, whole in enumerate(sums)
        )
        scatter = max(squares - total**2 / max(count, 1), 0)
        variance = scatter / max(count - 1, 1)
        return {
            "count": count,
            "sum": total + count * centre,
            "mean": centre + total / max(count, 1),
            "standard deviation": math.sqrt(variance),
            "population standard deviation": math.sqrt(scatter / max(count, 1)),
            "standard error": math.sqrt(variance / max(count, 1)),
            "variance": variance,
        }

    def distances(self, target: str, rows: Positions | slice) -> Values:
        """Say in standard deviations how far these rows are from a summary of the whole column."""
        moments = self.moments(0, len(self.values))
        aim = moments["sum"] / 2 if target == "half the sum" else moments[target]
        spread = moments["standard deviation"] or 1
        return np.asarray(np.fmin(np.abs(self.values[rows] - aim), abs(aim) + spread) / spread)

    def near(self, target: str) -> Positions:
        """Return the rows that are worth comparing with a summary in further columns."""
        if len(self.values) <= 1000:
            return np.arange(len(self.values))
        distances = self.distances(target, slice(None))
        return np.flatnonzero(distances <= distances.min() + 0.05)

    def running_sums(self, start: int) -> list[int]:
        """Return the first few rows that are about the sum of those from `start` up to them."""
        values = self.values[start:]
        through = np.cumsum(np.where(np.abs(values) < _HUGE, values, 0))
        rows = np.flatnonzero(np.abs(2 * values - through) <= 0.01 * np.abs(values) + 0.5)
        return [int(row) + start for row in rows[rows >= _FEWEST_ROWS][:5]]


def _rounding(value: float) -> float:
    """Half of the last digit that is shown, and a little for the arithmetic."""
    possible = range(13) if round(value, 12) == value else ()
    digits = next((digits for digits in possible if round(value, digits) == value), 300)
    return 0.5 * 10.0**-digits + 1e-6 * abs(value)
