"""Decides which few numbers of a blurred analysis may be sent without blurring.

Three kinds of number are wanted exactly: the correction that takes an effect back to the pooled estimate, the count of
events, and the sizes of the arms. One such number says nothing of any person. But two of them, on rows that differ by
one person, give that person's outcome or arm.

So a site's ledger remembers the rows behind each exact number. If the rows now in use might differ from those by only a
few people, the site sends a blurred number instead. No patient is left out either way.

Each site decides from its own rows and the totals in `PatientFlow`, and adds its share of the noise. If few people
differ in all, then nearly every site sees few differ, even a site whose own table is unchanged. So the other sites
still add their noise when one site's ledger has been restored from a backup.

A site at which many people have changed tells the other sites so, in `PatientFlow.outdated`. Otherwise, after a
follow-up at one site alone, all the sites that saw no change would blur the number.

These checks compare two sets of rows. `isolated_people.py` checks subgroups, and combinations of three or more sets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, repeat
from typing import Literal

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from securefed.array_types import Flags
from securefed.disclosure import sketches
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.table_secret import TableSecret
from securefed.forking import cached_property
from securefed.names import key
from securefed.tables.questions import Columns
from securefed.tables.rows import Rows

OUTDATED_SLOTS = 128
"""How many slots carry tags. If two tags share a slot, neither is recognised, and a number is needlessly blurred."""


class _RowSet(msgspec.Struct, frozen=True):
    """Records the rows behind one exact number, in a size that does not grow with them.

    Ledgers store these records, so the fields' names must not change.
    """

    columns: Columns
    """The outcome, and then any treatment and time. A term counts as the column that it reads."""
    patients: int = msgspec.field(name="rows")
    """How many patients' rows were used, at all sites together."""
    fingerprints: dict[str, int]
    """`PatientFlow.fingerprints`, by the name of each column that the analysis read."""
    by: str | None
    """The column by whose levels the number was split, if it was."""
    buckets: tuple[bytes, ...]
    """`sketches.bucket_counts` of this site's values in `columns`: for all rows in use, then for each subgroup."""
    people: tuple[bytes, ...]
    """`sketches.count_sketch` of the people in the same sets of rows."""
    table: bytes
    """A digest of this site's whole table."""
    heaviest_patient: float = 1.0
    """As in `PatientFlow`. It takes that many times as many changed patients to hide this one."""
    whole_column: Literal["", "filter", "under a filter"] = ""
    """Set in a record of the rows before a filter: of a column that it read, or that had exact numbers under it."""
    seed: int = 0
    """In such a record, `PatientFlow.seed`."""

    @property
    def tag(self) -> int:
        """A number of 39 bits that names this record, and is the same at every site."""
        shared = msgspec.msgpack.encode((self.columns, self.patients, self.fingerprints), order="sorted")
        return 2**38 + int.from_bytes(hashlib.sha256(shared).digest()) % 2**38

    def has_rows_of(self, patients: int, fingerprints: dict[str, int]) -> bool:
        """Say whether an analysis with so many patients and these fingerprints uses the same rows as the record."""
        shared = fingerprints.keys() & self.fingerprints.keys()
        return patients == self.patients and all(fingerprints[name] == self.fingerprints[name] for name in shared)


