"""A connection whose analysis can go on where it stopped, after a timeout or a crash.

An analysis is ordinary code that calls `sum` several times, and it cannot be suspended. So it is resumed by running it
again from its start. The ledger keeps the analysis's finished sums. Each call of `sum` is answered from those until the
analysis reaches the sum that was under way, and only from there on are the sites asked.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from filelock import BaseFileLock

from securefed.arithmetic.nested import Layout, layout_of
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.ledger import locked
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
from securefed.protocol.policy import Policy
from securefed.protocol.question import Question, packed, plain_params
from securefed.protocol.released import Budget
from securefed.protocol.study import VALUES, BaseStudy
from securefed.protocol.total import Total
from securefed.tables.questions import columns_of

# The names of the coordinator's payloads in the ledger. See also `_name_of_finished` and `_prefix_of_parts`.
_UNDER_WAY = b"sum"  # the coordinator's state in the sum under way
_FOLLOWS_ANOTHER = b"follows"  # present if the same program finished another analysis before this one


class ResumableConnection(Connection):
    """A connection that keeps an unfinished analysis in the coordinator's ledger.

    When that analysis is run again from its start, the sites are asked only for the sums that are still missing.

    An analysis counts as unfinished while one of its sums is under way. Only then are stored totals returned, each
    once and in the order in which they were made. Every other call of `sum` asks the sites.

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
        super().__init__(Coordinator(study, keys, part_bytes=part_bytes), transport)
        self._ledger = ledger
        self._keys = keys
        self._restart = restart
        with suppress(ProtocolError):  # `sum` reports a lost state. Raising here would also prevent `conclude`.
            self._restore(self._contents())
        self._locks: dict[int, BaseFileLock] = {}
        """The lock of `_only_analysis`, by process. A forked child must not take its parent's lock for its own."""
        self._run: bytes | None = None
        """The run of the caller's present analysis, from its first sum on."""
        self._returned: list[bytes] = []
        """The keys of the sums whose totals the caller has had since the start of the analysis, in order."""
        self._awaited: Question | None = None
        """The sum that this connection started or resumed, and that has not finished."""
        self._was_interrupted = False
        """Whether the latest call of `sum` ended without its total."""
        self._is_in_analysis_block = False
        self._has_finished_an_analysis = False
        self._resumed_from = ""
        """If stored totals were used: the time at which their analysis began."""

    @property
    def budget(self) -> Budget | None:
        return self._contents().budget

    @property
    def privacy_budget(self) -> PrivacyBudget | None:
        return self._contents().privacy_budget if self.study.privacy else None

    @property
    def history(self) -> History:
        return self._contents().history

    @property
    def caveats(self) -> tuple[str, ...]:
        if not self._resumed_from:
            return ()
        return (f"The analysis was resumed, and holds sums from {self._resumed_from} on.",)

    def first_asked(self, like: Any, statistic: str, params: Mapping[str, Any]) -> str:
        question = Question(b"", 1, statistic, plain_params(params), layout_of(like), False)
        digest = Policy(self.study, self._keys).digest(question.content(self.study))
        first = self.history.first_asked.get(digest)
        return first.time if first and first.run != self._run else ""

    @contextmanager
    def analysis(self) -> Iterator[None]:
        if self._is_in_analysis_block:  # analyses inside an outer block are resumed and concluded together
            yield
            return
        with self._only_analysis(), super().analysis():
            self._run = None
            self._is_in_analysis_block = True
            try:
                yield
            finally:
                self._is_in_analysis_block = False
            # The block may have used only the first stored totals of a longer, unfinished analysis. Then no site was
            # asked anything, so none has checked that its data are still those behind these totals.
            if self._run is not None and self._is_another_sum_under_way:
                raise self._unfinished_error(self._contents())

    def sum(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
        *,
        to_parties: Mapping[str, bytes] | None = None,
    ) -> Total:
        key = _key(str(statistic), plain_params(params or {}), layout_of(like), bool(weighted))
        with self._only_analysis():
            with self._editing() as contents:
                self._join_run(contents)
                total = self._stored_total(contents, key)
                if total is None:
                    ask = partial(self.coordinator.ask, like, statistic, params, weighted, to_parties=to_parties)
                    self._start_or_resume(contents, key, ask)
            if total is None:
                total = self._complete(key)
            self._returned.append(key)
            caveats = (*self.caveats, *total.disclosure.caveats)
            disclosure = replace(total.disclosure, budget=self.budget, caveats=caveats)
            return self._with_privacy_budget(replace(total, disclosure=disclosure))

    def conclude(self, error: SecureFedError | None = None) -> None:
        """End the present analysis, or give up an unfinished one, and delete its stored sums.

        After an `error` that waiting or a repair can cure, the analysis is kept instead, so that it can be resumed.
        """
        if error is not None and _is_curable(error):
            return
        with self._only_analysis(), self._editing() as contents:
            with suppress(ProtocolError):
                self._restore(contents)
            # An error in one command must not throw away the analysis that another command left unfinished.
            if error is None or not self._is_another_sum_under_way:
                contents.payloads.clear()
        if error is None and self._run is not None:
            self._has_finished_an_analysis = True
        self._run = self._awaited = None

    # The steps of `sum`

    def _join_run(self, contents: LedgerContents) -> None:
        """Stay in this connection's run if it has one. Otherwise join the unfinished run, or else start a new run."""
        if self._restart:
            contents.payloads.clear()
            self._restart = False
        self._restore(contents)
        if self._run == self.coordinator.run:
            return
        if _UNDER_WAY not in contents.payloads:
            # Each analysis gets a new run, so that not even a ledger restored from a backup repeats a sum's number.
            contents.payloads.clear()
            self.coordinator.new_run()
            if self._has_finished_an_analysis:
                contents.payloads[_FOLLOWS_ANOTHER] = b""
        elif self._run is not None:  # another connection has begun an analysis in the middle of this one's
            self._run = self._awaited = None
            raise self._unfinished_error(contents)
        self._run = self.coordinator.run
        self._returned = []
        self._resumed_from = ""

    def _stored_total(self, contents: LedgerContents, key: bytes) -> Total | None:
        """Return the total of this sum if the unfinished analysis has already made it, and otherwise None."""
        question = self.coordinator.question
        if question is None:
            return None
        if self._was_interrupted and key != _key_of(question) and key in self._returned:
            # After the interruption, the caller has gone back to repeat some of its steps. If it made this sum more
            # than once, the latest total is the one that belongs with the sum under way.
            latest = max(position for position, returned in enumerate(self._returned) if returned == key)
            del self._returned[latest:]
        self._was_interrupted = False
        name = self._name_of_finished(key)
        if name not in contents.payloads:
            return None
        # A saved state holds no total. So what is stored is the state just before the last round was closed.
        coordinator = self._saved_coordinator(contents, name)
        coordinator.advance()
        self._resumed_from = _start_of_run(question, contents)
        return coordinator.total

    def _start_or_resume(self, contents: LedgerContents, key: bytes, ask: Callable[[], object]) -> None:
        """Resume the sum under way if it is the one that the caller asks for. Otherwise start that sum with `ask`."""
        under_way = self.coordinator.question
        if under_way is None or _key_of(under_way) != key:
            if self._is_another_sum_under_way:
                self._give_up_other_analysis(contents)
            ask()
            contents.add(self._entry(contents, ASKED))
            self._store_sum_under_way(contents, under_way.number if under_way else 0)
        self._awaited = self.coordinator.question
        self._was_interrupted = True  # until `_complete` has the total

    def _complete(self, key: bytes) -> Total:
        """Run the remaining rounds of the sum under way, and return its total."""
        try:
            while self.coordinator.question is not None:
                self._run_round(self.coordinator.requests)
                self._close_round(key)
        except SecureFedError as error:
            if isinstance(error, CohortError) and (missing := self.coordinator.waiting_for):
                raise WaitingError(f"no answer yet from {quoted(missing)}; run this again to resume") from None
            self.conclude(error)
            raise
        self._awaited = None
        self._was_interrupted = False
        return self.coordinator.total

    def _close_round(self, key: bytes) -> None:
        """Close the present round, and record that in the ledger before the next round's requests are sent."""
        question = self.coordinator.question
        assert question is not None
        state_before = self.coordinator._save_without_other_parts()
        with self._editing() as contents:
            has_next_round = bool(self.coordinator.advance())
            if has_next_round:
                self._store_sum_under_way(contents, question.number)
                self._awaited = self.coordinator.question
                return
            while self._name_of_finished(key) in contents.payloads:  # never overwrite an earlier total of this sum
                self._returned.append(key)
            contents.payloads[self._name_of_finished(key)] = state_before
            contents.payloads.discard(_UNDER_WAY)
            contents.states[self.study.hash] = self.coordinator.save()
            contents.add(self._entry(contents, RECEIVED, self.coordinator.total))

    # One analysis at a time

    def _only_analysis(self) -> AbstractContextManager[None]:
        """Keep any other process from running an analysis with this ledger during the block."""
        if os.getpid() not in self._locks:
            self._locks[os.getpid()] = self._ledger.lock(".analysis.lock", seconds=0)
        return locked(
            self._locks[os.getpid()],
            f"{self._keys.name!r} is running another analysis, and a coordinator runs one at a time; "
            "wait for it to end, or stop it",
        )

    @property
    def _is_another_sum_under_way(self) -> bool:
        """Whether the ledger has a sum under way that this connection has neither started nor resumed."""
        return self.coordinator.question not in (None, self._awaited)

    def _give_up_other_analysis(self, contents: LedgerContents) -> None:
        """Allow a new sum to replace an unfinished analysis in one case, and otherwise raise.

        The case is a program that was interrupted in its second or later analysis. When it is run again, it has to
        get through its first analysis before it can reach the unfinished one.
        """
        if _FOLLOWS_ANOTHER not in contents.payloads or self._has_finished_an_analysis:
            raise self._unfinished_error(contents)
        contents.payloads.discard(_FOLLOWS_ANOTHER)
        warn(
            "an unfinished analysis was given up, since its program had run other analyses before it and now runs "
            "those again; to resume several analyses together, put them inside `with connection.analysis():`"
        )

    def _unfinished_error(self, contents: LedgerContents) -> StudyError:
        question = self.coordinator.question
        assert question is not None
        awaited = repr(question.statistic)
        if columns := columns_of(question):
            awaited += f" on {quoted(columns)}"
        return StudyError(
            "another analysis is unfinished, and a coordinator runs one at a time: it began at "
            f"{_start_of_run(question, contents)}, and waits for a sum of {awaited}; "
            "run it again to finish it, or " + RESTART,
            "unfinished",
        )

    # The ledger

    def _contents(self) -> LedgerContents:
        return self._ledger.check(self.study, self._keys)

    def _editing(self) -> AbstractContextManager[LedgerContents]:
        return self._ledger.editing(self.study, self._keys)

    def _entry(self, contents: LedgerContents, event: str, total: Total | None = None) -> Entry:
        question = self.coordinator.question or self._awaited
        assert question is not None
        policy = ledger_policy(self.study, self._keys, contents.history)
        return Entry.of(event, policy.estimate(question, None if total is None else total._parts))

    def _name_of_finished(self, key: bytes) -> bytes:
        """Return the payload name for the caller's next total of this sum. An analysis may make a sum repeatedly."""
        name = key + b" finished"
        if repeats := self._returned.count(key):
            name += b" %d" % repeats
        return name

    def _store_sum_under_way(self, contents: LedgerContents, previous_number: int) -> None:
        """Store the coordinator's state. Each other part of a long sum is a payload, written only when it changes.

        `previous_number` is the question's number when the state was last stored. Parts that are stored under that
        number and are no longer needed are deleted.
        """
        question, payloads = self.coordinator.question, contents.payloads
        assert question is not None
        payloads[_UNDER_WAY] = self.coordinator._save_without_other_parts()
        prefix = _prefix_of_parts(question.number)
        parts = {prefix + name: save for name, save in self.coordinator._other_parts()}
        for name in payloads.names_starting(_prefix_of_parts(previous_number)):
            if name not in parts:
                del payloads[name]
        for name, save in parts.items():
            if name not in payloads:
                payloads.set_large(name, save())

    def _restore(self, contents: LedgerContents) -> None:
        self.coordinator = self._saved_coordinator(contents, _UNDER_WAY)

    def _saved_coordinator(self, contents: LedgerContents, name: bytes) -> Coordinator:
        """Return the coordinator that is saved in the payload of this name.

        Without that payload, return the coordinator as the analysis's latest sum left it. If no analysis has any
        payloads, return a new coordinator.
        """
        state = None
        if name in contents.payloads:
            state = self._payload(contents, name)
        elif contents.payloads:
            state = contents.states.get(self.study.hash)
        coordinator = Coordinator(self.study, self._keys, state=state, part_bytes=self.coordinator.part_bytes)
        number = coordinator.question.number if coordinator.question else 0
        for part_name in contents.payloads.names_starting(_prefix_of_parts(number)):
            coordinator._restore_other_part(self._payload(contents, part_name))
        return coordinator

    def _payload(self, contents: LedgerContents, name: bytes) -> bytes:
        payload = contents.payloads.get(name)
        if payload is None:
            raise out_of_step(f"one of its stored sums is missing from {self._ledger.path}.payloads")
        return payload


def _is_curable(error: SecureFedError) -> bool:
    """Say whether waiting or a repair can cure the error. If so, the finished sums are worth keeping."""
    return isinstance(error, WaitingError | MessageError | StudyError) or error.code in ("io", "out-of-step")


def _start_of_run(question: Question, contents: LedgerContents) -> str:
    """Return the time at which the question's run began. If that is not recorded, return the ledger's latest time."""
    return contents.history.first_of_run.get(question.run, contents.entries[-1]).time


def _prefix_of_parts(number: int) -> bytes:
    """Return the start of the payload names under which the other parts of the sum with this number are stored."""
    return b"part of %d " % number


def _key(statistic: str, params: dict[str, Any], layout: Layout, weighted: bool) -> bytes:
    """Return the key by which a call of `sum` is recognised when the analysis is run again."""
    return hashlib.sha256(packed((statistic, params, layout, weighted))).digest()


def _key_of(question: Question) -> bytes:
    return _key(question.statistic, question.params, question.layout, question.weighted)
