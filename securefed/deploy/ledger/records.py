"""What a ledger holds, and the records of which it is made."""

from __future__ import annotations

import msgspec

from securefed.protocol.history import Charge
from securefed.protocol.keys import PublicKeys

UPLOADED, ASKED, RECEIVED, CARRIED_OVER = "uploaded", "asked", "received", "carried over"


class Entry(Charge, kw_only=True):
    """One line of a ledger: what happened, and to which question."""

    event: str
    message: bytes = b""
    """SHA-256 of the bytes that were sent."""
    carried_from: bytes = b""
    """The earlier form of the study, whose spending this entry carries over."""

    @classmethod
    def of(cls, event: str, charge: Charge, message: bytes = b"") -> Entry:
        return cls(event=event, message=message, **msgspec.structs.asdict(charge))


class Approval(msgspec.Struct, frozen=True, omit_defaults=True):
    study: bytes
    may_change_cohort: bool = False
    max_sums: int | None = None
    privacy: tuple[float, float] | None = None
    """The ε and δ of the latest private study that was approved."""
    colluders: int = 0
    """Those that it allows for."""


class Record(msgspec.Struct, omit_defaults=True):
    """The changes of one step, which reach the disk together or not at all."""

    owner: PublicKeys | None = None
    approval: Approval | None = None
    entries: list[Entry] = []
    states: dict[bytes, bytes] = {}
    payloads: dict[bytes, bytes | None] = {}

    def followed_by(self, later: Record) -> Record:
        return Record(
            later.owner or self.owner,
            later.approval or self.approval,
            self.entries + later.entries,
            self.states | later.states,
            self.payloads | later.payloads,
        )
