"""A site or key holder that writes to its ledger before every answer, and so survives any restart."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import msgspec

from securefed.arithmetic.integers import Buffer
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.payloads import Payloads
from securefed.deploy.ledger.records import UPLOADED, Entry
from securefed.disclosure.table_policy import ledger_policy
from securefed.errors import InputError, OutOfStepError, ProtocolError, quoted, warn
from securefed.migrations.uploads import recover_input
from securefed.privacy.accounting import epsilon_of
from securefed.protocol.answer import Answer
from securefed.protocol.data import Data, Source
from securefed.protocol.envelopes import Body, Header, Kind
from securefed.protocol.history import Charge
from securefed.protocol.holder import Holder, KeyHolder, open_request
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Collect, Confirm, Lost, Payload, Prepare, Request
from securefed.protocol.policy import Policy, data_changed
from securefed.protocol.question import RUN_BYTES, Question, packed
from securefed.protocol.refusals import code_of
from securefed.protocol.site import Site, StoredParts
from securefed.protocol.study import BaseStudy
from securefed.tables.study import is_of_tables

# The name of each payload in the ledger starts with its run, followed by one of these words.
_ANSWER = b"answer"  # a message that was sent, which a retry gets again
_SHARES = b"shares"  # the party's state, while that includes its own shares or a workspace
_WITNESS = b"witness"  # see `_Witness`
_PART = b"part"  # one part of a long answer
_RUNS_KEPT = 3  # a folder that is carried by hand can bring a request of an abandoned run after the present run's


class Participant:
    """A site or key holder with a ledger. It takes the coordinator's messages just as `Site` and `KeyHolder` do.

    Every answer is in the ledger before it is returned. A request that comes again gets the very same bytes.

    Args:
        data: For a site: returns the data from which to answer. It is called for each new question. For the key
            holder of a study with a dealer, it returns what plays that role.
        confirm: Called before each upload with a description of it. If it returns False, the question is refused.

    Attributes:
        last_error: Why the last request was refused. The coordinator gets only the error's code.
    """

    def __init__(
        self,
        study: BaseStudy,
        keys: PrivateKeys,
        ledger: Ledger,
        data: Callable[[], Any] = Data,
        confirm: Callable[[str], bool] = lambda description: True,
    ) -> None:
        self.study, self.keys, self.name = study, keys, keys.name
        self.last_error: Exception | None = None
        self._mailbox = Mailbox(study, keys)
        self._ledger = ledger
        self._data = data
        self._confirm = confirm
        ledger.check(study, keys)

    def receive(self, message: bytes) -> bytes:
        """Take a message from the coordinator, record the answer in the ledger, and then return that answer."""
        envelope, relayed = self._mailbox.accept(message)
        request = open_request(self._mailbox, envelope)
        self.last_error = None
        # The coordinator seals a request anew for each retry, so a retry is recognised by its decrypted contents.
        request_digest = _digest([self._mailbox.authenticate(envelope), *(other.data for other in relayed)])
        run = request.question.run
        name = run + _ANSWER + envelope.question + request_digest
        with self._ledger.editing(self.study, self.keys) as contents:
            try:
                answer = contents.payloads.get(name)
                if answer is None:
                    answer = contents.payloads[name] = self._answer(contents, message, request)
                    _forget_earlier_sums(contents.payloads, run, envelope.question)
                return answer
            except ProtocolError as error:
                failure = error  # raised below, since raising inside the block would keep the ledger from recording it
        raise failure

    def respond(self, message: bytes) -> bytes:
        """Do as `receive` does. But if this party can never answer, return a message that tells the coordinator so.

        That happens if the two have different records of the sum, as after a ledger was restored from a backup.
        """
        try:
            return self.receive(message)
        except OutOfStepError as error:
            self.last_error = error
            return self._mailbox.write(self.study.coordinator.name, Header.of(message).question, Lost())

    def _answer(self, contents: LedgerContents, message: bytes, request: Request) -> bytes:
        """Answer a request that has not been answered before, and add the outcome to the ledger's contents."""
        policy = ledger_policy(self.study, self.keys, contents.history, contents.may_change_cohort)
        party = self._restored_party(contents, policy, request.question.run)
        charge = policy.outline(request.question)
        try:
            answer = party.receive(message)
        except ProtocolError:  # a reply that fails still counts as this holder's one reply to the sum
            self._record(contents, party, Entry.of("failed to reply", charge))
            raise

        if isinstance(request, Confirm | Collect):
            event = "confirmed" if isinstance(request, Confirm) else "replied"
            charge.cohort = tuple(sorted(request.contributors))
        elif party.last_error is not None:
            self.last_error = party.last_error
            event = f"refused ({code_of(party.last_error, self.study.refusals)})"
        elif isinstance(request, Prepare):
            event, charge.numbers = f"prepared, round {request.round + 1}", 0
        else:
            assert isinstance(party, _LedgerSite)  # a key holder has rejected any request for an input
            event, charge = self._outcome_of_upload(contents, party, request.question, charge)
        self._record(contents, party, Entry.of(event, charge, hashlib.sha256(answer).digest()))
        return answer

    def _restored_party(self, contents: LedgerContents, policy: Policy, run: bytes) -> Holder:
        state = contents.payloads.get(run + _SHARES) or contents.states.get(self.study.hash + run)
        if self.keys.public == self.study.key_holder:
            return KeyHolder(self.study, self.keys, state=state, dealer=self._data())
        return _LedgerSite(policy, state, contents.payloads, run, self._data, self._confirm)

    def _outcome_of_upload(
        self, contents: LedgerContents, site: _LedgerSite, question: Question, outline: Charge
    ) -> tuple[str, Charge]:
        """Return the event and the charge to record. Only the first part of an answer that was sent costs anything."""
        contents.payloads.update(site.witness)
        if question.is_new:
            return UPLOADED, site.charge
        return "uploaded a part", outline

    def _record(self, contents: LedgerContents, party: Holder, entry: Entry) -> None:
        """Add an entry and the party's new state. The large items in that state go into a payload."""
        run = entry.run
        contents.add(entry)
        contents.states[self.study.hash + run] = party._save_run(run, with_large_items=False)
        contents.payloads.discard(run + _SHARES)
        if party._has_large_items(run):
            contents.payloads[run + _SHARES] = party._save_run(run, with_large_items=True)


