"""The few exact numbers of a blurred analysis: an effect's correction, its count of events, and the arms' sizes.

One such number says nothing of any person. But two of them, on rows that differ by one person, give that person's
outcome or arm. So a site remembers the rows behind each, and sends a blurred number in its place if the rows now in
use might differ from those by only a few people. No patient is left out either way.

Each site decides from its own rows and the totals in `PatientFlow`, and adds its share of the noise.
If few people differ in
all, then nearly every site sees few differ, even one whose own table is unchanged. So the other sites still add their
noise when one site's ledger has been restored from a backup.

A site at which many people have changed tells the others so, in `PatientFlow.outdated`.
Else a follow-up at one site alone
would be blurred by all the sites that saw no change.

These checks compare two sets of rows. `isolated_people.py` checks subgroups, and combinations of three or more sets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import chain, repeat

import msgspec
import numpy as np

from securefed.array_types import Flags
from securefed.disclosure import sketches
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.table_secret import TableSecret
from securefed.names import key
from securefed.tables.questions import Columns
from securefed.tables.rows import Rows

OUTDATED_SLOTS = 128
"""If two tags fall into one slot then neither is recognised, and a number is blurred that could have been exact."""


class _RowSet(msgspec.Struct, frozen=True):
    """The rows behind one exact number, in a record whose size does not grow with them."""

    columns: Columns
    """The outcome, and then any treatment and time."""
    rows: int
    """At all sites together."""
    fingerprints: dict[str, int]
    """Of all the columns that the analysis read. See `PatientFlow`."""
    by: str | None
    """The column by whose levels the number was split, if it was."""
    buckets: tuple[bytes, ...]
    """Of this site's values in `columns`: for all the rows in use, and then for each subgroup."""
    people: tuple[bytes, ...]
    """Count sketches of the same sets of rows."""
    table: bytes
    """A digest of this site's whole table."""

    @property
    def tag(self) -> int:
        """A number of 39 bits that names this record, and is the same at every site."""
        shared = msgspec.msgpack.encode((self.columns, self.rows, self.fingerprints), order="sorted")
        return 2**38 + int.from_bytes(hashlib.sha256(shared).digest()) % 2**38

    def has_rows_of(self, rows: int, fingerprints: dict[str, int]) -> bool:
        shared = fingerprints.keys() & self.fingerprints.keys()
        return rows == self.rows and all(fingerprints[name] == self.fingerprints[name] for name in shared)


