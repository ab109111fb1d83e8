"""Turns the contents of a ledger of version 1 or 2 into records of today's layout.

Every approval, charge and refusal is kept. Version 2 also held digests of each person's cells, which nothing reads
any more, and which are dropped.
"""

from typing import Any, Protocol

import msgspec

from securefed.names import key

Contents = dict[str, Any]


class _Version1(msgspec.Struct):
    """Everything in one piece, which was written anew for each answer."""

    owner: Contents
    approved: bytes
    may_change_cohort: bool
    entries: list[Contents]
    states: dict[bytes, bytes]
    kept: dict[bytes, bytes]


class _Version2(msgspec.Struct):
    owner: Contents | None = None
    approval: Contents | None = None
    entries: list[Contents] = []
    states: dict[bytes, bytes] = {}
    payloads: dict[bytes, bytes | None] = {}


def from_version_1(data: memoryview) -> tuple[Contents, dict[bytes, bytes]]:
    """Return the whole ledger as one record, and the payloads that lay inside it."""
    stored = msgspec.msgpack.decode(data, type=_Version1)
    entries = [_entry(entry | {"sums": int(entry.get("event") in ("uploaded", "asked"))}) for entry in stored.entries]
    approval = {"study": stored.approved, "may_change_cohort": stored.may_change_cohort}
    states, payloads = dict(stored.states), dict(stored.kept)
    # One state served all runs of a study, and the coordinator's was also that of its sum under way.
    if state := states.get(stored.approved):
        runs = [entry["run"] for entry in entries if entry.get("run")]
        states |= {stored.approved + run: state for run in runs[-1:]}
        if payloads.pop(b"under way", None) is not None:
            payloads[b"sum"] = state
    return {"owner": stored.owner, "approval": approval, "entries": entries, "states": states}, payloads


def from_version_2(data: memoryview) -> Contents:
    stored = msgspec.msgpack.decode(data, type=_Version2)
    return msgspec.structs.asdict(stored) | {"entries": [_entry(entry) for entry in stored.entries]}


def mark_interrupted(records: list[Contents]) -> list[Contents]:
    """Mark the last sum, if it may have been under way at the upgrade. It costs nothing when it is asked again."""
    entries = [entry for record in records for entry in record["entries"]]
    sums = [position for position, entry in enumerate(entries) if entry["event"] in ("uploaded", "asked")]
    if not sums:
        return records
    last, *later = entries[sums[-1] :]
    later_events = {entry["event"] for entry in later}
    if last["event"] == "asked":
        # A coordinator's ledger of version 1 has no digest of the question, and does not say when a total came.
        last["was_interrupted"] = "question" in last and "received" not in later_events
    elif any("table_cohort" in entry for entry in entries if entry["study"] == last["study"]):
        # The table may have changed, so the sum must be known to be unfinished. Only a holder's ledger shows that.
        is_holder = any(entry["event"] == "replied" for entry in entries)
        last["was_interrupted"] = is_holder and "replied" not in later_events
    else:
        last["was_interrupted"] = True  # arrays are free only on the same data, so a finished sum shows nothing new
    return records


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


class _Cohort(msgspec.Struct):
    event: str
    statistic: str = ""
    cohort: list[str] = []
    """All the sites, and then "COLUMN at SITE + SITE" for each column that only some of them hold."""
    columns: list[str] = []
    contents: bytes = b""
    """Only an answer from a table has one, and only from version 2 on."""
    cost: float = 0


def _entry(entry: Contents) -> Contents:
    """Add the cohort of an answer from a table, in the form in which the rule of one cohort reads it."""
    stored = msgspec.convert(entry, _Cohort, builtin_types=(bytes,))
    if stored.event != "uploaded" or stored.cost or not (stored.contents or stored.statistic == "screening"):
        return entry
    partly_held = dict(line.rsplit(" at ", 1) for line in stored.cohort if " at " in line)
    everyone = " + ".join(site for site in stored.cohort if " at " not in site)
    # Where some sites lack a column, the entry does not say whether they added to the other columns.
    holders = partly_held or dict.fromkeys(stored.columns, everyone)
    cohort = {"sites": everyone} | {f"sites of {key(name)}": sites for name, sites in holders.items()}
    return entry | {"table_cohort": cohort}
