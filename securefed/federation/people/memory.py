"""What a site remembers of each person whom an answer has used. Its ledger stores the changes, sealed."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import count, takewhile

import msgspec
import numpy as np
from numpy.typing import NDArray

from securefed.federation.people.recognising import DigestedTable, Digests, Indices, recognise
from securefed.federation.people.withholding import rows_to_use

Flags = NDArray[np.bool_]

# What is remembered of a person. A cell may have been used with several values, which are numbered from 0.
_ROW, _IDENTIFIER, _GROUP = "row", "identifier", "group"


def _seen(column: str) -> str:
    """The cell as it last stood in the table, whether or not an answer used it. It helps to recognise the person."""
    return f"seen {column}"


def _cell(column: str, version: int) -> str:
    return f"cell {version} {column}"


class _Changes(msgspec.Struct):
    memory: int
    people: int
    facts: dict[str, tuple[bytes, bytes]]
    """A bit for each person, and the new values of those whose bit is set."""


class Memory:
    """Named facts, each a number for every known person, with 0 where there is none.

    A table in which nobody is recognised starts a memory of its own. It may be the same people in other columns, and a
    later table that has both sets of columns must then satisfy both memories.
    """

    def __init__(self, number: int) -> None:
        self.number, self.people, self._facts = number, 0, dict[str, Digests]()
        self._last_recognised: dict[bytes, Indices] = {}

    def __contains__(self, fact: str) -> bool:
        return fact in self._facts

    def get(self, fact: str, people: int) -> Digests:
        """Return a copy, filled up with zeros to this many people."""
        values, known = np.zeros(people, np.uint64), self._facts.get(fact, ())
        values[: len(known)] = known
        return values

    def recognise(self, table: DigestedTable) -> Indices:
        """Return each row's position among these people, or -1. Many questions bring the same table."""
        digest = hashlib.sha256(b"".join(map(bytes, [table.rows, *table.cells.values()]))).digest()
        if digest not in self._last_recognised:
            latest = {name: self.get(_seen(name), self.people) for name in table.cells if _seen(name) in self}
            known = DigestedTable(self.get(_ROW, self.people), latest, self.get(_IDENTIFIER, self.people))
            self._last_recognised = {digest: recognise(table, known)}
        return self._last_recognised[digest]

    def versions(self, column: str) -> list[str]:
        return list(takewhile(self.__contains__, (_cell(column, version) for version in count())))

    def apply(self, changes: _Changes) -> None:
        self.people, self._last_recognised = changes.people, {}
        for fact, (bits, values) in changes.facts.items():
            self._facts[fact] = self.get(fact, self.people)
            self._facts[fact][np.unpackbits(np.frombuffer(bits, np.uint8), count=self.people).view(bool)] = (
                np.frombuffer(values, "<u8")
            )


def learn(memories: list[Memory], changes: bytes) -> None:
    decoded = msgspec.msgpack.decode(zlib.decompress(changes), type=_Changes)
    if decoded.memory == len(memories):
        memories.append(Memory(decoded.memory))
    memories[decoded.memory].apply(decoded)


def recall(memories: Sequence[Memory], table: DigestedTable, columns: Sequence[str]) -> list[Recall]:
    """Line up each memory that knows someone in the table. If none does, start another."""
    found = [(memory, people) for memory in memories if ((people := memory.recognise(table)) >= 0).any()]
    found = found or [(Memory(len(memories)), np.full(len(table.rows), -1))]
    past = _combined([memory.get(_GROUP, memory.people + 1)[people] for memory, people in found])
    return [Recall(memory, table, columns, people, past) for memory, people in found]


def _combined(labels: Sequence[Digests]) -> Digests:
    """Return labels that are equal where all of these are."""
    return reduce(lambda so_far, label: so_far * np.uint64(0x9E3779B97F4A7C15) + label, labels)


