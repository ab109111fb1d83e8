"""Finds, in today's table, the people whom earlier answers used.

Tables have no reliable identifier. They are re-sorted, corrected and extended, and studies read different columns. So a
row is matched first as a whole, then by the cells that were used before, and last by most of those cells. A match that
is missed could hide a leak. A false one only costs a few withheld rows.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

Digests = NDArray[np.uint64]
Indices = NDArray[np.intp]

_BY_CHANCE = 1e-3
_FEW = 10


@dataclass(frozen=True, repr=False)
class DigestedTable:
    """Keyed digests that stand for a table."""

    rows: Digests
    """Of each whole row of the file, with the columns that no study reads."""
    cells: Mapping[str, Digests]
    """By column, with 0 for a gap."""


def recognise(table: DigestedTable, known: DigestedTable) -> Indices:
    """Return each row's position among the known people, or -1. A known cell is 0 if no answer has used it."""
    people, is_found = np.full(len(table.rows), -1), np.zeros(len(known.rows), bool)

    def accept(rows: Indices, found: Indices) -> None:
        people[rows], is_found[found] = found, True

    def match(candidates: Indices, columns: Sequence[str]) -> tuple[Indices, Indices, Digests]:
        rows, candidates = np.flatnonzero(people < 0), candidates[~is_found[candidates]]
        keys = _keys(table, columns, rows)
        left, right = _pair(keys, _keys(known, columns, candidates))
        return rows[left], candidates[right], keys[left]

    @cache
    def agreement(column: str) -> float:
        """The chance that two people have the same value."""
        counts = np.unique(table.cells[column], return_counts=True)[1].astype(float)
        return float(counts @ (counts - 1) + 1) / (len(people) * (len(people) - 1) + 1)

    accept(*_pair(table.rows, known.rows))
    missing = list(_by_known_columns(known, np.flatnonzero(~is_found), list(table.cells)))
    for columns, candidates in missing:
        accept(*match(candidates, columns)[:2])
    for columns, candidates in missing:
        for fewer in _fewer_columns(table, known, columns, candidates[~is_found[candidates]]):
            unmatched = int((people < 0).sum()), int((~is_found[candidates]).sum())
            if not all(unmatched):
                break
            rows, found, keys = match(candidates, fewer)
            nearly_all = max(unmatched) - len(rows) < _FEW <= len(np.unique(keys))
            if nearly_all or _is_no_accident(len(rows), math.prod(unmatched) * math.prod(map(agreement, fewer))):
                accept(rows, found)
    return people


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


def _is_no_accident(matches: int, expected: float) -> bool:
    """Bound the Poisson chance of so many matches among strangers by expected**matches / matches!."""
    return matches > 0 and matches * math.log(expected or 1e-300) - math.lgamma(matches + 1) < math.log(_BY_CHANCE)