class ExactNumbers:
    """Decides, for one answer of one site, which of its numbers may be exact.

    Args:
        earlier: Fetches from the ledger the `new_records` of all earlier answers.
        cleared: The columns that `IsolatedPeople` found safe for exact numbers.
        whole: Under a filter, returns the site's rows of `filter_counts.before_filter`.

    Attributes:
        new_records: What the ledger must store with the answer.
    """

    def __init__(
        self,
        secret: TableSecret,
        earlier: Callable[[], Sequence[bytes]],
        cleared: Collection[str],
        whole: Callable[[], Rows],
    ) -> None:
        self._secret = secret
        self._read_earlier = earlier
        self._cleared = cleared
        self._whole = whole
        self._table_digest = secret.key_of_table("digest")[:8]
        self._decided: dict[Columns, bool] = {}
        self.new_records: list[bytes] = []

    def allow(self, rows: Rows, flow: PatientFlow, columns: Columns, by: str | None) -> bool:
        """Say whether a number about these columns may be exact. If so, remember its rows."""
        if columns not in self._decided:
            self._decided[columns] = self._decide(rows, flow, columns, by)
        return self._decided[columns]

    def allow_filter(self, unfiltered: PatientFlow, columns: Columns) -> bool:
        """Say whether the count of a filter on these columns may be exact. If so, remember the whole columns."""
        return all([self._allow_whole_column(unfiltered, name, "filter") for name in columns])  # noqa: C419

    def outdated(self, rows: Rows) -> np.ndarray:
        """Return what this site adds to `PatientFlow.outdated`, to tell the other sites which records to ignore.

        A record is outdated if at least `min_differing` of this site's people have changed since. For each outcome, the
        site sends the tag of the latest record that is outdated, along with all the records before it.
        """
        slots = np.zeros(OUTDATED_SLOTS)
        sizes = self._secret.table.patients.sizes
        heaviest_here = (sizes.max() / sizes.mean()) ** 2 if len(sizes) else 1
        for records in self._by_outcome():
            tag = 0
            for record in records:
                least = rows.coverage.study.rules.min_differing * max(record.heaviest_patient, heaviest_here)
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
        records = [record for record in self._not_of_filters if record.columns[0] == _source_key(rows, column)]
        same_rows = [record for record in records if record.has_rows_of(flow.patients, _fingerprints(rows, flow))]
        if not records or any(by is None or record.by == key(by) for record in same_rows):
            return []
        known = [sketch for record in records for sketch in record.people]
        sets = _row_sets(rows, by)
        # The sketches count rows, since a set may have only some of a patient's. They might all be the same patients'.
        most_rows = int(self._secret.table.patients.sizes.max())
        people = [sketches.people_isolated(self._sketch_of(in_set), known) / most_rows for in_set in sets]
        if same_rows:
            people[0] = 0
        changes = [self._changed_people(sets, record) for record in records if by and record.by == key(by)]
        if changes:
            people += np.min(changes, axis=0)[1:].tolist()
        return people

    def is_unchanged(self, rows: Rows, flow: PatientFlow, column: str) -> bool:
        """Say whether this column's values in use are the very ones behind an earlier exact number about it."""
        if column in rows.coverage.derived or not self._allow_under_filter(flow, [column]):
            return False
        name = key(column)
        fingerprint = _fingerprints(rows, flow)[name]
        return any(
            record.columns[0] == name and record.patients == flow.patients and record.fingerprints[name] == fingerprint
            for record in self._earlier
        )

    def exact_outcomes(self, flow: PatientFlow, least: int, with_sizes: bool) -> int:
        """Count the outcomes that got exact numbers from nearly as many patients as now: fewer than `least` apart.

        With `with_sizes`, a column also counts if only the sizes of its arms were exact.
        """
        near = [record for record in self._not_of_filters if abs(flow.patients - record.patients) < least]
        return len({record.columns[0] for record in near if with_sizes or len(record.columns) > 1})

    @cached_property
    def _earlier(self) -> list[_RowSet]:
        return [msgspec.msgpack.decode(record, type=_RowSet) for record in self._read_earlier()]

    @property
    def _not_of_filters(self) -> list[_RowSet]:
        return [record for record in self._earlier if not record.whole_column]

    def _by_outcome(self) -> list[list[_RowSet]]:
        outcomes = dict.fromkeys(record.columns[0] for record in self._earlier)
        return [[record for record in self._earlier if record.columns[0] == outcome] for outcome in outcomes]

    def _not_outdated(self, flow: PatientFlow) -> Iterator[_RowSet]:
        """Yield the earlier records that no site has declared outdated."""
        for records in self._by_outcome():
            for record in reversed(records):
                # Several sites may have sent the same tag.
                if any(total % record.tag == 0 for total in flow.outdated):
                    break
                yield record

    def _allow_under_filter(self, flow: PatientFlow, columns: Sequence[str]) -> bool:
        """Another filter could count the same people after a small update. So the whole columns are compared too."""
        if not (flow.groups and flow.groups.unfiltered):
            return True
        return all(self._allow_whole_column(flow.groups.unfiltered, name, "under a filter") for name in columns)

    def _allow_whole_column(
        self, unfiltered: PatientFlow, name: str, role: Literal["filter", "under a filter"]
    ) -> bool:
        rows = self._whole()
        if name not in rows.columns or not len(rows):
            return True
        now = self._row_set(rows, unfiltered, (name,), None)
        now = replace(
            now, fingerprints={key(name): now.fingerprints[key(name)]}, whole_column=role, seed=unfiltered.seed
        )
        return self._remember_if_safe(rows, unfiltered, now)

    def _sketch_of(self, in_set: Flags) -> bytes:
        return sketches.count_sketch(self._secret.people[in_set])

    def _buckets_of(self, digests: NDArray[np.uint64], in_set: Flags) -> bytes:
        """Count each patient of a set once, by the sum of their rows' digests."""
        return sketches.bucket_counts(self._secret.table.patients.among(in_set).sum(digests[in_set]))

    def _decide(self, rows: Rows, flow: PatientFlow, columns: Columns, by: str | None) -> bool:
        coverage = rows.coverage
        if any(len(coverage.sources_of(name)) > 1 for name in columns):
            return False  # a record cannot follow a product of columns
        now = self._row_set(rows, flow, columns, by)
        if now in self._earlier:
            return True
        counted_by = coverage.sources_of(*columns[:2], *([by] if by else []))
        is_cleared = columns[0] in self._cleared and self._allow_under_filter(flow, counted_by)
        return is_cleared and self._remember_if_safe(rows, flow, now)

    def _row_set(self, rows: Rows, flow: PatientFlow, columns: Columns, by: str | None) -> _RowSet:
        sets = _row_sets(rows, by)
        sources = tuple(_source_key(rows, name) for name in columns)
        digests = self._secret.digests_of(sources)
        return _RowSet(
            columns=sources,
            patients=flow.patients,
            fingerprints=_fingerprints(rows, flow),
            by=None if by is None else key(by),
            buckets=tuple(self._buckets_of(digests, in_set) for in_set in sets),
            people=tuple(map(self._sketch_of, sets)),
            table=self._table_digest,
            heaviest_patient=flow.heaviest_patient,
        )

    def _remember_if_safe(self, rows: Rows, flow: PatientFlow, now: _RowSet) -> bool:
        if now in self._earlier:
            return True
        if any(self._is_close(rows, now, earlier) for earlier in self._not_outdated(flow)):
            return False
        record = msgspec.msgpack.encode(now)
        if record not in self.new_records:
            self.new_records.append(record)
        return True

    def _is_close(self, rows: Rows, now: _RowSet, earlier: _RowSet) -> bool:
        """Say whether the difference of these two exact numbers might be about only a few people."""
        roles = now.whole_column, earlier.whole_column
        if "under a filter" in roles and ("" in roles or now.seed == earlier.seed):
            return False  # such a record guards only against updates; the number's own record does the rest
        least = rows.coverage.study.rules.min_differing * max(now.heaviest_patient, earlier.heaviest_patient)
        if abs(now.patients - earlier.patients) >= least:
            return False
        # If every site has its share of `least` people who differ, then there are enough in all.
        share = least * len(rows.patients) / now.patients
        is_reversed = now.columns[:2] == earlier.columns[1::-1]  # the outcome and the treatment have changed places
        if not (is_reversed or self._are_alike(rows, share, now.columns[0], earlier.columns[0])):
            return False
        (changed,) = self._changed_people([rows.used], earlier)
        if changed >= max(share, 2):
            return False
        if changed or not earlier.has_rows_of(now.patients, now.fingerprints):
            return True
        # The rows are the same. A column may still stand in for one that is nearly equal, as the received treatment
        # does for the assigned one.
        pairs = zip(now.columns, earlier.columns, strict=False)
        return any(name != other and self._are_alike(rows, share, name, other) for name, other in pairs)

    def _changed_people(self, sets: Sequence[Flags], earlier: _RowSet) -> list[int]:
        """For each set, return a lower bound on the people who were added, removed or changed since the record."""
        if any(self._secret.column(name) is None for name in earlier.columns):
            return [0] * len(sets)
        digests = self._secret.digests_of(earlier.columns)
        # A subgroup whose level has been added since the record was empty then.
        before = chain(earlier.buckets, repeat(sketches.bucket_counts(digests[:0])))
        return [sketches.people_changed(self._buckets_of(digests, in_set), next(before)) for in_set in sets]

    def _are_alike(self, rows: Rows, share: float, name: str, other: str) -> bool:
        """Say whether two columns are the same, or differ for fewer than `share` of the patients in use."""
        if name == other:
            return True
        first, second = self._secret.column(name), self._secret.column(other)
        if first is None or second is None:
            return False
        # In a few rows, any two flags may agree by chance.
        is_large = len(rows.patients) >= rows.coverage.study.rules.min_differing
        return is_large and rows.patients.count(np.abs(first - second)[rows.used] > 0) < share


def _fingerprints(rows: Rows, flow: PatientFlow) -> dict[str, int]:
    return dict(zip(map(key, rows.coverage.sources), flow.fingerprints, strict=True))


def _source_key(rows: Rows, name: str) -> str:
    return key(rows.coverage.sources_of(name)[0])


def _row_sets(rows: Rows, by: str | None) -> list[Flags]:
    """Return masks over the site's whole table: one for all the rows in use, and then one for each subgroup."""
    sets = [rows.used]
    if by:
        for level in range(rows.coverage.level_count(by)):
            in_subgroup = rows.used.copy()
            in_subgroup[rows.used] = rows.among([by], [level])
            sets.append(in_subgroup)
    return sets
