"""A site or key holder that writes its ledger before every answer, and so survives any restart."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import msgspec

from securefed.arithmetic.integers import Buffer
from securefed.deploy.ledger import Ledger
from securefed.deploy.ledger.contents import LedgerContents
from securefed.deploy.ledger.records import UPLOADED, Entry
from securefed.disclosure.table_policy import ledger_policy
from securefed.errors import InputError, OutOfStepError, ProtocolError, quoted, warn
from securefed.migrations import uploads as earlier_uploads
from securefed.privacy.accounting import epsilon_of
from securefed.protocol.answer import Answer
from securefed.protocol.data import Data, Source
from securefed.protocol.envelopes import Body, Header, Kind
from securefed.protocol.history import Charge
from securefed.protocol.holder import Holder, KeyHolder, open_request
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.mailbox import Mailbox
from securefed.protocol.messages import Collect, Confirm, Lost, Payload, Request
from securefed.protocol.policy import Policy, data_changed
from securefed.protocol.question import RUN_BYTES, Question, packed
from securefed.protocol.refusals import code_of
from securefed.protocol.site import Site
from securefed.protocol.study import BaseStudy
from securefed.tables.study import is_of_tables

# A payload's name is its run, then one of these.
_ANSWER, _SHARES, _WITNESS, _PART = b"answer", b"shares", b"witness", b"part"
_RUNS_KEPT = 3  # a folder that is carried by hand can bring a request of an abandoned run after the present one


class Participant:
    """Takes the coordinator's messages as `Site` and `KeyHolder` do. A retry gets the same bytes.

    Args:
        data: For a site; called for each new question.
        confirm: Asked before each upload, with a description of it. False refuses the question.

    Attributes:
        last_error: Why the last request was refused. The coordinator gets a code alone.
    """

    def __init__(
        self,
        study: BaseStudy,
        keys: PrivateKeys,
        ledger: Ledger,
        data: Callable[[], Source] = Data,
        confirm: Callable[[str], bool] = lambda description: True,
    ) -> None:
        self.study, self.keys, self.name = study, keys, keys.name
        self._mailbox, self._ledger, self._data, self._confirm = Mailbox(study, keys), ledger, data, confirm
        self.last_error: Exception | None = None
        ledger.check(study, keys)

    def receive(self, message: bytes) -> bytes:
        """Return the answer to a message of the coordinator's, once it is in the ledger."""
        envelope, relayed = self._mailbox.accept(message)
        request, self.last_error = open_request(self._mailbox, envelope), None
        # The coordinator seals a request anew each time, so a retry is recognised by what it says.
        said = _digest([self._mailbox.authenticate(envelope), *(other.data for other in relayed)])
        run = request.question.run
        name = run + _ANSWER + envelope.question + said
        with self._ledger.editing(self.study, self.keys) as book:
            try:
                if (answer := book.payloads.get(name)) is None:
                    answer = book.payloads[name] = self._answer(book, message, request)
                    _forget_earlier_sums(book, run, envelope.question)
                return answer
            except ProtocolError as error:
                failure = error  # it is raised once the ledger has recorded it
        raise failure

    def respond(self, message: bytes) -> bytes:
        """Do as `receive` does, but if this party can never answer, return a message that tells the coordinator so."""
        try:
            return self.receive(message)
        except OutOfStepError as error:
            self.last_error = error
            return self._mailbox.write(self.study.coordinator.name, Header.of(message).question, Lost())

    def _answer(self, book: LedgerContents, message: bytes, request: Request) -> bytes:
        study, question, run = self.study, request.question, request.question.run
        state = book.payloads.get(run + _SHARES) or book.states.get(study.hash + run)
        policy = ledger_policy(study, self.keys, book.history, book.may_change_cohort)
        party: Holder
        if self.keys.public == study.key_holder:
            party = KeyHolder(study, self.keys, state=state)
        else:
            party = site = _LedgerSite(self, book, policy, state, run)
        charge = policy.outline(question)
        try:
            answer = party.receive(message)
        except ProtocolError:  # a reply that fails is this holder's one reply all the same
            self._record(book, party, Entry.of("failed to reply", charge))
            raise

        if isinstance(request, Confirm | Collect):
            event = "confirmed" if isinstance(request, Confirm) else "replied"
            charge.cohort = tuple(sorted(request.contributors))
        elif site.last_error is None:
            event, charge = (UPLOADED, site.charge) if question.is_new else ("uploaded a part", charge)
            book.payloads.update(site.witness)
        else:
            event, self.last_error = f"refused ({code_of(site.last_error, study.refusals)})", site.last_error
        self._record(book, party, Entry.of(event, charge, hashlib.sha256(answer).digest()))
        return answer

    def _record(self, book: LedgerContents, party: Holder, entry: Entry) -> None:
        run = entry.run
        book.add(entry)
        book.states[self.study.hash + run] = party._save_run(run, with_shares=False)
        book.payloads.discard(run + _SHARES)
        if party._has_own_shares(run):
            book.payloads[run + _SHARES] = party._save_run(run, with_shares=True)


