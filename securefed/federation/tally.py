"""The coordinator's record of one sum, or of one part of a long one: what has come in, and what it adds up to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from securefed.errors import InputError, MessageError, ProtocolError
from securefed.federation import messages
from securefed.federation.disclosure import Disclosure, Release
from securefed.federation.envelopes import Body, Envelope, Kind, Relayed, receipt_for
from securefed.federation.layout import size_of
from securefed.federation.messages import Ask, Collect, Payload, Question, Uploaded
from securefed.federation.study import Study
from securefed.federation.total import Total
from securefed.integers import view_of
from securefed.privacy.guarantee import Guarantee


class Tally(msgspec.Struct, array_like=True):
    question: Question
    question_hash: bytes
    summed: list[bytes] | None = None
    notes: dict[str, list[bytes]] = msgspec.field(default_factory=dict)
    stamps: dict[str, bytes] = msgspec.field(default_factory=dict)
    shares: dict[str, dict[str, Relayed]] = msgspec.field(default_factory=dict)  # [holder][dealer], sealed
    contributors: tuple[str, ...] | None = None  # set when the first round closes
    answered: set[str] = msgspec.field(default_factory=set)  # in the open round
    replies: list[dict[str, Payload]] = msgspec.field(default_factory=list)  # [job][holder], condensed
    asked: tuple[str, ...] = ()  # the sites, if not all
    idle: set[str] = msgspec.field(default_factory=set)
    totals: list[Payload] | None = None  # [job], once the holders have replied
    answers: dict[str, bytes] = msgspec.field(default_factory=dict)  # the name of each site's, from its first part on

    @classmethod
    def of(cls, study: Study, question: Question, asked: tuple[str, ...], earlier: Tally | None = None) -> Tally:
        replies: list[dict[str, Payload]] = [{} for _ in question.encodings(study)]
        return cls(
            question, question.hash(), replies=replies, asked=asked, answers=dict(earlier.answers if earlier else {})
        )

    def request(self, study: Study, kind: Kind | None, party: str) -> tuple[Body, list[memoryview]]:
        """Return the party's request of this kind, and the shares that go with it."""
        if kind == Kind.ASK:
            return Ask(self.question), []
        contributors, held, summed = self.contributors or (), self.shares.get(party, {}), self.summed or []
        shares = [held[dealer] for dealer in contributors if dealer in held]
        summed = [b""] * len(summed) if study.backend.holders_unmask else summed
        body = Collect(self.question, contributors, summed, receipt_for(study, shares), self.stamps.get(party, b""))
        return body, [share.data for share in shares]

    def add_upload(self, study: Study, envelope: Envelope, upload: Uploaded, shares: list[Envelope]) -> None:
        site, jobs = envelope.sender, self.question.jobs(study)
        messages.check_receipt(study, upload.receipt, envelope, shares)
        messages.check_parts(jobs, site, upload.summands, upload.notes)
        summands: Any = upload.summands if study.backend.holders_unmask else list(map(bytes, upload.summands))
        try:
            if study.backend.holders_unmask:  # it may add in place, so all are checked before any is added
                for job, summand in zip(jobs, summands, strict=True):
                    study.backend.add(job, None, summand)
            self.summed = [
                study.backend.add(job, self.summed[index] if self.summed else None, summands[index])
                for index, job in enumerate(jobs)
            ]
        except ProtocolError as error:
            raise MessageError(f"the upload of site {site!r} is malformed: {error}") from None
        self.notes[site], self.stamps[site] = upload.notes, envelope.stamp
        self.answers[site] = upload.answer
        if upload.is_idle:
            self.idle.add(site)
        # A view keeps its whole message alive, so beside a long summand the shares are copied out.
        is_long = any(map(len, upload.summands))
        for share in shares:
            kept = memoryview(bytes(share.data)) if is_long else share.data
            self.shares.setdefault(share.recipient, {})[site] = Relayed(kept, share.stamp if share.digest else b"")

    def add_reply(self, study: Study, holder: str, replies: list[Payload]) -> None:
        messages.check_parts(jobs := self.question.jobs(study), holder, replies)
        try:
            self.replies = [
                study.backend.condense(job, earlier | {holder: reply})
                for job, earlier, reply in zip(jobs, self.replies, replies, strict=True)
            ]
        except ProtocolError as error:
            raise MessageError(f"the reply of {holder!r} is malformed: {error}") from None
        self.shares.pop(holder, None)

    def finished(self, study: Study) -> Tally:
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
        return Tally(self.question, self.question_hash, contributors=self.contributors, totals=buffers)


def total_of(study: Study, parts: Sequence[Tally]) -> Total:
    """Put the finished parts of a question together."""
    question, contributors = parts[0].question, parts[0].contributors or ()
    by_part = [
        [
            view_of(data, job.length, job.bits)
            for job, data in zip(part.question.jobs(study), part.totals or [], strict=True)
        ]
        for part in parts
    ]
    by_job, weight = list(zip(*by_part, strict=True)), float(len(contributors))
    if question.weighted:
        weight = float(question.encodings(study)[1].decode(by_job.pop(1)[0])[0])
    if weight <= 0:
        raise InputError("the weights total 0, so there is no mean; give some site a positive weight", "weight")
    released = [Release(f"the sum of the sites' {question.statistic}", size_of(question.layout))]
    released += [Release("the sum of their weights", 1)] * question.weighted
    caveats = ["A site with weight 0 counts as a contributor, but hides nothing."] * (
        question.weighted and not study.models
    )
    guarantee, noise_std = None, 0.0
    if study.privacy and (mechanism := question.mechanism(study)):
        guarantee, noise_std = Guarantee.of(study.privacy, mechanism.cost), mechanism.noise_std(len(contributors))
    disclosure = Disclosure.of(study, released, contributors, caveats, privacy=guarantee)
    vectors = list(zip(question.vectors(study), by_job, strict=True))
    return Total(contributors, weight, disclosure, vectors, question.layout, question.marks.constants, noise_std)
