"""The coordinator: it asks, relays and adds, and holds no decryption key."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from securefed.errors import (
    CohortError,
    InputError,
    MessageError,
    ProtocolError,
    RefusalError,
    StudyError,
    out_of_step,
    quoted,
)
from securefed.federation import messages
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.envelopes import Body, Envelope, Kind, Mailbox, Relayed, receipt_for
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import layout_of
from securefed.federation.messages import Ask, Collect, Lost, Payload, Question, Refusal, Reply, Uploaded
from securefed.federation.policy import check_cohort
from securefed.federation.rounds import ROUNDS, Round, State
from securefed.federation.study import VALUES, Study
from securefed.federation.total import Total
from securefed.federation.watching import Finished, tell


class _Sum(msgspec.Struct, array_like=True):
    """A sum under way."""

    question: Question
    question_hash: bytes
    summed: list[bytes] | None = None
    notes: dict[str, list[bytes]] = msgspec.field(default_factory=dict)
    stamps: dict[str, bytes] = msgspec.field(default_factory=dict)
    shares: dict[str, dict[str, Relayed]] = msgspec.field(default_factory=dict)  # [holder][dealer], sealed
    contributors: tuple[str, ...] | None = None  # set when the first round closes
    answered: set[str] = msgspec.field(default_factory=set)  # in the open round
    replies: list[dict[str, Payload]] = msgspec.field(default_factory=list)  # [job][holder], condensed

    def request(self, kind: Kind | None, party: str) -> tuple[Body, list[memoryview]]:
        """Return the party's request of this kind, and the shares that go with it."""
        if kind == Kind.ASK:
            return Ask(self.question), []
        contributors = self.contributors or ()
        shares = [self.shares[party][dealer] for dealer in contributors if dealer != party]
        own_upload = self.stamps.get(party, b"")
        body = Collect(self.question, contributors, self.summed or [], receipt_for(shares), own_upload)
        return body, [share.data for share in shares]


class _State(Body):
    kind = Kind.STATE
    run: bytes
    number: int = 0
    cohort: tuple[str, ...] | None = None
    current: _Sum | None = None

    @property
    def stage(self) -> State:
        if self.current is None:
            return State.IDLE
        return State.UPLOADING if self.current.contributors is None else State.REPLYING


class _Requests(Mapping[str, bytes]):
    """Makes each message when it is read, so that a round's messages are never all in memory."""

    def __init__(self, recipients: Sequence[str], make: Callable[[str], bytes]) -> None:
        self._recipients, self._make = dict.fromkeys(recipients), make

    def __getitem__(self, name: str) -> bytes:
        if name not in self._recipients:
            raise KeyError(name)
        return self._make(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipients)

    def __len__(self) -> int:
        return len(self._recipients)


