"""Converts a ledger of version 1 or 2 into records of today's layout.

Every approval, charge and refusal is kept. Version 2 also held digests of each person's cells. Nothing reads those any
more, so they are dropped.
"""

import hashlib
from collections.abc import Iterable
from typing import Any, Protocol

import msgspec

from securefed.crypto.sealing import SIGNATURE_BYTES, PublicIdentity
from securefed.names import key

VERSION_1, VERSION_2 = b"securefed ledger\n\x01", b"securefed ledger\n\x02"
"""The bytes with which a ledger's file starts."""

Fields = dict[str, Any]

_SUM_EVENTS = ("uploaded", "asked")  # what a site's ledger and a coordinator's ledger record for each sum


class _Version1(msgspec.Struct):
    """A whole ledger of version 1. It was one block, which was written anew for each answer."""

    owner: Fields
    approved: bytes
    may_change_cohort: bool
    entries: list[Fields]
    states: dict[bytes, bytes]
    kept: dict[bytes, bytes]


class _Version2(msgspec.Struct):
    """One record in a ledger of version 2."""

    owner: Fields | None = None
    approval: Fields | None = None
    entries: list[Fields] = []
    states: dict[bytes, bytes] = {}
    payloads: dict[bytes, bytes | None] = {}


def from_version_1(file: bytes) -> tuple[Fields, dict[bytes, bytes]]:
    """Return a whole file of version 1 as the fields of one record, and the payloads that lay inside the file."""
    stored = msgspec.msgpack.decode(memoryview(file)[len(VERSION_1) : -SIGNATURE_BYTES], type=_Version1)
    entries = []
    for entry in stored.entries:
        sums = 1 if entry.get("event") in _SUM_EVENTS else 0
        entries.append(_with_table_cohort(entry | {"sums": sums}))
    states, payloads = dict(stored.states), dict(stored.kept)
    # Version 1 had one state for all runs of a study. A coordinator's state also held its sum under way.
    if state := states.get(stored.approved):
        runs = [entry["run"] for entry in entries if entry.get("run")]
        if runs:
            states[stored.approved + runs[-1]] = state
        if payloads.pop(b"under way", None) is not None:
            payloads[b"sum"] = state
    _mark_interrupted(entries)
    approval = {"study": stored.approved, "may_change_cohort": stored.may_change_cohort}
    return {"owner": stored.owner, "approval": approval, "entries": entries, "states": states}, payloads


def is_version_1_signed_by(file: bytes, owner: PublicIdentity) -> bool:
    """Check the signature with which a file of version 1 ends."""
    return owner.signed(hashlib.sha256(memoryview(file)[:-SIGNATURE_BYTES]).digest(), file[-SIGNATURE_BYTES:])


def from_version_2(stored_records: Iterable[memoryview]) -> list[Fields]:
    """Return the fields of each record in a journal of version 2."""
    records, all_entries = [], []
    for data in stored_records:
        stored = msgspec.msgpack.decode(data, type=_Version2)
        entries = [_with_table_cohort(entry) for entry in stored.entries]
        records.append(msgspec.structs.asdict(stored) | {"entries": entries})
        all_entries += entries
    _mark_interrupted(all_entries)
    return records


def _mark_interrupted(entries: list[Fields]) -> None:
    """Mark the ledger's last sum if it may have been under way at the upgrade. It is then free when asked again."""
    positions = [position for position, entry in enumerate(entries) if entry["event"] in _SUM_EVENTS]
    if not positions:
        return
    last, *later = entries[positions[-1] :]
    later_events = {entry["event"] for entry in later}
    if last["event"] == "asked":
        # A coordinator's ledger of version 1 has no digest of the question, and does not say whether a total came.
        last["was_interrupted"] = "question" in last and "received" not in later_events
    elif any("table_cohort" in entry for entry in entries if entry["study"] == last["study"]):
        # The site's table may have changed since, so a repeat is free only if the sum is known to be unfinished.
        # Only a holder's ledger shows that, by having no reply after the upload.
        is_holder = any(entry["event"] == "replied" for entry in entries)
        last["was_interrupted"] = is_holder and "replied" not in later_events
    else:
        # A repeated sum of arrays is free only on the same data, so it shows nothing new even if the first finished.
        last["was_interrupted"] = True


class ChargedSum(Protocol):
    """The fields of a `Charge` that identify its sum."""

    statistic: str
    cohort: tuple[str, ...]
    run: bytes


def repeats_interrupted_sum(interrupted: ChargedSum, asked: ChargedSum, is_resumed: bool) -> bool:
    """Say whether a question asks for the statistic whose sum an upgrade interrupted, among the same sites.

    If sites may be absent, the question must also resume that sum in the same run. A quorum of holders then confirms
    the contributors, and every quorum includes a holder who would remember having opened another list.
    """
    if (interrupted.statistic, interrupted.cohort) != (asked.statistic, asked.cohort):
        return False
    needs_every_site = bool(asked.cohort)
    return needs_every_site or (is_resumed and interrupted.run == asked.run)


class _OldEntry(msgspec.Struct):
    """The fields of an earlier entry from which its cohort can be worked out."""

    event: str
    statistic: str = ""
    cohort: list[str] = []
    """All the sites, and then "COLUMN at SITE + SITE" for each column that only some of them hold."""
    columns: list[str] = []
    contents: bytes = b""
    """A digest of the table. Only an answer from a table has one, and only in version 2."""
    cost: float = 0


def _with_table_cohort(entry: Fields) -> Fields:
    """If an entry is an exact answer from a table, add its cohort in the form that the rule of one cohort reads."""
    stored = msgspec.convert(entry, _OldEntry, builtin_types=(bytes,))
    is_from_table = bool(stored.contents) or stored.statistic == "screening"
    if stored.event != "uploaded" or stored.cost or not is_from_table:
        return entry
    all_sites = " + ".join(line for line in stored.cohort if " at " not in line)
    partly_held = dict(line.rsplit(" at ", 1) for line in stored.cohort if " at " in line)
    # If some sites lacked a column, the entry does not say whether those sites added to the other columns.
    sites_by_column = partly_held or dict.fromkeys(stored.columns, all_sites)
    cohort = {"sites": all_sites} | {f"sites of {key(name)}": sites for name, sites in sites_by_column.items()}
    return entry | {"table_cohort": cohort}