class Recall:
    """One memory, lined up with the rows of today's table, for a question about these columns.

    `past` labels each row by its groups in all memories, so that rows which are new to this one keep theirs.
    """

    def __init__(
        self, memory: Memory, table: DigestedTable, columns: Sequence[str], people: Indices, past: Digests
    ) -> None:
        self._memory, self._table, self._people = memory, table, people
        self._groups = memory.get(_GROUP, memory.people + 1)  # the last, 0, is that of person -1: a new row
        self._versions = {name: self._version(name) for name in columns}
        self._changed_alike = _combined([past * (people < 0), *self._versions.values()])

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
        """Name the circumstances, such as the cohort, that were others when some of these rows were last used."""
        return [
            name
            for name, digest in circumstances.items()
            if not np.isin(self._of_rows(name)[used], np.array([0, digest], np.uint64)).all()
        ]

    def highest(self, used: Flags, peak: str) -> int:
        return int(self._of_rows(peak)[used].max(initial=0))

    def changes(self, used: Flags, circumstances: Mapping[str, int], peaks: Mapping[str, int]) -> bytes:
        """Return what the memory must learn if an answer uses these rows; nothing if it has been given before.

        Of the `circumstances` a person keeps the latest values, and of the `peaks` the highest.
        """
        memory, people, is_new = self._memory, self._people.copy(), used & (self._people < 0)
        people[is_new] = memory.people + np.arange(is_new.sum())
        size, facts = memory.people + int(is_new.sum()), dict[str, Digests]()

        def note(fact: str, rows: Flags, values: Digests) -> None:
            facts[fact] = memory.get(fact, size)
            facts[fact][people[rows]] = values[rows]

        note(_ROW, people >= 0, self._table.rows)
        note(_IDENTIFIER, (people >= 0) & (self._table.identifiers != 0), self._table.identifiers)
        for name, cells in self._table.cells.items():
            note(_seen(name), people >= 0, cells)
        for name, versions in self._versions.items():
            for version in np.unique(versions[used]):
                note(_cell(name, version), used & (versions == version), self._table.cells[name])
        for name, digest in circumstances.items():
            note(name, used, np.full(len(used), digest, np.uint64))
        for name, value in peaks.items():
            note(name, used, np.maximum(self._of_rows(name), np.uint64(value)))
        facts[_GROUP] = self._regrouped(people[used], self._changed_alike[used], size)

        changed = {fact: marks for fact in facts if (marks := facts[fact] != memory.get(fact, size)).any()}
        packed = {
            fact: (np.packbits(marks).tobytes(), facts[fact][marks].astype("<u8").tobytes())
            for fact, marks in changed.items()
        }
        return zlib.compress(msgspec.msgpack.encode(_Changes(memory.number, size, packed)), 1) if packed else b""

    def _regrouped(self, people: NDArray[np.intp], changed_alike: Digests, size: int) -> Digests:
        """Split the groups by this answer. A group is numbered after its first person, so that most do not change."""
        part = np.zeros(size, np.intp)
        part[people] = np.unique(changed_alike, return_inverse=True)[1] + 1
        earlier = np.append(self._groups[:-1], np.zeros(size - self._memory.people, np.uint64)).astype(np.intp)
        _, first, group = np.unique(earlier * (size + 1) + part, return_index=True, return_inverse=True)
        return (first[group] + 1).astype(np.uint64)

    def _of_rows(self, fact: str) -> Digests:
        return self._memory.get(fact, self._memory.people + 1)[self._people]

    def _version(self, column: str) -> Digests:
        """Number each cell's value among those with which it has been used. A new value gets the next number."""
        cells, version = self._table.cells[column], np.zeros(len(self._people), np.uint64)
        is_other = np.ones(len(cells), bool)
        for fact in self._memory.versions(column):
            is_other &= ((earlier := self._of_rows(fact)) != 0) & (earlier != cells)
            version += is_other
        return version
