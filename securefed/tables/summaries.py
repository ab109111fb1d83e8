"""Finds rows of sums, means and the like by their arithmetic, whatever they are called and wherever they stand.

A spreadsheet often ends in a row of totals. Read as a patient, that row would be a huge outlier. The search guesses
which rows might be summaries, and checks each guess against the other rows' moments and quantiles.

A patient can be average by chance. So a row counts as a summary only if it is unlikely that any of the rows that were
tried would fit as well. That chance is estimated from how many of the other rows' cells would fit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from securefed.array_types import Flags, Indices
from securefed.forking import cached_property
from securefed.tables.cells.raw import Values

_ACCEPTED_RISK = 1e-4
"""A row is removed only if the chance that it is really a patient's is estimated to be below this."""
_ACCEPTED_RISK_IF_LABELLED = 0.02
"""The same, for rows that also have a word where other rows have none. All such rows share this risk."""
_LONGEST_BLOCK = 10
"""How many consecutive summary rows are looked for, such as a mean, a standard deviation and quartiles."""
_FEWEST_ROWS = 2
_MANY_ROWS = 30
_MOST_GROUPS = 2000
_QUANTILES = {"minimum": 0.0, "lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75, "maximum": 1.0}
"""The summaries that are quantiles, each with the share of the rows that lies below it."""
_HUGE = 1e100
"""Larger values are ignored, since their squares could overflow."""
_KINDS = 12
"""How many kinds of summary row are tried. Each chance is multiplied by this, to correct for the multiple tests."""
_MIXED = ("sum", "mean", "count")
"""A spreadsheet's total row may hold a different one of these in each column."""


@dataclass(frozen=True)
class _Guess:
    """The guess that `rows` summarise the other rows from `start` up to `stop`."""

    rows: Sequence[int]
    start: int
    stop: int
    tried: int = 1
    """From how many candidates the rows were picked. The more there were, the likelier a patient fits by chance."""
    may_be_unknown: bool = False
    """Whether to accept a labelled row in the block even if it fits none of the known summaries."""
    may_be_loose: bool = False
    """Whether each cell may hold a different summary, and some cells even a ratio that is no known summary."""


class _Fit(NamedTuple):
    """A summary that a row could hold, and the chance that a patient's row would fit it as well."""

    summary: str
    chance: float


class _Sums(NamedTuple):
    """The sums of the powers 0, 1 and 2 of some values, measured from a centre that keeps the squares precise."""

    size: float
    total: float
    squares: float
    centre: float


@np.errstate(over="ignore")  # a cell near the largest float is as far from a summary as infinity is
def find_summaries(columns: Sequence[Values], labelled: Flags) -> dict[int, str]:
    """Return the position of each summary row, with what it holds, such as {60: "sum"}.

    Args:
        columns: Columns of measurements, with NaN for missing values. The first few settle most tables, so the most
            varied columns should come first.
        labelled: Marks the rows that have a word where the other rows have none.
    """
    found: dict[int, str] = {}
    rows = np.arange(len(labelled))
    # Removing some summaries can uncover others, such as a grand total beside subtotals.
    while columns and len(rows) > _FEWEST_ROWS:
        search = _Search([_Column(values) for values in columns], labelled)
        more = search.subtotals() or search.first_confirmed(search.guesses())
        if not more:
            break
        found |= {int(rows[row]): what for row, what in more.items()}
        rows = np.delete(rows, list(more))
        labelled = np.delete(labelled, list(more))
        columns = [np.delete(values, list(more)) for values in columns]
    return dict(sorted(found.items()))


class _Search:
    """Makes and checks guesses about which rows of a table are summaries."""

    def __init__(self, columns: list[_Column], labelled: Flags) -> None:
        self._columns = columns
        self._labelled = labelled
        self._size = len(labelled)
        self._labelled_rows: list[int] = np.flatnonzero(labelled)[:_MOST_GROUPS].tolist()

    def guesses(self) -> Iterator[_Guess]:
        """Yield the blocks at either end, the labelled rows, and the rows that come nearest to a summary."""
        size = self._size
        for length in range(min(_LONGEST_BLOCK, size - _FEWEST_ROWS), 0, -1):
            yield _Guess(range(size - length, size), 0, size, may_be_unknown=True)
            yield _Guess(range(length), 0, size, may_be_unknown=True)
        yield _Guess(self._labelled_rows[: 2 * _LONGEST_BLOCK], 0, size)
        yield _Guess([0, size - 1], 0, size)
        for row in (size - 1, 0, *self._labelled_rows[: 2 * _LONGEST_BLOCK]):
            yield _Guess([row], 0, size, may_be_loose=True)
        # A row that holds the sum of all the others is half of the whole column's sum.
        for target in ("half the sum", "mean", "standard deviation"):
            near = self._columns[0].near(target)
            row = int(near[np.argmin(sum(column.distances(target, near) for column in self._columns[:3]))])
            for before, after in ((0, 4), (0, 3), (1, 2), (0, 2), (1, 1), (2, 0), (0, 1), (1, 0), (0, 0)):
                yield _Guess(range(max(row - before, 0), min(row + after + 1, size)), 0, size, tried=size)

    def subtotals(self) -> dict[int, str]:
        """Find the rows that summarise the group of rows above them or, failing that, the group below them."""
        return self._subtotals_below_groups() or self._subtotals_above_groups()

    def first_confirmed(self, guesses: Iterable[_Guess]) -> dict[int, str]:
        """Return the summary rows of the first guess that is right, or nothing if none is."""
        for guess in guesses:
            if found := self._confirm(guess):
                return found
        return {}

    def _subtotals_below_groups(self) -> dict[int, str]:
        found: dict[int, str] = {}
        start = 0
        while start < self._size - 1 and len(found) < _MOST_GROUPS:
            next_labelled = [row for row in self._labelled_rows if row > start][:2]
            candidates = sorted({*self._columns[0].running_sums(start), *next_labelled})
            subtotal = self.first_confirmed(
                _Guess([row], start, row, tried=1 if self._labelled[row] else row - start) for row in candidates
            )
            if not subtotal:
                break
            # More summaries of the same group may follow the first. Try the longest such block first.
            stop = min(subtotal)
            ends = range(min(stop + _LONGEST_BLOCK, self._size), stop + 1, -1)
            found |= self.first_confirmed(_Guess(range(stop, end), start, stop) for end in ends) or subtotal
            start = max(found) + 1
        return found

    def _subtotals_above_groups(self) -> dict[int, str]:
        """Try each labelled row as the summary of the rows from there down to the next labelled row."""
        found: dict[int, str] = {}
        for row, stop in pairwise([*self._labelled_rows, self._size]):
            found |= self._confirm(_Guess([row], row + 1, stop))
        return found

    def _confirm(self, guess: _Guess) -> dict[int, str]:
        """Return which summary each of the guessed rows holds, or nothing if the guess is wrong or too uncertain."""
        others = [_Others(column, guess) for column in self._columns]
        # This rejects nearly every wrong guess without a pass over the rows.
        if not any(self._labelled[row] or self._may_be_moments(row, others, guess) for row in guess.rows):
            return {}
        summaries: dict[int, str] = {}
        chance = 1.0
        for row in guess.rows:
            fit = self._fit(row, others, guess)
            if fit is None and guess.may_be_loose:
                fit = self._loose_fit(row, others)
            if fit is not None:
                summaries[row] = fit.summary
                chance *= min(fit.chance * guess.tried * _KINDS, 1)
            elif guess.may_be_unknown and self._labelled[row]:
                summaries[row] = "summary"
            else:
                return {}
        are_all_labelled = self._labelled[list(summaries)].all()
        accepted_risk = _ACCEPTED_RISK_IF_LABELLED / len(self._labelled_rows) if are_all_labelled else _ACCEPTED_RISK
        return summaries if chance < accepted_risk else {}

    def _may_be_moments(self, row: int, others: list[_Others], guess: _Guess) -> bool:
        """Quickly say whether all a row's cells are near moments. For a loose guess, one of three is enough."""
        near = (own.moments_near(float(own.values[row])) for own in others if not math.isnan(own.values[row]))
        return any(islice(near, 3)) if guess.may_be_loose else all(near)

    def _loose_fit(self, row: int, others: list[_Others]) -> _Fit | None:
        """Accept a row if half of its cells each fit some summary. The chance allows for which cells and summaries."""
        cells = [own.fits(float(own.values[row])) for own in others if not math.isnan(own.values[row])]
        if 2 * sum(1 for fits in cells if fits) < len(cells):
            return None
        chances = []
        for fits in cells:
            if of_moments := [chance for name, chance in fits.items() if name not in _QUANTILES]:
                chances.append(min(_KINDS * min(of_moments), 1))
        if not chances:
            return None
        return _Fit("summary", math.prod(chances) * math.comb(len(cells), len(chances)))

    def _fit(self, row: int, others: list[_Others], guess: _Guess) -> _Fit | None:
        """Find the one summary that best fits all of a row's filled cells, if any does."""
        filled = [own for own in others if not math.isnan(own.values[row])]
        if not filled:
            return None
        chances: dict[str, list[float]] = {}
        for own in filled:
            fits = own.fits(float(own.values[row]))
            if own is filled[0]:
                chances = {name: [chance] for name, chance in fits.items()}
            else:
                chances = {name: [*chances[name], chance] for name, chance in fits.items() if name in chances}
            if not chances:
                return None

        # If columns are correlated, whoever is in the middle or at the top of one is so in all. So in a row without a
        # label, a quantile counts as evidence only once.
        joint = {
            name: min(each) if name in _QUANTILES and not self._labelled[row] else math.prod(each)
            for name, each in chances.items()
        }
        best = min(joint, key=joint.__getitem__)
        # If another row has the very same values, then patients do fit this summary.
        equal_rows = np.all([own.values[guess.start : guess.stop] == own.values[row] for own in filled], axis=0).sum()
        duplicates = equal_rows - 1 if guess.start <= row < guess.stop else equal_rows
        if duplicates > 0 and best != "sum":
            return _Fit(best, 1.0)
        return _Fit(best, joint[best])


class _Others:
    """The cells of one column that, according to a guess, the guessed rows summarise."""

    def __init__(self, column: _Column, guess: _Guess) -> None:
        self.values = column.values
        self._column = column
        self._guess = guess

    def moments_near(self, value: float) -> dict[str, float]:
        """Return the moments, such as "mean", that this cell could be, each with the rounding error that is allowed."""
        rounding = _rounding(value)
        moments = self._moments
        # A sum of cells that are shown rounded has all their rounding errors.
        of_sum = rounding * (1 + 2 * math.sqrt(moments["count"]))
        near = {}
        for name, moment in moments.items():
            reach = of_sum if name == "sum" else rounding
            if abs(value - moment) <= reach:
                near[name] = reach
        return near

    def fits(self, value: float) -> dict[str, float]:
        """Return the summaries that a cell could be, each with the chance that a patient's cell could be it."""
        count = self._moments["count"]
        if count < _FEWEST_ROWS:
            return {}
        fits = {name: self._chance(value, reach) for name, reach in self.moments_near(value).items()}
        if mixed := [fits[name] for name in _MIXED if name in fits]:
            fits["sum, mean or count"] = min(3 * max(mixed), 1)
        rounding = _rounding(value)
        low, high = self._below(value - rounding), self._below(value + rounding)
        for name, rank in _QUANTILES.items():
            if rank in (0, 1) and high <= low:
                continue  # a minimum or maximum must be one of the column's values
            slack = 1 if rank in (0.25, 0.75) else 0  # programs interpolate quartiles in different ways
            if low - slack <= rank * count <= high + slack:
                fits[name] = min(max(high - low, 3) / count, 1)
        return fits

    def _chance(self, value: float, reach: float) -> float:
        """Estimate the chance that a patient's cell lies within `reach` of `value`.

        That is the share of the cells that do so, but no less than a smooth distribution would give.
        """
        count, spread = self._moments["count"], self._moments["standard deviation"]
        low, high = self._below(value - reach), self._below(value + reach)
        is_outside_range = high == 0 or low == count
        distance = abs(value - self._moments["mean"]) if is_outside_range else 0
        scale = max(spread, distance)
        if count < _MANY_ROWS:
            scale = min(scale, abs(value))  # a few rows say little about how closely the values crowd near 0
        smooth = min(2 * reach / (scale or reach), 1)
        # A patient is seldom far outside the range of all the others, where a sum usually lies.
        if distance > 20 * spread > 0:
            smooth /= count**2
        elif distance > 5 * spread > 0:
            smooth /= count
        return max((high - low) / count, smooth)

    def _below(self, limit: float) -> int:
        """Count the summarised cells that are below a limit."""
        stretch = self.values[self._guess.start : self._guess.stop]
        return int(np.count_nonzero(stretch < limit)) - sum(value < limit for value in self._left_out)

    @cached_property
    def _left_out(self) -> list[float]:
        """The guessed rows' own cells, if they lie among the summarised rows and so must not be counted."""
        cells = (float(self.values[row]) for row in self._guess.rows if self._guess.start <= row < self._guess.stop)
        return [value for value in cells if abs(value) < _HUGE]

    @cached_property
    def _moments(self) -> dict[str, float]:
        return self._column.moments(self._guess.start, self._guess.stop, self._left_out)


class _Column:
    """One column of measurements. It remembers its sums, so that most guesses need no pass over the rows."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self._sums: dict[tuple[int, int], _Sums] = {}

    def moments(self, start: int, stop: int, left_out: Sequence[float] = ()) -> dict[str, float]:
        """Return the count, sum, mean and spreads of the rows from `start` up to `stop`, without the given values."""
        sums = self._sums_of(start, stop)
        centre = sums.centre
        count = sums.size - len(left_out)
        total = sums.total - sum(value - centre for value in left_out)
        squares = sums.squares - sum((value - centre) ** 2 for value in left_out)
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

    def distances(self, target: str, rows: Indices | slice) -> Values:
        """Say in standard deviations how far these rows are from a summary of the whole column."""
        moments = self.moments(0, len(self.values))
        aim = moments["sum"] / 2 if target == "half the sum" else moments[target]
        spread = moments["standard deviation"] or 1
        return np.asarray(np.fmin(np.abs(self.values[rows] - aim), abs(aim) + spread) / spread)

    def near(self, target: str) -> Indices:
        """Return the rows that are near a summary of this column, and so are worth checking in further columns."""
        if len(self.values) <= 1000:
            return np.arange(len(self.values))
        distances = self.distances(target, slice(None))
        return np.flatnonzero(distances <= distances.min() + 0.05)

    def running_sums(self, start: int) -> list[int]:
        """Return the first few rows that are about the sum of all the rows from `start` down to just above them."""
        values = self.values[start:]
        through = np.cumsum(np.where(np.abs(values) < _HUGE, values, 0))
        rows = np.flatnonzero(np.abs(2 * values - through) <= 0.01 * np.abs(values) + 0.5)
        return [int(row) + start for row in rows[rows >= _FEWEST_ROWS][:5]]

    def _sums_of(self, start: int, stop: int) -> _Sums:
        if (start, stop) not in self._sums:
            stretch = self.values[start:stop]
            present = stretch[np.abs(stretch) < _HUGE]
            centre = float(present[len(present) // 2]) if len(present) else 0.0
            present -= centre
            self._sums[start, stop] = _Sums(len(present), float(present.sum()), float(present @ present), centre)
        return self._sums[start, stop]


@lru_cache(maxsize=256)  # the guesses overlap, and so ask about the same cells
def _rounding(value: float) -> float:
    """Return how far a cell may be from its true value: half of its last digit, and a little for the arithmetic."""
    for_arithmetic = 1e-6 * abs(value)
    if round(value, 12) != value:
        return 0.5e-300 + for_arithmetic  # the cell was not rounded
    digits = next(digits for digits in range(13) if round(value, digits) == value)
    return 0.5 * 10.0**-digits + for_arithmetic