class _Witness(msgspec.Struct):
    """An earlier question of the run, and the digest of its answer. Asked again, it shows whether the data changed."""

    question: Question
    answer: bytes


class _Part(Body):
    kind = Kind.STATE
    vectors: list[Payload]


class _LedgerSite(Site):
    """A site for the length of one request, whose policy has the ledger's history."""

    charge: Charge
    _may_borrow = True  # all parts go to disk at once

    def __init__(
        self, owner: Participant, book: LedgerContents, policy: Policy, state: bytes | None, run: bytes
    ) -> None:
        super().__init__(policy.study, owner.keys, state=state)
        self._owner, self._book, self._policy, self._run = owner, book, policy, run
        self._needs_witness = False
        self.witness: dict[bytes, bytes] = {}

    def _source(self, question: Question) -> Source:
        data = self._owner._data()
        if isinstance(data, Data) and data.statistics and not self.study.privacy:
            data = replace(data, arrays=list(data.arrays))
            self._needs_witness = not data.arrays and question.statistic in data.statistics
            if self._needs_witness:
                self._check_witnesses(data, question.run)
        return data

    def _before_release(self, question: Question, charge: Charge) -> None:
        with_whom = quoted(charge.cohort) or f"at least {self.study.min_sites} sites"
        about = ""
        if is_of_tables(self.study) and 0 < len(charge.columns) < len(self.study.holding):
            about = f" on {quoted(charge.columns)}"
        price = f", at ε = {epsilon_of(charge.cost, privacy.delta):.3g}" if (privacy := self.study.privacy) else ""
        if not self._owner._confirm(
            f"{charge.numbers:,} numbers of {charge.statistic!r}{about}, to be summed over {with_whom}{price}"
        ):
            raise InputError("the release was declined", "declined")
        self.charge = charge
        if self._needs_witness:
            name = question.run + _WITNESS + question.statistic.encode()
            self.witness = {name: packed(_Witness(question, charge.answer))}

    def _store_parts(self, parts: dict[bytes, Callable[[], list[Payload]]]) -> None:
        for name in [name for name in self._book.payloads if name.startswith(self._run + _PART)]:
            del self._book.payloads[name]
        for name, part in parts.items():
            self._book.payloads.set_large(self._run + _PART + name, self._mailbox.save(_Part(part())))

    def _stored_part(self, name: bytes) -> list[Payload] | None:
        saved = self._book.payloads.get(self._run + _PART + name)
        return None if saved is None else self._mailbox.restore(saved, _Part).vectors

    def _interrupted_input(self, question: Question) -> bytes | None:
        study, kept = self.study, self._book.payloads
        if not study.privacy or is_of_tables(study) or question.parts > 1:
            return None  # the ledger's history has the noisy answers about tables
        payloads = filter(None, (kept.get(name) for name in kept if name.startswith(self._run)))
        return earlier_uploads.input_of(payloads, study, self.keys, study.backend, question.jobs(study)[0])

    def _check_witnesses(self, data: Data, run: bytes) -> None:
        """Without `arrays` there are no data to compare, so compare what the functions make of them."""

        def answer(question: Question) -> bytes:
            return self._policy.digest_of(Answer(self.study, question, *data.answer(question)))

        kept = self._book.payloads
        for stored in filter(None, (kept.get(name) for name in kept if name.startswith(run + _WITNESS))):
            witness = msgspec.msgpack.decode(stored, type=_Witness)
            if (now := answer(witness.question)) == witness.answer:
                continue
            if now == answer(witness.question):
                raise data_changed()
            warn(
                f"the function for {witness.question.statistic!r} gives other numbers each time, so a change of the "
                "data cannot be noticed; give Data the arrays that it reads"
            )


def _forget_earlier_sums(book: LedgerContents, run: bytes, question: bytes) -> None:
    """Keep the payloads of the latest sum of each of the latest runs."""
    runs = list(dict.fromkeys(name[:RUN_BYTES] for name in reversed(list(book.payloads))))[:_RUNS_KEPT]
    for name in list(book.payloads):
        is_superseded = name.startswith(run + _ANSWER) and not name.startswith(run + _ANSWER + question)
        if is_superseded or name[:RUN_BYTES] not in runs:
            del book.payloads[name]


def _digest(parts: Iterable[Buffer]) -> bytes:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).digest()
