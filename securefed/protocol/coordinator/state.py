"""What the coordinator remembers between two messages: about its run, and about each part of the sum under way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from securefed.errors import MessageError, ProtocolError
from securefed.protocol import messages
from securefed.protocol.envelopes import Body, Envelope, Kind
from securefed.protocol.messages import Evidence, Parcel, Payload, Proof, Uploaded
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy


class PartState(msgspec.Struct, array_like=True):
    """All that the coordinator has received for one part of a sum. Most sums have a single part."""

    question: Question
    summed: list[bytes] | None = None
    """For each job: the sum of the summands that have been uploaded so far."""
    notes: dict[str, list[bytes]] = msgspec.field(default_factory=dict)
    """The notes of each site that has uploaded. The keys are thus the contributors so far."""
    stamps: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The stamp that identifies each site's upload."""
    shares: dict[str, dict[str, memoryview]] = msgspec.field(default_factory=dict)
    """The sealed shares that wait to be relayed, by holder and then by the site that dealt them."""
    contributors: tuple[str, ...] | None = None
    """Set when the coordinator stops taking uploads."""
    answered: set[str] = msgspec.field(default_factory=set)
    """The parties that have answered in the present stage."""
    replies: list[dict[str, Payload]] = msgspec.field(default_factory=list)
    """The holders' replies, by job and then by holder, as far as `Backend.condense` keeps them."""
    asked: tuple[str, ...] = ()
    """The sites that are asked for this part. Empty if all sites are."""
    idle: set[str] = msgspec.field(default_factory=set)
    """The sites that trained on no examples."""
    totals: list[Payload] | None = None
    """The total of each job, once the part is finished."""
    answers: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The random name of each site's answer, which must be the same in every part."""
    proofs: dict[str, Proof] = msgspec.field(default_factory=dict)
    """Each site's proof of its input, if the sites will check this total."""
    question_hash: bytes = b""

    def __post_init__(self) -> None:
        if not self.question_hash:
            self.question_hash = self.question.hash()

    @classmethod
    def start(
        cls, study: BaseStudy, question: Question, asked: tuple[str, ...], answers: Mapping[str, bytes]
    ) -> PartState:
        """Return the state of a part for which nothing has been received yet."""
        return cls(question, replies=[{} for _ in question.encodings(study)], asked=asked, answers=dict(answers))

    def next_part(self, study: BaseStudy) -> PartState:
        """Start the part after this one, for which only this part's contributors are asked."""
        question = msgspec.structs.replace(self.question, part=self.question.part + 1)
        return PartState.start(study, question, self.contributors or (), self.answers)

    def add_summands(self, study: BaseStudy, summands: Sequence[Any]) -> None:
        """Add one site's summands to the running sums. If any summand is malformed, raise and change nothing."""
        jobs, backend = self.question.jobs(study), study.backend
        # A backend may add in place, which cannot be undone. So the later summands are checked before any is added.
        for job, summand in zip(jobs[1:], summands[1:], strict=True):
            backend.add(job, None, summand)
        earlier: Sequence[bytes | None] = self.summed or [None] * len(jobs)
        self.summed = [
            backend.add(job, so_far, summand) for job, so_far, summand in zip(jobs, earlier, summands, strict=True)
        ]

    def keep_upload(self, envelope: Envelope, upload: Uploaded, shares: list[Envelope]) -> None:
        """Keep all of an upload that is needed later, apart from its summands."""
        site = envelope.sender
        self.notes[site] = upload.notes
        self.stamps[site] = envelope.stamp
        self.answers[site] = upload.answer
        if upload.is_idle:
            self.idle.add(site)
        if upload.proof:
            self.proofs[site] = upload.proof
        # A view of a share keeps its whole message in memory. So if the message has summands too, shares are copied.
        has_summands = any(map(len, upload.summands))
        for share in shares:
            sealed = memoryview(bytes(share.data)) if has_summands else share.data
            self.shares.setdefault(share.recipient, {})[site] = sealed

    def add_reply(self, study: BaseStudy, holder: str, replies: list[Payload]) -> None:
        jobs = self.question.jobs(study)
        messages.check_one_per_job(jobs, holder, replies)
        try:
            self.replies = [
                study.backend.condense(job, earlier | {holder: reply})
                for job, earlier, reply in zip(jobs, self.replies, replies, strict=True)
            ]
        except ProtocolError as error:
            raise MessageError(f"the reply of {holder!r} is malformed: {error}") from None
        self.shares.pop(holder, None)

    def finished(self, study: BaseStudy) -> PartState:
        """Have the backend compute the totals, and return a state that keeps them and drops the uploads."""
        totals: list[Payload] = []
        for index, (job, summed) in enumerate(zip(self.question.jobs(study), self.summed or [], strict=True)):
            notes = {site: self.notes[site][index] for site in self.contributors or ()}
            replies = self.replies[index]
            holders = sorted(replies, key=lambda holder: study.numbers.get(holder, 0))
            total = study.backend.finish(job, summed, notes, {holder: replies[holder] for holder in holders})
            totals.append(total.to_buffer())
        return PartState(
            self.question,
            contributors=self.contributors,
            totals=totals,
            proofs=self.proofs,
            question_hash=self.question_hash,
        )


class PreparationState(msgspec.Struct, array_like=True):
    """The present round of a sum's preparation."""

    round: int = 0
    to_deliver: list[Parcel] = msgspec.field(default_factory=list)
    """The parcels of the round before."""
    collected: list[Parcel] = msgspec.field(default_factory=list)
    """The parcels that have been sent in this round so far."""
    from_coordinator: dict[str, bytes] = msgspec.field(default_factory=dict)
    """What the coordinator itself sends in this round, by recipient."""


class CoordinatorState(Body):
    """All that a coordinator saves."""

    kind = Kind.STATE
    run: bytes
    number: int = 0
    """The number of the run's latest question."""
    cohort: tuple[str, ...] | None = None
    """The sites that must contribute to every sum of the run. They are fixed when the first sum goes to the holders."""
    current: PartState | None = None
    """The part for which the coordinator is waiting, or None if no sum is under way."""
    other_parts: dict[int, PartState] = msgspec.field(default_factory=dict)
    """The other parts of a long sum, by number: the finished parts, and the uploaded parts that wait to be opened."""
    may_excuse: bool = False
    """Whether the sum goes on without a site that refuses, rather than ending in an error."""
    excused: dict[str, str] = msgspec.field(default_factory=dict)
    """The refusal code of each site that the sum goes on without."""
    stage: Kind = Kind.ASK
    """The present stage, named by the kind of request that it sends."""
    confirmations: dict[str, bytes] = msgspec.field(default_factory=dict)
    """Each holder's confirmation of the run's cohort."""
    evidence: dict[str, Evidence] = msgspec.field(default_factory=dict)
    """The run's latest totals that the sites may be asked to check, with their proofs, by the totals' names."""
    secrets: dict[str, bytes] = msgspec.field(default_factory=dict)
    """The sites' shared secret, sealed to each site. The coordinator relays it, and cannot read it."""
    preparation: PreparationState = msgspec.field(default_factory=PreparationState)


class SavedPart(Body):
    """One of `CoordinatorState.other_parts`, saved by itself."""

    kind = Kind.STATE
    part: PartState