class Coordinator:
    """Runs one sum at a time:

    requests = coordinator.ask(like)
    while requests:
        for name, message in requests.items():
            coordinator.receive(parties[name].receive(message))
        requests = coordinator.advance()
    coordinator.total
    """

    def __init__(self, study: Study, keys: PrivateKeys, *, state: bytes | None = None) -> None:
        self._mailbox = Mailbox(study, keys)
        if keys.public != study.coordinator or keys.backend_secret:
            raise StudyError(
                f"these are the keys of {keys.name!r}; the coordinator is {study.coordinator.name!r}, "
                "and holds no decryption key"
            )
        self.study, self.keys, self.name = study, keys, keys.name
        self.new_run()
        if state is not None:
            self._state = self._mailbox.restore(state, _State)

    def new_run(self) -> None:
        """Allow other contributors from here on. Two runs on the same data can give a site's input away."""
        self._state = _State(os.urandom(messages.RUN_BYTES))
        self._total: Total | None = None
        self._lost: set[str] = set()

    def ask(
        self,
        like: Any,
        statistic: str = VALUES,
        params: Mapping[str, Any] | None = None,
        weighted: bool = False,
    ) -> Mapping[str, bytes]:
        """Start a sum of inputs shaped `like`, giving up any under way. Return a message for each site."""
        state, params = self._state, messages.plain_params(params or {})
        question = Question(state.run, state.number + 1, str(statistic), params, layout_of(like), bool(weighted))
        state.current = _Sum(question, question.hash(), replies=[{} for _ in question.jobs(self.study)])
        state.number, self._total, self._lost = question.number, None, set()
        return self.requests

    @property
    def waiting_for(self) -> tuple[str, ...]:
        """The parties that have not answered in the open round."""
        answered = self._state.current.answered if self._state.current else set()
        return tuple(name for name in self._round.asked(self.study) if name not in answered)

    @property
    def run(self) -> bytes:
        """The random name that this run's questions share."""
        return self._state.run

    @property
    def question(self) -> Question | None:
        """The question of the sum under way, if there is one."""
        return self._state.current.question if self._state.current else None

    @property
    def requests(self) -> Mapping[str, bytes]:
        """The message for each party that has not answered in the open round."""
        if (current := self._state.current) is None:
            return {}
        contents = {name: current.request(self._round.request, name) for name in self.waiting_for}
        return _Requests(list(contents), lambda name: self._mailbox.write(name, current.question_hash, *contents[name]))

    def receive(self, message: bytes) -> None:
        """Take one answer. After a `MessageError`, the right message can still be delivered."""
        envelope, relayed = self._mailbox.accept(message)
        current, sender = self._state.current, envelope.sender
        if current is None or envelope.question != current.question_hash or sender in current.answered:
            raise MessageError(f"the message from {sender!r} is replayed, or is of another sum", "replayed")
        if envelope.kind not in self._round.answers:
            if any(envelope.kind in other.answers for other in ROUNDS.values()):
                raise MessageError(f"the message from {sender!r} is replayed or late: its round is closed", "replayed")
            raise MessageError(f"an unexpected {envelope.kind.name} came from {sender!r}", "unexpected")
        if sender not in self._round.asked(self.study):
            raise MessageError(f"{sender!r} was not asked", "unexpected")
        if envelope.kind == Kind.UPLOAD:
            self._take_upload(current, envelope, relayed)
        else:
            messages.check_shares(relayed, envelope, [])
            if envelope.kind == Kind.LOST:
                self._take_loss(envelope)
                return
            (self._take_reply if envelope.kind == Kind.REPLY else self._take_refusal)(current, envelope)
        current.answered.add(sender)

    def advance(self) -> Mapping[str, bytes]:
        """Close the round without those who are silent. Return the next messages, or none when done.

        After a `CohortError` the round stays open for late answers.
        """
        if (current := self._state.current) is None:
            raise ProtocolError("no sum is under way; call ask() first")
        {State.UPLOADING: self._close_uploads, State.REPLYING: self._close_replies}[self._state.stage](current)
        return self.advance() if self._state.current and not self.waiting_for else self.requests

    @property
    def total(self) -> Total:
        """The result, once `advance` has returned no messages."""
        if self._total is None:
            raise ProtocolError("there is no total yet; call advance() until it returns no messages")
        return self._total

    def save(self) -> bytes:
        """Return what `state=` needs to go on, sealed to the coordinator's key. A finished total is not kept."""
        return self._mailbox.save(self._state)

    @property
    def _round(self) -> Round:
        return ROUNDS[self._state.stage]

    def _close_uploads(self, current: _Sum) -> None:
        contributors = tuple(site for site in self.study.site_names if site in current.notes)
        check_cohort(self.study, contributors, self._state.cohort)
        self._state.cohort = current.contributors = contributors
        current.answered = set()

    def _close_replies(self, current: _Sum) -> None:
        if len(current.answered) < (needed := self._round.needed(self.study)):
            raise CohortError(
                f"no reply from {quoted(self.waiting_for)}: the sum needs a threshold of {needed} holders and has "
                f"{len(current.answered)}; wait for them, or ask again"
            )
        self._state.current = None
        self._total = self._finish(current, current.contributors or ())
        tell(Finished(self.study, self.keys, current.question, self._total))

    def _take_loss(self, envelope: Envelope) -> None:
        self._mailbox.open(envelope, Lost)
        self._lost.add(envelope.sender)
        if len(set(self._round.asked(self.study)) - self._lost) < self._round.needed(self.study):
            raise out_of_step(f"{quoted(sorted(self._lost))} and the coordinator have different records of this sum")

    def _take_upload(self, current: _Sum, envelope: Envelope, shares: list[Envelope]) -> None:
        site, jobs = envelope.sender, current.question.jobs(self.study)
        messages.check_shares(shares, envelope, [(site, holder) for holder in self.study.holders])
        upload = self._mailbox.open(envelope, Uploaded)
        messages.check_receipt(upload.receipt, envelope, shares)
        messages.check_parts(jobs, site, upload.summands, upload.notes)
        try:
            current.summed = [
                self.study.backend.add(job, current.summed[part] if current.summed else None, upload.summands[part])
                for part, job in enumerate(jobs)
            ]
        except ProtocolError as error:
            raise MessageError(f"the upload of site {site!r} is malformed: {error}") from None
        current.notes[site], current.stamps[site] = upload.notes, envelope.stamp
        for share in shares:
            # A view keeps its whole message alive, summand included, so small shares are copied out.
            kept = share.data if len(share.data) > len(envelope.data) else memoryview(bytes(share.data))
            current.shares.setdefault(share.recipient, {})[site] = Relayed(kept, share.stamp)

    def _take_reply(self, current: _Sum, envelope: Envelope) -> None:
        holder, jobs = envelope.sender, current.question.jobs(self.study)
        replies = self._mailbox.open(envelope, Reply).replies
        messages.check_parts(jobs, holder, replies)
        try:
            current.replies = [
                self.study.backend.condense(job, earlier | {holder: reply})
                for job, earlier, reply in zip(jobs, current.replies, replies, strict=True)
            ]
        except ProtocolError as error:
            raise MessageError(f"the reply of {holder!r} is malformed: {error}") from None
        current.shares.pop(holder, None)

    def _take_refusal(self, current: _Sum, envelope: Envelope) -> None:
        code = self._mailbox.open(envelope, Refusal).code
        # Going on without a site whose data are faulty would hide the fault.
        if code != messages.NO_INPUT:
            self._state.current = None
            raise RefusalError(f"site {envelope.sender!r} refused: {messages.REFUSALS[code]}", code, envelope.sender)

    def _finish(self, current: _Sum, contributors: tuple[str, ...]) -> Total:
        question = current.question
        totals = [
            self.study.backend.finish(
                job,
                summed,
                {site: current.notes[site][part] for site in contributors},
                dict(sorted(current.replies[part].items(), key=lambda reply: self.study.numbers.get(reply[0], 0))),
            )
            for part, (job, summed) in enumerate(zip(question.jobs(self.study), current.summed or [], strict=True))
        ]
        encodings = question.encodings(self.study)
        weight = float(encodings[1].decode(totals[1])[0]) if question.weighted else float(len(contributors))
        if weight <= 0:
            raise InputError("the weights total 0, so there is no mean; give some site a positive weight", "weight")
        released = [Release(f"the sum of the sites' {question.statistic}", len(totals[0]))]
        released += [Release("the sum of their weights", 1)] * question.weighted
        caveats = ["A site with weight 0 counts as a contributor, but hides nothing."] * question.weighted
        disclosure = Disclosure.of(self.study, released, contributors, caveats)
        return Total(contributors, weight, disclosure, totals[0], encodings[0], question.layout)
