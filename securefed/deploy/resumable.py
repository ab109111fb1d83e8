"""A connection whose analysis goes on where it stopped, after a timeout or a crash."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from filelock import FileLock

from securefed.arithmetic.nested import layout_of
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.ledger import holding
from securefed.deploy.ledger.records import ASKED, RECEIVED, Entry
from securefed.disclosure.table_policy import ledger_policy
from securefed.errors import (
    RESTART,
    CohortError,
    MessageError,
    ProtocolError,
    SecureFedError,
    StudyError,
    WaitingError,
    out_of_step,
    quoted,
    warn,
)
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.connection import Connection, Transport
from securefed.protocol.coordinator import PART_BYTES, Coordinator
from securefed.protocol.history import History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.private_policy import policy_for
from securefed.protocol.question import Question, packed, plain_params
from securefed.protocol.released import Budget
from securefed.protocol.study import VALUES, BaseStudy
from securefed.protocol.total import Total
from securefed.tables.questions import columns_of

# The payloads: the coordinator's state in the sum under way, and its state just before each earlier sum finished.
_UNDER_WAY, _FINISHED = b"sum", b" finished"
_PART = b"part of "  # then a sum's number: the parts that its state leaves out
_FOLLOWS_ANOTHER = b"follows"  # present if the program finished another analysis before this one


class ResumableConnection(Connection):
    """Keeps an unfinished analysis in the ledger. Run again from its start, it asks only for what is missing.

    An analysis is unfinished while one of its sums is under way. Only then are totals given again, each once and in
    the order in which they were made. Every other call of `sum` asks the sites.

    Args:
        restart: Give up any unfinished analysis, as soon as there is a question to ask in its place.
        part_bytes: As for `Coordinator`.
    """

    def __init__(
        self,
        study: BaseStudy,
        keys: PrivateKeys,
        transport: Transport,
        ledger: Ledger,
        *,
        restart: bool = False,
        part_bytes: int = PART_BYTES,
    ) -> None:
        self._ledger, self._keys, self._restart = ledger, keys, restart
        super().__init__(Coordinator(study, keys, part_bytes=part_bytes), transport)
        with suppress(ProtocolError):  # a lost state is reported by `sum`, and must not stand in the way of `conclude`
            self._restore(ledger.check(study, keys))
        self._lock = FileLock(f"{ledger.path}.analysis.lock", timeout=0)
        self._run: bytes | None = None
        self._given: list[bytes] = []
        """The questions whose totals the caller has had, since the start of the analysis."""
        self._awaited: Question | None = None
        """The sum that this connection took up, and has not seen the end of."""
        self._was_interrupted = self._is_in_analysis = self._has_finished_one = False
        self._resumed_from = ""

    @property
    def budget(self) -> Budget | None:
        return self._ledger.check(self.study, self._keys).budget

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        return self._ledger.check(self.study, self._keys).privacy_budget if self.study.privacy else None

    def first_asked(self, like: Any, statistic: str, params: Mapping[str, Any]) -> str:
        question = Question(b"", 1, statistic, plain_params(params), layout_of(like), False)
        asked = policy_for(self.study, self._keys).digest(question.content(self.study))
        first = self._ledger.check(self.study, self._keys).history.first_asked.get(asked)
        return first.time if first and first.run != self._run else ""

    @property
    def history(self) -> History:
        return self._ledger.check(self.study, self._keys).history

    @property
    def caveats(self) -> tuple[str, ...]:
        return (f"The analysis was resumed, and holds sums from {self._resumed_from} on.",) * bool(self._resumed_from)

    @contextmanager
    def analysis(self) -> Iterator[None]:
        if self._is_in_analysis:  # the outer block resumes and ends them together
            yield
            return
        with self._alone(), super().analysis():
            self._run, self._is_in_analysis = None, True
            try:
                yield
            finally:
                self._is_in_analysis = False
            # It had only the stored totals of a longer analysis, and no site has vouched that they are current.
            if self._run is not None and self.coordinator.question not in (None, self._awaited):
                raise self._unfinished(self._ledger.check(self.study, self._keys))

    def sum(
        self, like: Any, statistic: str = VALUES, params: Mapping[str, Any] | None = None, weighted: bool = False
    ) -> Total:
        name = _name(str(statistic), plain_params(params or {}), layout_of(like), bool(weighted))
        with self._alone():
            with self._ledger.editing(self.study, self._keys) as book:
                self._join(book)
                if (total := self._replay(book, name)) is None:
                    self._take_up(book, name, like, statistic, params, weighted)
            total = self._complete(name, statistic) if total is None else total
            self._given.append(name)
            caveats = *self.caveats, *total.disclosure.caveats
            disclosure = replace(total.disclosure, budget=self.budget, caveats=caveats)
            return self._with_privacy_budget(replace(total, disclosure=disclosure))

    def conclude(self, error: SecureFedError | None = None) -> None:
        """End the analysis, or give up an unfinished one. After an error that can be mended, it is kept to resume."""
        if error is not None and _can_be_mended(error):
            return
        with self._alone(), self._ledger.editing(self.study, self._keys) as book:
            with suppress(ProtocolError):
                self._restore(book)
            # A slip in one command must not throw away the analysis that another left unfinished.
            if error is None or self.coordinator.question in (None, self._awaited):
                book.payloads.clear()
        self._has_finished_one |= error is None and self._run is not None
        self._run = self._awaited = None

    def _alone(self) -> AbstractContextManager[None]:
        return holding(
            self._lock,
            f"{self._keys.name!r} is running another analysis, and a coordinator runs one at a time; "
            "wait for it to end, or stop it",
        )

    def _restore(self, book: LedgerContents) -> None:
        self.coordinator = self._restored(book, _UNDER_WAY)

    def _restored(self, book: LedgerContents, name: bytes) -> Coordinator:
        state = self._payload(book, name) if name in book.payloads else book.states.get(self.study.hash)
        coordinator = Coordinator(
            self.study, self._keys, state=state if book.payloads else None, part_bytes=self.coordinator.part_bytes
        )
        for part in _parts_of(book, question.number if (question := coordinator.question) else 0):
            coordinator._restore_other_part(self._payload(book, part))
        return coordinator

    def _store(self, book: LedgerContents, number: int) -> None:
        """Keep the sum under way, which had this number. Each of its other parts is written when it changes."""
        question = self.coordinator.question
        assert question is not None
        book.payloads[_UNDER_WAY] = self.coordinator._save_without_other_parts()
        shelved = {_PART + b"%d " % question.number + name: save for name, save in self.coordinator._other_parts()}
        for name in _parts_of(book, number):
            if name not in shelved:
                del book.payloads[name]
        for name, save in shelved.items():
            if name not in book.payloads:
                book.payloads.set_large(name, save())

    def _join(self, book: LedgerContents) -> None:
        """Go on in this connection's run, or in an unfinished one. Otherwise start another."""
        if self._restart:
            book.payloads.clear()
        self._restart = False
        self._restore(book)
        if self._run == self.coordinator.run:
            return
        if _UNDER_WAY not in book.payloads:
            # A run of its own, whose numbers not even a ledger from a backup can repeat.
            book.payloads.clear()
            self.coordinator.new_run()
            if self._has_finished_one:
                book.payloads[_FOLLOWS_ANOTHER] = b""
        elif self._run is not None:
            self._run = self._awaited = None
            raise self._unfinished(book)
        self._run, self._given, self._resumed_from = self.coordinator.run, [], ""

    def _replay(self, book: LedgerContents, name: bytes) -> Total | None:
        """Return a total that the analysis made before it was interrupted, if that is what the caller has come to."""
        if (question := self.coordinator.question) is None:
            return None
        if self._was_interrupted and name != _name_of(question) and name in self._given:
            # The caller has gone back to repeat some steps. Only the latest such total belongs with the open sum.
            del self._given[-1 - self._given[::-1].index(name) :]
        self._was_interrupted = False
        if (finished := _finished(name, self._given.count(name))) not in book.payloads:
            return None
        (replay := self._restored(book, finished)).advance()
        self._resumed_from = _start_of(question, book)
        return replay.total

    def _take_up(self, book: LedgerContents, name: bytes, *asked: Any) -> None:
        """Resume the sum under way if it is this one, or else start this one."""
        question = self.coordinator.question
        if question is None or _name_of(question) != name:
            if question not in (None, self._awaited):
                self._make_way(book)
            self.coordinator.ask(*asked)
            book.add(self._entry(book, ASKED))
            self._store(book, question.number if question else 0)
        self._awaited, self._was_interrupted = self.coordinator.question, True  # until the sum ends

    def _complete(self, name: bytes, statistic: str) -> Total:
        try:
            while self.coordinator.question is not None:
                self._run_round(self.coordinator.requests, statistic)
                self._close_round(name)
        except SecureFedError as error:
            if isinstance(error, CohortError) and (missing := self.coordinator.waiting_for):
                raise WaitingError(f"no answer yet from {quoted(missing)}; run this again to resume") from None
            self.conclude(error)
            raise
        self._awaited, self._was_interrupted = None, False
        return self.coordinator.total

    def _close_round(self, name: bytes) -> None:
        """Record the end of a round, before the next round's messages leave."""
        before, question = self.coordinator._save_without_other_parts(), self.coordinator.question
        assert question is not None
        with self._ledger.editing(self.study, self._keys) as book:
            if self.coordinator.advance():
                self._store(book, question.number)
                self._awaited = self.coordinator.question
                return
            while _finished(name, self._given.count(name)) in book.payloads:
                self._given.append(name)
            book.payloads[_finished(name, self._given.count(name))] = before
            book.payloads.discard(_UNDER_WAY)
            book.states[self.study.hash] = self.coordinator.save()
            book.add(self._entry(book, RECEIVED, self.coordinator.total))

    def _entry(self, book: LedgerContents, event: str, total: Total | None = None) -> Entry:
        question = self.coordinator.question or self._awaited
        assert question is not None
        policy = ledger_policy(self.study, self._keys, book.history)
        return Entry.of(event, policy.estimate(question, None if total is None else total._parts))

    def _payload(self, book: LedgerContents, name: bytes) -> bytes:
        if (payload := book.payloads.get(name)) is None:
            raise out_of_step(f"a sum that it made is missing from {self._ledger.path}.payloads")
        return payload

    def _make_way(self, book: LedgerContents) -> None:
        """Refuse to displace an unfinished analysis, unless a program has to pass through its earlier ones first."""
        if _FOLLOWS_ANOTHER not in book.payloads or self._has_finished_one:
            raise self._unfinished(book)
        book.payloads.discard(_FOLLOWS_ANOTHER)
        warn(
            "an unfinished analysis was given up, since its program had run others before it; to resume several "
            "together, put them inside `with connection.analysis():`"
        )

    def _unfinished(self, book: LedgerContents) -> StudyError:
        question = self.coordinator.question
        assert question is not None
        about = f" on {quoted(columns_of(question))}" if columns_of(question) else ""
        return StudyError(
            "another analysis is unfinished, and a coordinator runs one at a time: it began at "
            f"{_start_of(question, book)}, and waits for a sum of {question.statistic!r}{about}; "
            "run it again to finish it, or " + RESTART,
            "unfinished",
        )


def _can_be_mended(error: SecureFedError) -> bool:
    """By waiting, or by a repair. The finished sums are then kept, so that they need not be asked for twice."""
    return isinstance(error, WaitingError | MessageError | StudyError) or error.code in ("io", "out-of-step")


def _start_of(question: Question, book: LedgerContents) -> str:
    """Return when the question's run began. A coordinator's ledger of version 1 names no runs, so there it is near."""
    return book.history.first_of_run.get(question.run, book.entries[-1]).time


def _parts_of(book: LedgerContents, number: int) -> list[bytes]:
    return [name for name in book.payloads if name.startswith(_PART + b"%d " % number)]


def _name(*asked: Any) -> bytes:
    return hashlib.sha256(packed(asked)).digest()


def _name_of(question: Question) -> bytes:
    return _name(question.statistic, question.params, question.layout, question.weighted)


def _finished(name: bytes, repeat: int) -> bytes:
    return name + _FINISHED + (b" %d" % repeat if repeat else b"")