class ExactNumbers:
    """Decides, for one answer of one site, which of its numbers may be exact.

    Args:
        earlier: Returns what `new_records` held after earlier answers.
        cleared: See `IsolatedPeople`.

    Attributes:
        new_records: What the ledger must store with the answer.
    """

    def __init__(self, secret: TableSecret, earlier: Callable[[], Sequence[bytes]], cleared: Collection[str]) -> None:
        self._secret, self._read_earlier, self._cleared = secret, earlier, cleared
        self._table_digest = secret.key_of_table("digest")[:8]
        self._decided: dict[Columns, bool] = {}
        self.new_records: list[bytes] = []

    def allow(self, rows: Rows, flow: PatientFlow, columns: Columns, by: str | None) -> bool:
        """Say whether a number about these columns may be exact. If so, remember its rows."""
        if columns not in self._decided:
            self._decided[columns] = self._decide(rows, flow, columns, by)
        return self._decided[columns]

    def outdated(self, rows: Rows) -> np.ndarray:
        """Return this site's part of `PatientFlow.outdated`.

        For each outcome, it has the tag of the last record up to which all differ from these rows by enough people.
        """
        slots, least = np.zeros(OUTDATED_SLOTS), rows.coverage.study.rules.min_differing
        for records in self._by_outcome():
            tag = 0
            for record in records:
                if record.table == self._table_digest or self._changed_people([rows.used], record)[0] < least:
                    break
                tag = record.tag
            slots[tag % OUTDATED_SLOTS] += tag
        return slots

    def people_isolated(self, rows: Rows, flow: PatientFlow, column: str, by: str | None) -> list[float]:
        """Count the people whom a new exact number about this column would single out, with the earlier ones.

        The first count is for all the rows in use, and one for each subgroup follows. These counts recognise a person
        by their whole row, so a change in any other column makes that person look new. Each subgroup therefore has a
        second count, which compares only the columns that the exact number is about.
        """
        records = [record for record in self._earlier if record.columns[0] == key(column)]
        same_rows = [record for record in records if record.has_rows_of(flow.rows, _fingerprints(rows, flow))]
        if not records or any(by is None or record.by == key(by) for record in same_rows):
            return []
        known, sets = [sketch for record in records for sketch in record.people], _sets(rows, by)
        people = [sketches.people_isolated(sketches.count_sketch(self._secret.people[one]), known) for one in sets]
        if same_rows:
            people[0] = 0
        changes = [self._changed_people(sets, record) for record in records if by and record.by == key(by)]
        return people + (np.min(changes, axis=0)[1:].tolist() if changes else [])

    def is_unchanged(self, rows: Rows, flow: PatientFlow, column: str) -> bool:
        """Say whether the values in use of this column are those behind an earlier exact number about it."""
        now = key(column), flow.rows, flow.fingerprints[rows.coverage.variables.index(column)]
        return any(now == (one.columns[0], one.rows, one.fingerprints[one.columns[0]]) for one in self._earlier)

    @cached_property
    def _earlier(self) -> list[_RowSet]:
        return [msgspec.msgpack.decode(record, type=_RowSet) for record in self._read_earlier()]

    def _by_outcome(self) -> list[list[_RowSet]]:
        outcomes = dict.fromkeys(record.columns[0] for record in self._earlier)
        return [[record for record in self._earlier if record.columns[0] == outcome] for outcome in outcomes]

    def _not_outdated(self, flow: PatientFlow) -> Iterator[_RowSet]:
        for records in self._by_outcome():
            for record in reversed(records):
                # Several sites may have sent the same tag.
                if any(total % record.tag == 0 for total in flow.outdated):
                    break
                yield record

    def exact_outcomes(self, flow: PatientFlow, least: int) -> int:
        """Count the outcomes about which exact numbers were sent from about as many rows."""
        return len({earlier.columns[0] for earlier in self._earlier if abs(flow.rows - earlier.rows) < least})

    def _decide(self, rows: Rows, flow: PatientFlow, columns: Columns, by: str | None) -> bool:
        sets, values = _sets(rows, by), self._secret.digests_of(columns)
        now = _RowSet(
            tuple(map(key, columns)),
            flow.rows,
            _fingerprints(rows, flow),
            by and key(by),
            tuple(sketches.bucket_counts(values[one]) for one in sets),
            tuple(sketches.count_sketch(self._secret.people[one]) for one in sets),
            self._table_digest,
        )
        if now in self._earlier:
            return True
        if columns[0] not in self._cleared:
            return False
        if any(self._is_close(rows, now, earlier) for earlier in self._not_outdated(flow)):
            return False
        self.new_records.append(msgspec.msgpack.encode(now))
        return True

    def _is_close(self, rows: Rows, now: _RowSet, earlier: _RowSet) -> bool:
        least = rows.coverage.study.rules.min_differing
        if abs(now.rows - earlier.rows) >= least:
            return False
        # If every site has its share of `least` people who differ, then there are enough in all.
        share = least * len(rows) / now.rows
        is_reversed = now.columns[:2] == earlier.columns[1::-1]
        if not (is_reversed or self._are_alike(rows, share, now.columns[0], earlier.columns[0])):
            return False
        (changed,) = self._changed_people([rows.used], earlier)
        if changed >= max(share, 2):
            return False
        if changed or not earlier.has_rows_of(now.rows, now.fingerprints):
            return True
        # The rows are the same. A column may still stand in for one that is nearly equal, as the received treatment
        # does for the assigned one.
        pairs = zip(now.columns, earlier.columns, strict=False)
        return any(name != other and self._are_alike(rows, share, name, other) for name, other in pairs)

    def _changed_people(self, sets: Sequence[Flags], earlier: _RowSet) -> list[int]:
        """For each set, return a lower bound on the people who were added, removed or changed since the record."""
        if any(self._secret.column(name) is None for name in earlier.columns):
            return [0] * len(sets)
        values = self._secret.digests_of(earlier.columns)
        then = chain(earlier.buckets, repeat(sketches.bucket_counts(values[:0])))  # a level may have been added since
        return [sketches.people_changed(sketches.bucket_counts(values[one]), next(then)) for one in sets]

    def _are_alike(self, rows: Rows, share: float, name: str, other: str) -> bool:
        if name == other:
            return True
        first, second = self._secret.column(name), self._secret.column(other)
        if first is None or second is None:
            return False
        # In a few rows, any two flags may agree by chance.
        is_large = len(rows) >= rows.coverage.study.rules.min_differing
        return is_large and int((np.abs(first - second)[rows.used] > 0).sum()) < share


def _fingerprints(rows: Rows, flow: PatientFlow) -> dict[str, int]:
    return dict(zip(map(key, rows.coverage.variables), flow.fingerprints, strict=True))


def _sets(rows: Rows, by: str | None) -> list[Flags]:
    """Mark in the site's whole table the rows in use, and then those of each subgroup."""
    sets = [rows.used]
    for level in range(rows.coverage.level_count(by)) if by else ():
        sets.append(rows.used.copy())
        sets[-1][rows.used] = rows.among([str(by)], [level])
    return sets
