"""Turns the contents of a ledger of version 1 or 2 into records of today's layout.

Every approval, charge and refusal is kept. Version 2 also held digests of each person's cells, which nothing reads
any more, and which are dropped.
"""

from typing import Any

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
    return {"owner": stored.owner, "approval": approval, "entries": entries, "states": stored.states}, stored.kept


def from_version_2(data: memoryview) -> Contents:
    stored = msgspec.msgpack.decode(data, type=_Version2)
    return msgspec.structs.asdict(stored) | {"entries": [_entry(entry) for entry in stored.entries]}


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