class _Witness(msgspec.Struct):
    """An earlier question of the run, with the digest of its answer.

    If `Data` is given functions but not the arrays that they read, there are no data to digest. The site then detects
    changed data by answering the earlier question again, and comparing the two answers.
    """

    question: Question
    answer: bytes


class _StoredPart(Body):
    kind = Kind.STATE
    vectors: list[Payload]


class _LedgerSite(Site):
    """A site that is rebuilt from the ledger for one request, and keeps its long answers in the ledger's payloads.

    Attributes:
        charge: What the new answer costs, once the site has released one.
        witness: The payload to store for that answer, if it needs a `_Witness`.
    """

    charge: Charge
    _may_borrow = True  # all parts are written to disk at once, so the caller has no time to change its arrays

    def __init__(
        self,
        policy: Policy,
        state: bytes | None,
        payloads: Payloads,
        run: bytes,
        data: Callable[[], Source],
        confirm: Callable[[str], bool],
    ) -> None:
        super().__init__(policy.study, policy.keys, state=state)
        self.witness: dict[bytes, bytes] = {}
        self._policy = policy
        self._payloads = payloads
        self._run = run
        self._data = data
        self._ask_operator = confirm
        self._needs_witness = False

    def _source(self, question: Question) -> Source:
        data = self._data()
        if isinstance(data, Data) and data.statistics and not self.study.privacy:
            data = replace(data, arrays=list(data.arrays))
            self._needs_witness = not data.arrays and question.statistic in data.statistics
            if self._needs_witness:
                self._check_witnesses(data)
        return data

    def _before_preparing(self, question: Question) -> None:
        super()._before_preparing(question)
        columns = quoted(self._policy.outline(question).columns)
        self._confirm_with_operator(f"masked messages to the other parties, for {question.statistic!r} on {columns}")

    def _confirm_with_operator(self, description: str) -> None:
        if not self._ask_operator(description):
            raise InputError("this site's operator declined the release", "declined")

    def _before_release(self, question: Question, charge: Charge) -> None:
        self._confirm_with_operator(_describe_release(self.study, charge))
        self.charge = charge
        if self._needs_witness:
            name = self._run + _WITNESS + question.statistic.encode()
            self.witness = {name: packed(_Witness(question, charge.answer))}

    def _store_parts(self, parts: StoredParts) -> None:
        prefix = self._run + _PART
        for name in self._payloads.names_starting(prefix):
            del self._payloads[name]
        for name, make_part in parts.items():
            self._payloads.set_large(prefix + name, self._mailbox.save(_StoredPart(make_part())))

    def _stored_part(self, name: bytes) -> list[Payload] | None:
        saved = self._payloads.get(self._run + _PART + name)
        return None if saved is None else self._mailbox.restore(saved, _StoredPart).vectors

    def _interrupted_input(self, question: Question) -> bytes | None:
        study = self.study
        # Only noise must be sent again unchanged. For tables, the policy finds the noisy answer in the history.
        if not study.privacy or is_of_tables(study) or question.parts > 1:
            return None
        return recover_input(self._readable(self._run), study, self.keys, study.backend, question.jobs(study)[0])

    def _check_witnesses(self, data: Data) -> None:
        """Raise if the data's functions now answer an earlier question of this run differently."""

        def digest_of_answer(question: Question) -> bytes:
            values, weight = data.answer(question)
            return self._policy.digest_of(Answer(self.study, question, values, weight))

        for stored in self._readable(self._run + _WITNESS):
            witness = msgspec.msgpack.decode(stored, type=_Witness)
            present_answer = digest_of_answer(witness.question)
            if present_answer == witness.answer:
                continue
            is_repeatable = present_answer == digest_of_answer(witness.question)
            if is_repeatable:
                raise data_changed()
            warn(
                f"the function for {witness.question.statistic!r} gives other numbers each time, so a change of the "
                "data cannot be noticed; give Data the arrays that it reads"
            )

    def _readable(self, prefix: bytes) -> Iterator[bytes]:
        """Yield the payloads whose names start with the prefix, skipping any whose file is lost or damaged."""
        for name in self._payloads.names_starting(prefix):
            if payload := self._payloads.get(name):
                yield payload


