"""The records of which a ledger's file is made. Their field names are part of the stored format."""

from __future__ import annotations

import msgspec

from securefed.protocol.history import Charge
from securefed.protocol.keys import PublicKeys

# The events that count towards a budget. A site uploads; a coordinator asks, and later receives the total.
UPLOADED, ASKED, RECEIVED, CARRIED_OVER = "uploaded", "asked", "received", "carried over"


class Entry(Charge, kw_only=True):
    """One line of a ledger: an event such as "approved" or "uploaded", with the question and cost that it concerns."""

    event: str
    message: bytes = b""
    """The SHA-256 of the message that was sent."""
    carried_from: bytes = b""
    """If the entry carries over what was spent before an upgrade: the hash that the study had then."""

    @classmethod
    def of(cls, event: str, charge: Charge, message: bytes = b"") -> Entry:
        return cls(event=event, message=message, **msgspec.structs.asdict(charge))


class Approval(msgspec.Struct, frozen=True, omit_defaults=True):
    """The study that the party's operator approved most recently, and the limits that came with it."""

    study: bytes
    may_change_cohort: bool = False
    max_sums: int | None = None
    privacy: tuple[float, float] | None = None
    """The ε and δ of the latest private study that was approved, even if the present study is not private."""
    colluders: int = 0
    """How many colluding sites that private study allowed for."""


class Record(msgspec.Struct, omit_defaults=True):
    """All changes that one step makes to a ledger. They reach the disk together or not at all."""

    owner: PublicKeys | None = None
    """Set only in a file's first record."""
    approval: Approval | None = None
    entries: list[Entry] = []
    states: dict[bytes, bytes] = {}
    payloads: dict[bytes, bytes | None] = {}
    """The digest of each new payload by its name, or None for a payload that was removed."""

    def followed_by(self, later: Record) -> Record:
        """Return one record that has the same effect as this record and then the later one."""
        return Record(
            owner=later.owner or self.owner,
            approval=later.approval or self.approval,
            entries=self.entries + later.entries,
            states=self.states | later.states,
            payloads=self.payloads | later.payloads,
        )
