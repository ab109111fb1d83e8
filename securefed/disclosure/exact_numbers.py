"""The few exact numbers of a blurred analysis: an effect's correction, its count of events, and the arms' sizes.

One such number says nothing of any person. But two of them, on rows that differ by one person, give that person's
outcome or arm. So a site remembers the rows behind each, and sends a blurred number in its place if the rows now in
use might differ from those by only a few people. No patient is left out either way.

Each site decides from its own rows and the totals in `Flow`, and adds its share of the noise. If few people differ in
all, then nearly every site sees few differ, even one whose own table is unchanged. So the other sites still add their
noise when one site's ledger has been restored from a backup.

A site at which many people have changed tells the others so, in `Flow.outdated`. Else a follow-up at one site alone
would be blurred by all the sites that saw no change.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import msgspec
import numpy as np

from securefed.crypto.keyed import keyed_digests
from securefed.disclosure.flow import Flow
from securefed.federation.history import Columns
from securefed.names import key
from securefed.tables.rows import Rows

_BUCKETS = 256
OUTDATED_SLOTS = 128
"""If two tags fall into one slot then neither is recognised, and a number is blurred that could have been exact."""


class _RowSet(msgspec.Struct, frozen=True):
    """The rows behind one exact number, in a record whose size does not grow with them."""

    columns: Columns
    """The outcome, and then any treatment and time."""
    rows: int
    """At all sites together."""
    fingerprints: dict[str, int]
    """Of all the columns that the analysis read. See `Flow`."""
    buckets: bytes
    """How many of this site's rows fall into each bucket, modulo 2¹⁶, by a keyed digest of their `columns`."""
    table: bytes
    """A digest of this site's whole table."""

    @property
    def tag(self) -> int:
        """A number of 39 bits that names this record, and is the same at every site."""
        shared = msgspec.msgpack.encode((self.columns, self.rows, self.fingerprints), order="sorted")
        return 2**38 + int.from_bytes(hashlib.sha256(shared).digest()) % 2**38


class ExactNumbers:
    """Decides, for one answer of one site, which of its numbers may be exact.

    Args:
        bucket_key: Derived from the site's private key.
        table_digest: Changes whenever the site's table does.
        earlier: Returns what `new_records` held after earlier answers.
        whole_table: Returns a column by name, for all rows of the table, or None if the site no longer holds it.

    Attributes:
        new_records: What the ledger must store with the answer.
    """

    def __init__(
        self,
        bucket_key: bytes,
        table_digest: bytes,
        earlier: Callable[[], Sequence[bytes]],
        whole_table: Callable[[str], np.ndarray | None],
    ) -> None:
        self._table_digest = table_digest
        self._bucket_key, self._read_earlier, self._whole_table = bucket_key, earlier, whole_table
        self._decided: dict[Columns, bool] = {}
        self.new_records: list[bytes] = []

    def allow(self, rows: Rows, flow: Flow, columns: Columns) -> bool:
        """Say whether a number about these columns may be exact. If so, remember its rows."""
        if columns not in self._decided:
            self._decided[columns] = self._decide(rows, flow, tuple(map(key, columns)))
        return self._decided[columns]

    def outdated(self, rows: Rows) -> np.ndarray:
        """Return this site's part of `Flow.outdated`.

        For each outcome, it has the tag of the last record up to which all differ from these rows by enough people.
        """
        slots, least = np.zeros(OUTDATED_SLOTS), rows.coverage.study.rules.min_differing
        for records in self._by_outcome():
            tag = 0
            for record in records:
                if record.table == self._table_digest or self._changed_people(rows, record) < least:
                    break
                tag = record.tag
            slots[tag % OUTDATED_SLOTS] += tag
        return slots

    def is_unchanged(self, rows: Rows, flow: Flow, column: str) -> bool:
        """Say whether the values in use of this column are those behind an earlier exact number about it."""
        now = key(column), flow.rows, flow.fingerprints[rows.coverage.variables.index(column)]
        return any(now == (one.columns[0], one.rows, one.fingerprints[one.columns[0]]) for one in self._earlier)

    @cached_property
    def _earlier(self) -> list[_RowSet]:
        return [msgspec.msgpack.decode(record, type=_RowSet) for record in self._read_earlier()]

    def _by_outcome(self) -> list[list[_RowSet]]:
        outcomes = dict.fromkeys(record.columns[0] for record in self._earlier)
        return [[record for record in self._earlier if record.columns[0] == outcome] for outcome in outcomes]

    def _not_outdated(self, flow: Flow) -> Iterator[_RowSet]:
        for records in self._by_outcome():
            for record in reversed(records):
                # Several sites may have sent the same tag.
                if any(total % record.tag == 0 for total in flow.outdated):
                    break
                yield record

    def exact_outcomes(self, flow: Flow, least: int) -> int:
        """Count the outcomes about which exact numbers were sent from about as many rows."""
        return len({earlier.columns[0] for earlier in self._earlier if abs(flow.rows - earlier.rows) < least})

    def _decide(self, rows: Rows, flow: Flow, columns: Columns) -> bool:
        fingerprints = dict(zip(map(key, rows.coverage.variables), flow.fingerprints, strict=True))
        now = _RowSet(columns, flow.rows, fingerprints, self._buckets(rows, columns).tobytes(), self._table_digest)
        if now in self._earlier:
            return True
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
        changed = self._changed_people(rows, earlier)
        if changed >= max(share, 2):
            return False
        shared = now.fingerprints.keys() & earlier.fingerprints.keys()
        if changed or now.rows != earlier.rows or any(now.fingerprints[n] != earlier.fingerprints[n] for n in shared):
            return True
        # The rows are the same. A column may still stand in for one that is nearly equal, as the received treatment
        # does for the assigned one.
        pairs = zip(now.columns, earlier.columns, strict=False)
        return any(name != other and self._are_alike(rows, share, name, other) for name, other in pairs)

    def _changed_people(self, rows: Rows, earlier: _RowSet) -> int:
        """Return a lower bound on the people who were added, removed or changed since the earlier number."""
        if any(self._whole_table(name) is None for name in earlier.columns):
            return 0
        change = (self._buckets(rows, earlier.columns) - np.frombuffer(earlier.buckets, "<u2")).view("<i2").astype(int)
        return int(max(change[change > 0].sum(), -change[change < 0].sum()))

    def _are_alike(self, rows: Rows, share: float, name: str, other: str) -> bool:
        if name == other:
            return True
        first, second = self._whole_table(name), self._whole_table(other)
        if first is None or second is None:
            return False
        # In a few rows, any two flags may agree by chance.
        is_large = len(rows) >= rows.coverage.study.rules.min_differing
        return is_large and int((np.abs(first - second)[rows.used] > 0).sum()) < share

    def _buckets(self, rows: Rows, columns: Columns) -> np.ndarray:
        digests = np.zeros(len(rows), np.uint64)
        for name in columns:
            values = self._whole_table(name)
            assert values is not None
            digests = keyed_digests(self._bucket_key, digests ^ values[rows.used].view(np.uint64))
        return np.bincount((digests >> np.uint64(56)).astype(np.intp), minlength=_BUCKETS).astype("<u2")
