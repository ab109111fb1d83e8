"""Finds each arm's median and quartiles from counts in bins, which narrow down on them from one sum to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.methods.describe.statistics import BaselineBins, Bins

SHARES = 0.25, 0.5, 0.75
_SPREADS = 1.8
"""By Cantelli's inequality, the quartiles are within √3 standard deviations of the mean."""
_LARGEST_BIN = 1e13
_MOST_FIRST_BINS = 100

ColumnAndArm = tuple[str, int | None]
"""The arm None stands for everyone."""


class Summary(NamedTuple):
    """What the earlier sums said of one column in one arm."""

    people: int
    mean: float
    std: float


class _Effort(NamedTuple):
    sums: int
    digits: int
    """How many decimal digits each sum after the first adds."""
    fewest_people: int
    """A bin with fewer people is not divided further."""


@dataclass(eq=False)
class _Search:
    """Where the value of one rank is known to lie: in the bin above `bin` × 10^`exponent`."""

    arm: int | None
    rank: float
    """The rank among the people in the bin, where the middle of the first person's place is one half."""
    people: float
    bin: int = 0
    exponent: int = 0
    is_on_edge: bool = False
    """Whether all the column's values are multiples of the bins' width, so that this one is the bin's upper edge."""

    def narrow(self, first_bin: int, counts: Matrix, exponent: int) -> None:
        """Move into one of these neighbouring bins, whose counts may have noise."""
        so_far = np.maximum.accumulate(np.maximum(np.cumsum(counts), 0))
        chosen = min(int(np.searchsorted(so_far, self.rank)), len(counts) - 1)
        before = so_far[chosen - 1] if chosen else 0
        self.rank, self.people = self.rank - before, so_far[chosen] - before
        self.bin, self.exponent = first_bin + chosen, exponent

    @property
    def value(self) -> float:
        within = 1 if self.is_on_edge else min(max(self.rank / max(self.people, 1e-9), 0), 1)
        return round((self.bin + within) * 10.0**self.exponent, 1 - self.exponent)


def quartiles(
    session: Session, by: str | None, summaries: Mapping[ColumnAndArm, Summary]
) -> dict[ColumnAndArm, Matrix]:
    """Return the lower quartile, the median and the upper quartile of each column in each arm.

    If the caller holds every table they are NumPy's, to nine digits of the spread. Between parties, a bin with few
    people is not divided, and the value is interpolated. So the result is no single patient's value.
    """
    least = session.study.rules.min_differing
    effort = _Effort(6, 2, 0) if session.shows_everything else _Effort(3, 1, 2 * least)
    searches = {
        (name, arm): [_Search(arm, rank, summary.people) for rank in _ranks(summary.people)]
        for (name, arm), summary in summaries.items()
    }
    by_column: dict[str, list[_Search]] = {}
    for (name, _), own in searches.items():
        by_column.setdefault(name, []).extend(own)

    asked = [_first_bins(name, [each for (own, _), each in summaries.items() if own == name]) for name in by_column]
    for number in range(effort.sums):
        if not asked:
            break
        totals = session.sum(BaselineBins(by, asked)).value
        for bins, sums in zip(asked, totals, strict=True):
            for search in by_column[bins.column]:
                _narrow(search, bins, sums, is_first=number == 0)
            by_column[bins.column] = [search for search in by_column[bins.column] if _goes_on(search, effort)]
        asked = [_finer_bins(name, open_searches, effort) for name, open_searches in by_column.items() if open_searches]

    found = {}
    for column_and_arm, own in searches.items():
        below, above = np.reshape([search.value for search in own], (2, -1))
        share_above = (summaries[column_and_arm].people - 1) * np.array(SHARES) % 1
        found[column_and_arm] = np.sort(below + share_above * (above - below))
    return found


def _ranks(people: int) -> list[float]:
    """A quartile lies between two neighbouring values. Return the ranks of the three lower ones, and then the upper."""
    places = [(people - 1) * share for share in SHARES]
    return [rounded(place) + 0.5 for rounded in (math.floor, math.ceil) for place in places]


def _first_bins(name: str, summaries: list[Summary]) -> Bins:
    low = min(summary.mean - _SPREADS * summary.std for summary in summaries)
    high = max(summary.mean + _SPREADS * summary.std for summary in summaries)
    exponent = math.ceil(math.log10((high - low) / (_MOST_FIRST_BINS / 2.5)))
    first, last = math.floor(low / 10.0**exponent) - 1, math.ceil(high / 10.0**exponent)
    return Bins(name, exponent, list(range(first, last)), counts_beyond=True)


def _finer_bins(name: str, searches: list[_Search], effort: _Effort) -> Bins:
    parts = 10**effort.digits
    bins = {search.bin * parts + part for search in searches for part in range(parts)}
    return Bins(name, searches[0].exponent - effort.digits, sorted(bins))


def _narrow(search: _Search, bins: Bins, sums: dict[str, Matrix], is_first: bool) -> None:
    counts = sums["counts"].sum(axis=1) if search.arm is None else sums["counts"][:, search.arm]
    first_bin = bins.numbers[0]
    if not is_first:
        parts = 10 ** (search.exponent - bins.exponent)
        first_bin = search.bin * parts
        counts = counts[bins.numbers.index(first_bin) :][:parts]
    # The counts must add up to the people who are known to be there.
    counts = counts + (search.people - counts.sum()) / len(counts)
    search.narrow(first_bin, counts, bins.exponent)
    search.is_on_edge = not sums["off the edges"]


def _goes_on(search: _Search, effort: _Effort) -> bool:
    has_digits_left = abs(search.bin) * 10**effort.digits < _LARGEST_BIN
    return not search.is_on_edge and search.people >= effort.fewest_people and has_digits_left
