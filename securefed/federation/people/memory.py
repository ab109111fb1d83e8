"""What a site remembers of each person whom an answer has used. Its ledger stores the changes, sealed."""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from itertools import count, takewhile

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.federation.people.recognising import DigestedTable, Digests, recognise
from securefed.federation.people.withholding import rows_to_use

Flags = NDArray[np.bool_]

# What is remembered of a person. A cell may have been used with several values, which are numbered from 0.
_ROW, _GROUP = "row", "group"
_MIXED = 2  # in place of a circumstance's digest, which is odd, once there have been two


def _cell(column: str, version: int) -> str:
    return f"cell {version} {column}"


class _Changes(msgspec.Struct):
    people: int
    facts: dict[str, tuple[bytes, bytes]]
    """A bit for each person, and the new values of those whose bit is set."""


class Memory:
    """Named facts, each a number for every known person, with 0 where there is none."""

    def __init__(self) -> None:
        self.people, self._facts = 0, dict[str, Digests]()

    def __contains__(self, fact: str) -> bool:
        return fact in self._facts

    def get(self, fact: str, people: int) -> Digests:
        """Return a copy, filled up with zeros to this many people."""
        values, known = np.zeros(people, np.uint64), self._facts.get(fact, ())
        values[: len(known)] = known
        return values

    def apply(self, changes: bytes) -> None:
        decoded = msgspec.msgpack.decode(zlib.decompress(changes), type=_Changes)
        self.people = decoded.people
        for fact, (bits, values) in decoded.facts.items():
            self._facts[fact] = self.get(fact, self.people)
            self._facts[fact][np.unpackbits(np.frombuffer(bits, np.uint8), count=self.people).view(bool)] = (
                np.frombuffer(values, "<u8")
            )


class Recall:
    """The memory, lined up with the rows of today's table, for one question about these columns."""

    def __init__(self, memory: Memory, table: DigestedTable, columns: Sequence[str]) -> None:
        self._memory, self._table, self._columns = memory, table, columns
        latest = {name: self._latest(name) for name in table.cells if _cell(name, 0) in memory}
        self._people = recognise(table, DigestedTable(memory.get(_ROW, memory.people), latest))
        self._groups = memory.get(_GROUP, memory.people + 1)  # the last, 0, is that of person -1: a new row
        self._versions = {name: self._version(name) for name in columns}
        self._changed_alike = np.zeros(len(table.rows), np.uint64)
        for version in self._versions.values():
            self._changed_alike = self._changed_alike * np.uint64(1_000_003) + version

    def usable(self, wanted: Flags, least: int) -> Flags:
        """Mark the wanted rows, less those that would make a group of fewer than `least` people."""
        if not self._memory.people:
            return wanted  # with nothing to subtract, the other sites' rows hide even a few
        sizes = np.bincount(self._groups[:-1].astype(np.intp))
        groups = self._groups[self._people]
        # A study with a weaker rule may have left small groups, which no further answer uses if it can do without.
        used = wanted & ((groups == 0) | (sizes[groups] >= least))
        used = used if used.any() else wanted.copy()
        used[used] = rows_to_use(groups[used], self._changed_alike[used], sizes, least, self._table.rows[used])
        return used

    def differing(self, used: Flags, circumstances: Mapping[str, int]) -> list[str]:
        """Name the circumstances, such as the cohort, that were others when some of these rows were used before."""
        return [
            name
            for name, digest in circumstances.items()
            if not np.isin(self._of_rows(name)[used], np.array([0, digest], np.uint64)).all()
        ]

    def changes(self, used: Flags, circumstances: Mapping[str, int]) -> bytes:
        """Return what the memory must learn if an answer uses these rows; nothing if it has been given before."""
        memory, people, is_new = self._memory, self._people.copy(), used & (self._people < 0)
        people[is_new] = memory.people + np.arange(is_new.sum())
        size, facts = memory.people + int(is_new.sum()), dict[str, Digests]()

        def learn(fact: str, rows: Flags, values: Digests) -> None:
            facts[fact] = memory.get(fact, size)
            facts[fact][people[rows]] = values[rows]

        learn(_ROW, people >= 0, self._table.rows)
        for name, versions in self._versions.items():
            for version in np.unique(versions[used]):
                learn(_cell(name, version), used & (versions == version), self._table.cells[name])
        for name, digest in circumstances.items():
            earlier = self._of_rows(name)
            learn(name, used, np.where((earlier == 0) | (earlier == digest), np.uint64(digest), np.uint64(_MIXED)))
        facts[_GROUP] = self._regrouped(people[used], self._changed_alike[used], size)

        changed = {fact: marks for fact in facts if (marks := facts[fact] != memory.get(fact, size)).any()}
        packed = {
            fact: (np.packbits(marks).tobytes(), facts[fact][marks].astype("<u8").tobytes())
            for fact, marks in changed.items()
        }
        return zlib.compress(msgspec.msgpack.encode(_Changes(size, packed)), 1) if packed else b""

    def _regrouped(self, people: NDArray[np.intp], changed_alike: Digests, size: int) -> Digests:
        """Split the groups by this answer. A group is numbered after its first person, so that most do not change."""
        part = np.zeros(size, np.intp)
        part[people] = np.unique(changed_alike, return_inverse=True)[1] + 1
        earlier = np.append(self._groups[:-1], np.zeros(size - self._memory.people, np.uint64)).astype(np.intp)
        _, first, group = np.unique(earlier * (size + 1) + part, return_index=True, return_inverse=True)
        return (first[group] + 1).astype(np.uint64)

    def _of_rows(self, fact: str) -> Digests:
        return self._memory.get(fact, self._memory.people + 1)[self._people]

    def _cells(self, column: str) -> list[str]:
        return list(takewhile(self._memory.__contains__, (_cell(column, version) for version in count())))

    def _latest(self, column: str) -> Digests:
        latest = np.zeros(self._memory.people, np.uint64)
        for fact in self._cells(column):
            latest = np.where((values := self._memory.get(fact, len(latest))) != 0, values, latest)
        return latest

    def _version(self, column: str) -> Digests:
        """Number each cell's value among those with which it has been used. A new value gets the next number."""
        cells, version = self._table.cells[column], np.zeros(len(self._people), np.uint64)
        is_other = np.ones(len(cells), bool)
        for fact in self._cells(column):
            is_other &= ((earlier := self._of_rows(fact)) != 0) & (earlier != cells)
            version += is_other
        return version
