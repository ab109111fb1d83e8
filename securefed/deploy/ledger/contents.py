"""A ledger as it is held in memory: the result of applying all its records, and any changes not yet on disk."""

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
    """All that one party's ledger holds.

    Attributes:
        entries: All that the party approved, asked, sent and refused, earliest first.
        history: The entries that count towards a budget, indexed for the policy.
        states: The party's small protocol states, each sealed to the party's own key.
        payloads: Large items. A site or key holder keeps its latest answers and shares here, and a coordinator the
            sums of an unfinished analysis.
    """

    def __init__(self, owner: PublicKeys, payload_folder: Path) -> None:
        self.owner = owner
        self.approval = Approval(b"")
        self.entries: list[Entry] = []
        self.history = TableHistory()
        self.payloads = Payloads(payload_folder)
        self._unrecorded = Record()
        self._unrecorded_states: dict[bytes, bytes] = {}
        self._recorded_states: dict[bytes, bytes] = {}
        self.states = ChainMap(self._unrecorded_states, self._recorded_states)  # writes go to the first mapping

    @property
    def approved(self) -> bytes:
        """The hash of the one study in which the party takes part."""
        return self.approval.study

    @property
    def may_change_cohort(self) -> bool:
        return self.approval.may_change_cohort

    @property
    def budget(self) -> Budget | None:
        """How many sums are spent and left in the approved study, or None if that study sets no limit."""
        limit = self.approval.max_sums
        return None if limit is None else Budget(self.history.spent[self.approved], limit)

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        """What all private answers together have spent, against the budget of the latest private study, if any."""
        if self.approval.privacy is None:
            return None
        return PrivacyBudget.of(Privacy(*self.approval.privacy), self.history.cost)

    @property
    def exact_sums(self) -> int:
        """How many sums without differential privacy the party has contributed to or asked for, in any study."""
        private_studies = {entry.study for entry in self.entries if entry.cost}
        return sum(
            entry.sums for entry in self.entries if entry.study not in private_studies and entry.event != CARRIED_OVER
        )

    def approve(self, approval: Approval) -> None:
        self.approval = self._unrecorded.approval = approval

    def add(self, entry: Entry) -> None:
        self._unrecorded.entries.append(entry)
        self._apply_entry(entry)

    def changes(self) -> Record:
        """Return a record of all that has changed since the last record was written."""
        return msgspec.structs.replace(
            self._unrecorded, states=dict(self._unrecorded_states), payloads=self.payloads.changes
        )

    @property
    def has_changes(self) -> bool:
        return self.changes() != Record()

    def mark_recorded(self) -> None:
        """Note that `changes` are now on disk."""
        self._recorded_states.update(self._unrecorded_states)
        self._unrecorded_states.clear()
        self._unrecorded = Record()
        self.payloads.mark_recorded()

    def apply(self, record: Record) -> None:
        """Apply a record that was read from the file."""
        self.approval = record.approval or self.approval
        for entry in record.entries:
            self._apply_entry(entry)
        self._recorded_states.update(record.states)
        self.payloads.apply(record.payloads)

    def _apply_entry(self, entry: Entry) -> None:
        if entry.event in (UPLOADED, ASKED, RECEIVED):
            self.history.add(entry)
        elif entry.event == CARRIED_OVER:
            self.history.spent[entry.study] += entry.sums
            self.history.carry_over(entry.carried_from, entry.study)
        # Each question is listed when it is asked. Its total gets a second line only if that brought a charge.
        if entry.event != RECEIVED or entry.sums:
            self.entries.append(entry)
