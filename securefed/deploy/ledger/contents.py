"""What a ledger holds, and the records of which it is made."""

from __future__ import annotations

from collections import ChainMap
from pathlib import Path

import msgspec

from securefed.deploy.ledger.payloads import Payloads
from securefed.deploy.ledger.records import ASKED, CARRIED_OVER, RECEIVED, UPLOADED, Approval, Entry, Record
from securefed.disclosure.table_history import TableHistory
from securefed.privacy.guarantee import Privacy, PrivacyBudget
from securefed.protocol.keys import PublicKeys
from securefed.protocol.released import Budget


class LedgerContents:
    """A ledger's contents.

    Attributes:
        entries: All that the party approved, asked, sent and refused, earliest first.
        states: Small protocol states, sealed to the owner.
        kept: Payloads: a holder's latest answers and shares, or the sums of a coordinator's unfinished analysis.
    """

    def __init__(self, owner: PublicKeys, payload_folder: Path) -> None:
        self.owner, self.approval = owner, Approval(b"")
        self.entries: list[Entry] = []
        self.history = TableHistory()
        self.states: ChainMap[bytes, bytes] = ChainMap({}, {})  # the first holds what is not yet recorded
        self.payloads = Payloads(payload_folder)
        self._unrecorded = Record()

    @property
    def approved(self) -> bytes:
        """The hash of the one study in which the party takes part."""
        return self.approval.study

    @property
    def may_change_cohort(self) -> bool:
        return self.approval.may_change_cohort

    @property
    def budget(self) -> Budget | None:
        """What is spent and left in the approved study, if it has a limit."""
        limit = self.approval.max_sums
        return None if limit is None else Budget(self.history.spent[self.approved], limit)

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        """What all private answers together have spent, and what the latest private study leaves."""
        return self.approval.privacy and PrivacyBudget.of(Privacy(*self.approval.privacy), self.history.cost)

    @property
    def exact_sums(self) -> int:
        """How many exact sums the party has added to or asked for, in any study."""
        private = {entry.study for entry in self.entries if entry.cost}
        return sum(entry.sums for entry in self.entries if entry.study not in private and entry.event != CARRIED_OVER)

    def approve(self, approval: Approval) -> None:
        self.approval = self._unrecorded.approval = approval

    def add(self, entry: Entry) -> None:
        self._unrecorded.entries.append(entry)
        self._take(entry)

    def changes(self) -> Record:
        """Return what has changed since the last record."""
        return msgspec.structs.replace(
            self._unrecorded, states=dict(self.states.maps[0]), payloads=self.payloads.changes
        )

    def mark_recorded(self) -> None:
        self.states.maps[1].update(self.states.maps[0])
        self.states.maps[0], self._unrecorded = {}, Record()
        self.payloads.tidy()

    def replay(self, record: Record) -> None:
        self.approval = record.approval or self.approval
        for entry in record.entries:
            self._take(entry)
        self.states.maps[1].update(record.states)
        self.payloads.replay(record.payloads)

    def _take(self, entry: Entry) -> None:
        if entry.event in (UPLOADED, ASKED, RECEIVED):
            self.history.add(entry)
        elif entry.event == CARRIED_OVER:
            self.history.spent[entry.study] += entry.sums
            self.history.carry_over(entry.carried_from, entry.study)
        # That a total arrived is worth a line only if it cost more than the asking did.
        if entry.event != RECEIVED or entry.sums:
            self.entries.append(entry)
