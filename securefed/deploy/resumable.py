"""A connection whose analysis goes on where it stopped, after a timeout or a crash."""

import hashlib
from collections.abc import Mapping
from typing import Any

from securefed.deploy.ledger import Entry, Ledger
from securefed.errors import CohortError, MessageError, SecureFedError, StudyError, WaitingError, quoted
from securefed.federation import messages
from securefed.federation.connection import Connection, Transport
from securefed.federation.coordinator import Coordinator
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import layout_of, size_of
from securefed.federation.study import VALUES, Study
from securefed.federation.total import Total

_UNDER_WAY, _FINISHED = b"under way", b" finished"


class ResumableConnection(Connection):
    """Keeps each sum of an unfinished analysis in the ledger. Run again, the analysis asks only for what is missing.

    Until `conclude` is called, the same question gets the same total.
    """

    def __init__(self, study: Study, keys: PrivateKeys, transport: Transport, ledger: Ledger) -> None:
        self._ledger, self._keys = ledger, keys
        super().__init__(Coordinator(study, keys, state=ledger.check(study, keys).states.get(study.hash)), transport)

    def sum(
        self, like: Any, statistic: str = VALUES, params: Mapping[str, Any] | None = None, weighted: bool = False
    ) -> Total:
        study, keys, layout = self.study, self._keys, layout_of(like)
        asked = statistic, messages.plain_params(params or {}), layout, weighted
        name = hashlib.sha256(messages.packed(asked)).digest()
        with self._ledger.editing(study, keys) as book:
            if (finished := book.kept.get(name + _FINISHED)) is not None:
                (replay := Coordinator(study, keys, state=finished)).advance()
                return replay.total
            self.coordinator = Coordinator(study, keys, state=book.states.get(study.hash))
            if not book.kept:
                # Each analysis is a run of its own, whose numbers not even a ledger from a backup can repeat.
                self.coordinator.new_run()
            if book.kept.get(_UNDER_WAY) != name:
                self.coordinator.ask(like, statistic, params, weighted)
                book.entries.append(Entry("asked", study.hash, statistic, size_of(layout)))
                book.kept[_UNDER_WAY], book.states[study.hash] = name, self.coordinator.save()
        try:
            while not self._step(name, statistic):
                pass
        except SecureFedError as error:
            if isinstance(error, CohortError) and (missing := self.coordinator.waiting_for):
                raise WaitingError(f"no answer yet from {quoted(missing)}; run this again to resume") from None
            self.conclude(error)
            raise
        return self.coordinator.total

    def conclude(self, error: SecureFedError | None = None) -> None:
        # What waiting or a repair can mend is no reason to spend the sites' budget again.
        if isinstance(error, WaitingError | MessageError | StudyError) or (error is not None and error.code == "io"):
            return
        with self._ledger.editing(self.study, self._keys) as book:
            book.kept.clear()

    def _step(self, name: bytes, statistic: str) -> bool:
        """Play one round and record it, before the next round's messages leave. Say whether the sum is finished."""
        self._play_round(self.coordinator.requests, statistic)
        before = self.coordinator.save()
        with self._ledger.editing(self.study, self._keys) as book:
            is_finished = not self.coordinator.advance()
            book.states[self.study.hash] = self.coordinator.save()
            if is_finished:
                # The state before the last step is sealed, and gives the same total again.
                book.kept[name + _FINISHED] = before
                del book.kept[_UNDER_WAY]
        return is_finished
