"""Finds, in today's table, the people whom earlier answers used.

Tables are re-sorted, corrected and extended, and studies read different columns. So a row is matched first as a whole,
then by the cells that are remembered, then by most of those cells, and last by its identifier if it has one. A match
that is missed could hide a leak. A false one only costs withheld rows, or an approval.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]
Indices = NDArray[np.intp]

# Matches are taken if strangers would give as many with less than this chance. A correction seldom changes most cells.
_MOST_CELLS_AGREE, _FEW_CELLS_AGREE = 0.1, 1e-3
_FEW = 10
_MOST_WORK = 1e8  # cells that are compared in search of corrected rows, after the commonest set of columns


@dataclass(frozen=True, repr=False)
class DigestedTable:
    """Keyed digests that stand for a table."""

    rows: Digests
    """Of each whole row of the file, with the columns that no study reads."""
    cells: Mapping[str, Digests]
    """By column. A gap has a digest too."""
    identifiers: Digests
    """Of each row's patient number or the like, or 0."""


def recognise(table: DigestedTable, known: DigestedTable) -> Indices:
    """Return each row's position among the known people, or -1. A known cell is 0 if it was never seen."""
    matching = _Matching(table, known)
    matching.accept(*_pair(table.rows, known.rows))
    patterns = list(_by_known_columns(known, np.flatnonzero(~matching.is_found), list(table.cells)))
    # Without identifiers on both sides, equal cells are all that there is to go by.
    doubt = _MOST_CELLS_AGREE if table.identifiers.any() and known.identifiers.any() else math.inf
    for columns, people in patterns:
        matching.by_cells(columns, people, doubt)
    work = 0
    for columns, people in sorted(patterns, key=lambda pattern: -len(pattern[1])):
        # The people of all patterns are tried each time, so those that the limit on work leaves out are tried too.
        for fewer in _fewer_columns(table, known, columns, matching.left(people)) if work < _MOST_WORK else ():
            work += len(fewer) * sum(matching.unmatched)
            doubt = _MOST_CELLS_AGREE if 2 * len(fewer) > len(columns) else _FEW_CELLS_AGREE
            matching.by_cells(fewer, np.flatnonzero(~matching.is_found), doubt)
    rows, people = (np.flatnonzero(marks) for marks in (matching.people < 0, ~matching.is_found))
    rows, people = rows[table.identifiers[rows] != 0], people[known.identifiers[people] != 0]
    left, right = _pair(table.identifiers[rows], known.identifiers[people])
    matching.accept(rows[left], people[right])
    return matching.people


class _Matching:
    def __init__(self, table: DigestedTable, known: DigestedTable) -> None:
        self._table, self._known, self._agreement = table, known, cache(self._chance_of_agreeing)
        self.people, self.is_found = np.full(len(table.rows), -1), np.zeros(len(known.rows), bool)

    @property
    def unmatched(self) -> tuple[int, int]:
        return int((self.people < 0).sum()), int((~self.is_found).sum())

    def left(self, people: Indices) -> Indices:
        return people[~self.is_found[people]] if all(self.unmatched) else people[:0]

    def accept(self, rows: Indices, people: Indices) -> None:
        self.people[rows], self.is_found[people] = people, True

    def by_cells(self, columns: Sequence[str], people: Indices, doubt: float) -> None:
        """Match those who agree in these columns. The chance that strangers would must be below `doubt`."""
        if not len(people := self.left(people)):
            return
        rows, rarest = np.flatnonzero(self.people < 0), min(columns, key=self._agreement)
        strangers, values = (len(rows), len(people)), np.sort(self._known.cells[rarest][people])
        cells = self._table.cells[rarest][rows]
        rows = rows[values[np.searchsorted(values, cells) % len(values)] == cells]  # a quick first sieve
        keys = _keys(self._table, columns, rows)
        left, right = _pair(keys, _keys(self._known, columns, people))
        # If all but a few agree, the totals would differ by those few, whoever they are.
        is_telling = len(np.unique(keys[left])) >= _FEW or 2 * self.unmatched[1] > len(self.is_found) > 5 * _FEW
        nearly_all = is_telling and max(self.unmatched) - len(left) < _FEW
        expected = math.prod(strangers) * math.prod(map(self._agreement, columns))
        if nearly_all or _log_chance(len(left), expected) < math.log(doubt):
            self.accept(rows[left], people[right])

    def _chance_of_agreeing(self, column: str) -> float:
        """Of two people, in one column."""
        counts, size = np.unique(self._table.cells[column], return_counts=True)[1].astype(float), len(self.people)
        return float(counts @ (counts - 1) + 1e-3) / (size * (size - 1) + 1e-3)


def _by_known_columns(known: DigestedTable, people: Indices, names: list[str]) -> Iterator[tuple[list[str], Indices]]:
    """Sort people by which of these columns are known of them, those with the most first."""
    if not (len(people) and (names := [name for name in names if name in known.cells])):
        return
    marks = np.column_stack([known.cells[name][people] != 0 for name in names])
    packed = np.packbits(marks, axis=1)
    _, first, pattern = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_index=True, return_inverse=True)
    for number in np.argsort(-marks[first].sum(axis=1), kind="stable"):
        if columns := [name for name, is_known in zip(names, marks[first[number]], strict=True) if is_known]:
            yield columns, people[pattern == number]


def _fewer_columns(
    table: DigestedTable, known: DigestedTable, columns: list[str], people: Indices
) -> Iterator[list[str]]:
    """Yield the columns in which corrected rows may still agree: all but one, without the most changed, each alone."""
    if not len(people):
        return
    ranked, dropped = sorted(columns, key=lambda name: np.isin(known.cells[name][people], table.cells[name]).sum()), 0
    while len(kept := ranked[dropped:]) > 1:
        yield from ([name for name in kept if name != changed] for changed in kept)
        dropped = 2 * dropped or 1
    yield from ([name] for name in reversed(ranked))


def _keys(table: DigestedTable, columns: Sequence[str], rows: Indices) -> Digests:
    """Each column's digests have a key of their own, so their sum tells rows apart."""
    return sum((table.cells[name][rows] for name in columns), np.zeros(len(rows), np.uint64))


def _pair(first: Digests, second: Digests) -> tuple[Indices, Indices]:
    """Pair equal digests one to one: the first of a kind with the first, the second with the second."""
    left, right = np.argsort(first, kind="stable"), np.argsort(second, kind="stable")
    first, second = first[left], second[right]
    partner = np.searchsorted(second, first) + np.arange(len(first)) - np.searchsorted(first, first)
    has_one = partner < np.searchsorted(second, first, side="right")
    return left[has_one], right[partner[has_one]]


def _log_chance(matches: int, expected: float) -> float:
    """Bound the Poisson chance of so many matches among strangers by expected**matches / matches!."""
    return matches * math.log(expected or 1e-300) - math.lgamma(matches + 1)
