"""What the coordinator keeps: of its run, and of each part of the sum under way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from securefed.errors import MessageError, ProtocolError
from securefed.protocol import messages
from securefed.protocol.envelopes import Body, Envelope, Kind
from securefed.protocol.messages import Evidence, Payload, Proof, Uploaded
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy


class Tally(msgspec.Struct, array_like=True):
    """One sum, or one part of a long one: what has come in, and what it adds up to."""

    question: Question
    summed: list[bytes] | None = None
    notes: dict[str, list[bytes]] = msgspec.field(default_factory=dict)
    stamps: dict[str, bytes] = msgspec.field(default_factory=dict)
    shares: dict[str, dict[str, memoryview]] = msgspec.field(default_factory=dict)
    """Sealed, by holder and then by dealer."""
    contributors: tuple[str, ...] | None = None
    """Set when the uploads close."""
    answered: set[str] = msgspec.field(default_factory=set)
    """In the present stage."""
    replies: list[dict[str, Payload]] = msgspec.field(default_factory=list)
    """Condensed, by job and then by holder."""
    asked: tuple[str, ...] = ()
    """The sites, if not all are."""
    idle: set[str] = msgspec.field(default_factory=set)
    totals: list[Payload] | None = None
    """By job, once the holders have replied."""
    answers: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The name of each site's answer, from its first part on."""
    proofs: dict[str, Proof] = msgspec.field(default_factory=dict)
    """By site, if the sites will check this total."""
    question_hash: bytes = b""

    def __post_init__(self) -> None:
        self.question_hash = self.question_hash or self.question.hash()

    @classmethod
    def of(cls, study: BaseStudy, question: Question, asked: tuple[str, ...], answers: Mapping[str, bytes]) -> Tally:
        return cls(question, replies=[{} for _ in question.encodings(study)], asked=asked, answers=dict(answers))

    def next_part(self, study: BaseStudy) -> Tally:
        question = msgspec.structs.replace(self.question, part=self.question.part + 1)
        return Tally.of(study, question, self.contributors or (), self.answers)

    def add_summands(self, study: BaseStudy, summands: Sequence[Any]) -> None:
        jobs, backend = self.question.jobs(study), study.backend
        # A backend may add in place, so the later summands are checked before the first is added.
        for job, summand in zip(jobs[1:], summands[1:], strict=True):
            backend.add(job, None, summand)
        earlier: Sequence[bytes | None] = self.summed or [None] * len(jobs)
        self.summed = [backend.add(*arguments) for arguments in zip(jobs, earlier, summands, strict=True)]

    def keep_upload(self, envelope: Envelope, upload: Uploaded, shares: list[Envelope]) -> None:
        site = envelope.sender
        self.notes[site], self.stamps[site], self.answers[site] = upload.notes, envelope.stamp, upload.answer
        if upload.is_idle:
            self.idle.add(site)
        if upload.proof:
            self.proofs[site] = upload.proof
        # A view keeps its whole message alive, so beside a long summand the shares are copied out.
        is_long = any(map(len, upload.summands))
        for share in shares:
            self.shares.setdefault(share.recipient, {})[site] = memoryview(bytes(share.data)) if is_long else share.data

    def add_reply(self, study: BaseStudy, holder: str, replies: list[Payload]) -> None:
        messages.check_one_per_job(jobs := self.question.jobs(study), holder, replies)
        try:
            self.replies = [
                study.backend.condense(job, earlier | {holder: reply})
                for job, earlier, reply in zip(jobs, self.replies, replies, strict=True)
            ]
        except ProtocolError as error:
            raise MessageError(f"the reply of {holder!r} is malformed: {error}") from None
        self.shares.pop(holder, None)

    def finished(self, study: BaseStudy) -> Tally:
        """Return a tally that holds only the totals."""
        totals = [
            study.backend.finish(
                job,
                summed,
                {site: self.notes[site][index] for site in self.contributors or ()},
                dict(sorted(self.replies[index].items(), key=lambda reply: study.numbers.get(reply[0], 0))),
            )
            for index, (job, summed) in enumerate(zip(self.question.jobs(study), self.summed or [], strict=True))
        ]
        buffers: list[Payload] = [total.to_buffer() for total in totals]
        return Tally(
            self.question,
            contributors=self.contributors,
            totals=buffers,
            proofs=self.proofs,
            question_hash=self.question_hash,
        )


class CoordinatorState(Body):
    kind = Kind.STATE
    run: bytes
    number: int = 0
    cohort: tuple[str, ...] | None = None
    """The contributors to every sum of the run, from when the first is opened."""
    current: Tally | None = None
    shelf: dict[int, Tally] = msgspec.field(default_factory=dict)
    """The other parts of a long sum: those that are finished, and those that wait to be opened."""
    excuses: bool = False
    excused: dict[str, str] = msgspec.field(default_factory=dict)
    stage: Kind = Kind.ASK
    """Named by the kind of its requests."""
    confirmations: dict[str, bytes] = msgspec.field(default_factory=dict)
    """Of the run's cohort, by holder."""
    evidence: dict[str, Evidence] = msgspec.field(default_factory=dict)
    """The run's latest totals that sites check, by their names."""
    secrets: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The sites' shared secret, sealed to each."""


class ShelvedPart(Body):
    kind = Kind.STATE
    tally: Tally