def _describe_release(study: BaseStudy, charge: Charge) -> str:
    """Say what an upload would hold, for the operator who must confirm it."""
    description = f"{charge.numbers:,} numbers of {charge.statistic!r}"
    if is_of_tables(study) and charge.columns and set(charge.columns) != set(study.holding):
        description += f" on {quoted(charge.columns)}"
    partners = quoted(charge.cohort) or f"at least {study.min_sites} sites"
    description += f", to be summed over {partners}"
    if study.privacy:
        description += f", at ε = {epsilon_of(charge.cost, study.privacy.delta):.3g}"
    return description


def _forget_earlier_sums(payloads: Payloads, run: bytes, question_hash: bytes) -> None:
    """Delete this run's answers to earlier questions, and all payloads of runs that are not among the latest few."""
    runs_latest_first = dict.fromkeys(name[:RUN_BYTES] for name in reversed(list(payloads)))
    kept_runs = list(runs_latest_first)[:_RUNS_KEPT]
    for name in list(payloads):
        is_earlier_answer = name.startswith(run + _ANSWER) and not name.startswith(run + _ANSWER + question_hash)
        if is_earlier_answer or name[:RUN_BYTES] not in kept_runs:
            del payloads[name]


def _digest(pieces: Iterable[Buffer]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(piece).digest() for piece in pieces)).digest()
