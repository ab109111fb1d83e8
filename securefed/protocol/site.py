"""A site: the only party that sees data. This file has its upload, and `holder.py` the stages that follow."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
import numpy as np

from securefed.arithmetic.integers import view_of
from securefed.backends import Integers, Job, Upload
from securefed.errors import CopyError, InputError, MessageError, StudyError
from securefed.protocol import evidence, messages, preparation, site_secret
from securefed.protocol.answer import Answer, RepeatedAnswer
from securefed.protocol.data import AnswerContext, Data, Function, Source, Update
from securefed.protocol.envelopes import Envelope
from securefed.protocol.evidence import CheckedTotal
from securefed.protocol.history import Charge
from securefed.protocol.holder import Holder, RunProgress
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.messages import Ask, Payload, Share, Uploaded
from securefed.protocol.private_policy import policy_for
from securefed.protocol.question import Question, plain_params
from securefed.protocol.refusals import NO_INPUT
from securefed.protocol.study import VALUES, BaseStudy
from securefed.protocol.watching import Contributed, notify

# An answer's label is one of these two words, followed by a random name. An idle site trained on no examples.
_IDLE, _BUSY = b"idle", b"busy"
_NAME_BYTES = 16

StoredParts = dict[bytes, Callable[[], list[Payload]]]
"""By `Question.name_of_part`: a function that returns the answer's label, and then the part's vector for each job."""


class _Offer(NamedTuple):
    values: Any
    weight: Any
    params: dict[str, Any] | None


class _Part(NamedTuple):
    """One part of an answer, before the backend protects it."""

    vectors: list[Integers]
    label: bytes
    source: Source | None
    """The data from which the part was just computed, or None if it was stored earlier."""


class Site(Holder):
    """A party that computes statistics of its own data, and sends them only as the backend has protected them.

    Args:
        statistics: The function for each named statistic. The statistic "values" needs none: see `offer`.
        state: What `save` returned.
        prepare: Called for each question that the study allows. It may offer values, or raise to refuse.

    Attributes:
        last_error: Why the site refused the last question. The coordinator gets only the error's code.
    """

    _may_borrow = False
    """Set this if nothing can change the caller's arrays before their last part is read. They are then not copied."""

    def __init__(
        self,
        study: BaseStudy,
        keys: PrivateKeys,
        statistics: Mapping[str, Function] | None = None,
        *,
        state: bytes | None = None,
        prepare: Callable[[Site], None] = lambda site: None,
    ) -> None:
        super().__init__(study, keys, state)
        if keys.public not in study.sites:
            raise StudyError(f"{keys.name!r} is not a site of this study; give Site the keys of one of the sites")
        if statistics is not None and not isinstance(statistics, Mapping):
            raise StudyError("statistics must be a dict that maps each statistic's name to its function")
        self.statistics = dict(statistics or {})
        self._prepare = prepare
        self._offer: _Offer | None = None
        self._policy = policy_for(self.study, keys)
        self._process = os.getpid()
        self._long_answer: StoredParts = {}
        self._last_evidence: messages.Evidence | None = None
        self._last_checked_total: CheckedTotal | None = None

    def offer(self, values: Any, weight: Any = None, *, params: Mapping[str, Any] | None = None) -> None:
        """Set the answer to the next question for "values". An offer is used once, and `save` does not keep it.

        With `params`, such as {"round": 7}, the offer answers only a question with those parameters. That keeps an
        unused offer out of a later sum. Values of over 256 MiB are not copied: they are read part by part, and the
        site refuses if they change before the last part.
        """
        self._offer = _Offer(values, weight, None if params is None else plain_params(params))

    def withdraw(self) -> None:
        """Take back an offer that was not asked for, and free the stored parts of a long answer."""
        self._offer = None
        self._long_answer = {}
        self._state.parts = {}

    def save(self) -> bytes:
        parts = self._state.parts | {name: make_part() for name, make_part in self._long_answer.items()}
        return self._mailbox.save(msgspec.structs.replace(self._state, parts=parts))

    # From a question to an upload

    def _answer(self, request: messages.Request, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if not isinstance(request, Ask):
            return super()._answer(request, envelope, relayed)
        if self.study.privacy and os.getpid() != self._process:
            raise CopyError(
                "the privacy budget belongs to the process that made this aggregator, session or site, and a forked "
                "process would spend it a second time; make every private sum in the first process"
            )
        run = self._admit(request.question, envelope, relayed)
        return self._answer_or_refuse(envelope, lambda: self._upload(request, envelope, run))

    def _admit(self, question: Question, envelope: Envelope, relayed: list[Envelope]) -> RunProgress:
        """Reject a question that is not for this site or that it has seen before. Otherwise mark it as seen."""
        messages.check_shares(relayed, envelope, [])
        if self.name not in question.asked(self.study) or (question.repeats and not self._may_be_asked_again):
            raise MessageError(
                f"the question from {envelope.sender!r} is not for {self.name!r}: this site is not among those that it "
                "asks, or may not be asked a second time",
                "unexpected",
            )
        run = self._state.runs.setdefault(question.run, RunProgress())
        if run.was_asked(question):
            raise self._replayed(question)
        run.asked, run.asked_part = question.number, question.part
        return run

    def _upload(self, ask: Ask, envelope: Envelope, run: RunProgress) -> bytes:
        """Return the message with this site's protected input for the coordinator, and its shares for the holders."""
        study, question = self.study, ask.question
        jobs = question.jobs(study)
        part = self._first_part(ask, run) if question.is_new else self._later_part(question, jobs)
        notify(Contributed(self.name, question, part.vectors, part.source))

        uploads = [
            study.backend.upload(self._seeded(job, envelope.question, number), self.name, vector)
            for number, (job, vector) in enumerate(zip(jobs, part.vectors, strict=True))
        ]
        body = Uploaded(
            [memoryview(upload.summand) for upload in uploads],
            [upload.note for upload in uploads],
            is_idle=part.label.startswith(_IDLE),
            answer=part.label[-_NAME_BYTES:],
        )
        if question.is_checked(study):
            self._add_proof(body, ask, part.vectors[0])
        own_shares, sealed_shares = self._deal_shares(uploads, envelope.question, body.is_idle)
        sealed_upload = self._mailbox.seal(envelope.sender, envelope.question, body, sealed_shares)

        run.own_shares = own_shares
        run.upload = envelope.question + sealed_upload.stamp
        run.is_idle = body.is_idle
        if question.parts > 1 and question.is_last_part and not self._may_be_asked_again:
            self._store_parts({})
        return b"".join([*sealed_upload.pieces, *sealed_shares])

    def _first_part(self, ask: Ask, run: RunProgress) -> _Part:
        """Answer a new question. The whole answer is checked and charged now, and its later parts are stored."""
        question, state = ask.question, self._state
        checked_total = self._checked_total(ask)
        source = cache(lambda: self._source(question))  # the data are loaded only if the policy gets that far

        # A sum that an upgrade interrupted was counted when it was first asked.
        is_paid_for = question.is_resumed and run.paid_for == question.number
        uploads = max(state.uploads - 1, 0) if is_paid_for else state.uploads
        earlier_input = self._interrupted_input(question) if is_paid_for else None
        answer: Answer
        if earlier_input:
            charge, answer = self._policy.outline(question), RepeatedAnswer(self.study, question, earlier_input)
        else:
            charge, answer = self._put_to_policy(question, source, checked_total, uploads)

        is_training = self.study.models or isinstance(source(), Update)
        if is_training:
            self._check_examples(question, charge, has_examples=bool(answer.weight))
        self._before_release(question, charge)
        state.uploads = uploads + 1
        state.cost += charge.cost
        state.had_examples |= charge.has_examples

        is_idle = is_training and not answer.weight
        label = (_IDLE if is_idle else _BUSY) + os.urandom(_NAME_BYTES)
        self._store_answer(question, answer, label)
        return _Part(answer.take_first_part(), label, source())

    def _put_to_policy(
        self, question: Question, source: Callable[[], Source], checked_total: CheckedTotal | None, uploads: int
    ) -> tuple[Charge, Answer]:
        def compute(charge: Charge) -> Answer:
            context = AnswerContext(self._policy, charge, checked_total, self._progress(question.run).workspace)
            values, weight = source().answer(question, context)
            return Answer(self.study, question, values, weight)

        return self._policy.charge(
            question, uploads, lambda: source().digests(question), compute, cost_so_far=self._state.cost
        )

    def _check_examples(self, question: Question, charge: Charge, has_examples: bool) -> None:
        task = str(question.params.get("task", ""))
        charge.has_examples = {task: has_examples}
        self._policy.check_examples_as_before(task, has_examples, self._state.had_examples)

    def _seeded(self, job: Job, question_hash: bytes, job_number: int) -> Job:
        """Give the backend a mask seed for each other site. The seeds serve only this study, question and job."""
        purpose = b"mask" + self.study.hash + question_hash + bytes([job_number])
        return replace(job, seed_with=lambda other: self._mailbox.pair_key(other).digest(purpose))

    def _deal_shares(
        self, uploads: list[Upload], question_hash: bytes, is_idle: bool
    ) -> tuple[list[Payload], list[bytes]]:
        """Return the shares that this site keeps, and the pieces of the envelopes that hold the other holders'."""
        shares = {holder: [upload.shares.get(holder, b"") for upload in uploads] for holder in self.study.holders}
        own_shares = shares.pop(self.name, []) if self.study.sites_keep_own_share else []
        pieces: list[bytes] = []
        for holder, held in shares.items():
            # Even an empty share proves to its holder that this site contributed. That proof is needless only if the
            # sum needs this site's own reply anyway.
            if any(held) or is_idle or not self.study.needs_every_reply:
                pieces += self._mailbox.seal(holder, question_hash, Share(held, is_idle)).pieces
        return own_shares, pieces

    # Totals that the sites check

    def _add_proof(self, body: Uploaded, ask: Ask, values: Integers) -> None:
        study, question = self.study, ask.question
        body.proof = evidence.prove(self._mailbox, self._secret_for(question, ask), question, values)
        if self.name == study.secret_giver and not evidence.needs_secret(study, question):
            body.secrets = site_secret.deal(study, self.keys)

    def _checked_total(self, ask: Ask) -> CheckedTotal | None:
        """Verify and return the earlier total on which the question depends, if the request has evidence for one.

        Evidence from another run is ignored, since the sites' data are known to be unchanged only within a run.
        """
        if ask.evidence is None or ask.evidence.question.run != ask.question.run:
            return None
        if ask.evidence != self._last_evidence:
            secret = self._secret_for(ask.evidence.question, ask)
            self._last_checked_total = evidence.verify(self._mailbox, secret, ask.evidence)
            self._last_evidence = ask.evidence
        return self._last_checked_total

    def _secret_for(self, proved_question: Question, ask: Ask) -> bytes:
        if not evidence.needs_secret(self.study, proved_question):
            return b""
        return site_secret.open_secret(self._mailbox, ask.secret, self.study.secret_giver)

    # Long answers, which are sent in parts

    @property
    def _may_be_asked_again(self) -> bool:
        """Whether a dropout can make the coordinator ask for all parts again. They are then kept to the end."""
        return self.study.uploads_all_parts_first

    def _store_answer(self, question: Question, answer: Answer, label: bytes) -> None:
        """Store the parts of a long answer in place of any earlier answer's. An answer of one part stores nothing."""
        if question.parts == 1:
            self._store_parts({})
            return
        if not self._may_borrow:
            answer.detach()

        def make_part(number: int) -> list[Payload]:
            return [label, *(vector.to_buffer() for vector in answer.part(number))]

        numbers = range(question.parts)
        self._store_parts({question.name_of_part(number): partial(make_part, number) for number in numbers})

    def _later_part(self, question: Question, jobs: list[Job]) -> _Part:
        stored = self._stored_part(question.name_of_part(question.part))
        if not stored:
            raise InputError(
                "a later part of a long sum was asked for, but this site has no stored answer to its first part; "
                "ask for the whole sum again",
                NO_INPUT,
            )
        label, *payloads = stored
        vectors = [view_of(payload, job.length, job.bits) for payload, job in zip(payloads, jobs, strict=True)]
        return _Part(vectors, bytes(label), None)

    def _after_reply(self, question: Question) -> None:
        if question.parts > 1 and question.is_last_part:
            self._store_parts({})

    # What a subclass may override, such as the site that keeps a ledger

    def _source(self, question: Question) -> Source:
        """Return the data from which to answer the question."""
        self._prepare(self)
        offer = self._offer
        if question.statistic != VALUES or VALUES in self.statistics or offer is None:
            return Data(self.statistics)
        if offer.params not in (None, question.params):
            return Data()
        self._offer = None
        # An offer of None must be refused as bad input. Left as None, it would look as if no offer had been made.
        values = np.array(None) if offer.values is None else offer.values
        return Data(values=values, weight=offer.weight)

    def _preparer(self, question: Question) -> preparation.Preparer:
        return preparation.as_preparer(self._source(question))

    def _before_preparing(self, question: Question) -> None:
        self._policy.check_may_prepare(question, self._state.uploads)

    def _before_release(self, question: Question, charge: Charge) -> None:
        """Called once the policy has allowed an answer. Raising here is the last chance to refuse it."""

    def _store_parts(self, parts: StoredParts) -> None:
        """Keep these parts of a long answer, and forget any that were kept before."""
        self._long_answer = parts
        self._state.parts = {}

    def _stored_part(self, name: bytes) -> list[Payload] | None:
        if name in self._long_answer:
            return self._long_answer[name]()
        return self._state.parts.get(name)

    def _interrupted_input(self, question: Question) -> bytes | None:
        """Return the noisy input that the site sent for this sum before an upgrade, if that input is still known."""
        return None
