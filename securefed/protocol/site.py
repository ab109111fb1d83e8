"""A site: the only party that sees data."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from securefed.arithmetic.integers import view_of
from securefed.backends import Integers, Job, Upload
from securefed.errors import InputError, MessageError, StudyError
from securefed.protocol import evidence, messages, site_secret
from securefed.protocol.answer import Answer, RepeatedAnswer
from securefed.protocol.data import Data, Function, Source, Update
from securefed.protocol.envelopes import Envelope
from securefed.protocol.history import Charge
from securefed.protocol.holder import Holder, RunProgress
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.messages import Ask, Payload, Question, Refusal, Share, Uploaded
from securefed.protocol.private_policy import policy_for
from securefed.protocol.study import VALUES, Study
from securefed.protocol.watching import Contributed, notify

# Each part of an answer is labelled: by whether the site is idle, and then by a random name for the whole answer.
_IDLE, _NAME_BYTES = b"idle", 16


class Site(Holder):
    """Computes statistics of its own data, and lets out only what the backend makes of them.

    Args:
        statistics: The function for each named statistic. "values" needs none: see `offer`.
        state: What `save` returned.
        prepare: Called once the study allows a question. It may offer values, or raise to refuse.

    Attributes:
        last_error: Why the site refused the last question. The coordinator gets a code alone.
    """

    _may_borrow = False
    """Nothing can change the caller's arrays before their last part is read, so they need no copy."""

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        statistics: Mapping[str, Function] | None = None,
        *,
        state: bytes | None = None,
        prepare: Callable[[Site], None] = lambda site: None,
    ) -> None:
        super().__init__(study, keys, state)
        if keys.public not in study.sites:
            raise StudyError(f"{keys.name!r} is not a site of this study")
        if statistics is not None and not isinstance(statistics, Mapping):
            raise StudyError("statistics must map each name to its function")
        self.statistics = dict(statistics or {})
        self._prepare = prepare
        self._offered: tuple[Any, Any, dict[str, Any] | None] | None = None
        self.last_error: Exception | None = None
        self._policy = policy_for(self.study, keys)
        self._long_answer: dict[bytes, Callable[[], list[Payload]]] = {}
        self._verified: tuple[messages.Evidence, evidence.CheckedTotal] | None = None

    def offer(self, values: Any, weight: Any = None, *, params: Mapping[str, Any] | None = None) -> None:
        """Set the answer to the next question for "values". It is used once, and is not part of the state.

        With `params`, such as {"round": 7}, it answers only a question with those parameters. That keeps an
        offer that was never asked for out of a later sum. Values of over 256 MiB are read part by part, and refused
        if they change before the last.
        """
        self._offered = values, weight, None if params is None else messages.plain_params(params)

    def withdraw(self) -> None:
        """Take back an offer that was not asked for, or let go of a long one."""
        self._offered, self._long_answer, self._state.parts = None, {}, {}

    def save(self) -> bytes:
        parts = self._state.parts | {name: part() for name, part in self._long_answer.items()}
        return self._mailbox.save(msgspec.structs.replace(self._state, parts=parts))

    def _answer(self, request: messages.Request, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if not isinstance(request, Ask):
            return super()._answer(request, envelope, relayed)
        question = request.question
        messages.check_shares(relayed, envelope, [])
        if self.name not in question.asked(self.study) or (question.repeats and not self._schedule.may_start_again):
            raise MessageError(f"the question from {envelope.sender!r} is not for {self.name!r}", "unexpected")
        run = self._state.runs.setdefault(question.run, RunProgress())
        if run.was_asked(question):
            raise self._replayed(question)
        run.asked, run.asked_part, self.last_error = question.number, question.part, None
        try:
            return self._upload(request, envelope, run)
        except Exception as error:  # its text could hold a cell's value, so only a known code leaves
            self.last_error = error
            refusal = Refusal.of(messages.code_of(error))
            return self._mailbox.write(envelope.sender, envelope.question, refusal)

    def _has_replied(self, question: Question) -> None:
        if question.parts > 1 and question.is_last_part:
            self._keep({})

    def _source(self, question: Question) -> Source:
        """Return the data from which to answer."""
        self._prepare(self)
        offered = self._offered
        if question.statistic != VALUES or VALUES in self.statistics or offered is None:
            return Data(self.statistics)
        values, weight, params = offered
        if params not in (None, question.params):
            return Data()
        self._offered = None
        # An offer of None is bad input, and must not pass for having made no offer.
        return Data(values=np.array(None) if values is None else values, weight=weight)

    def _release(self, question: Question, charge: Charge) -> None:
        """Called when the policy has allowed an answer, as the last chance to refuse it."""

    def _keep(self, parts: dict[bytes, Callable[[], list[Payload]]]) -> None:
        """Hold on to the parts of a long answer, in place of any earlier one's."""
        self._long_answer, self._state.parts = parts, {}

    def _kept(self, name: bytes) -> list[Payload] | None:
        return self._long_answer[name]() if name in self._long_answer else self._state.parts.get(name)

    def _interrupted_input(self, question: Question) -> bytes | None:
        """Return the noisy input that went into this sum before an upgrade, if it is known."""
        return None

    def _upload(self, ask: Ask, envelope: Envelope, run: RunProgress) -> bytes:
        study, question, jobs = self.study, ask.question, ask.question.jobs(self.study)
        if question.is_new:
            self._policy.checked_total = self._checked_total(ask)
            encoded, label, source = self._first_part(question, run)
        elif kept := self._kept(question.name_of_part(question.part)):
            label, source = bytes(kept[0]), None
            encoded = [view_of(data, job.length, job.bits) for data, job in zip(kept[1:], jobs, strict=True)]
        else:
            raise InputError("the earlier parts of this sum were not answered here", messages.NO_INPUT)
        notify(Contributed(self.name, question, encoded, source))
        uploads = [
            study.backend.upload(self._seeded(job, envelope.question, index), self.name, integers)
            for index, (job, integers) in enumerate(zip(jobs, encoded, strict=True))
        ]
        body = Uploaded(
            [memoryview(upload.summand) for upload in uploads],
            [upload.note for upload in uploads],
            is_idle=label.startswith(_IDLE),
            answer=label[-_NAME_BYTES:],
        )
        if question.is_checked(study):
            body.proof = evidence.prove(self._mailbox, self._secret_for(question, ask), question, encoded[0])
            if self.name == study.dealer and not evidence.needs_secret(question):
                body.secrets = site_secret.deal(study, self.keys)
        own_shares, sealed_shares = self._deal_shares(uploads, envelope.question, body.is_idle)
        first = self._mailbox.seal(envelope.sender, envelope.question, body, sealed_shares)
        run.own_shares, run.upload, run.is_idle = own_shares, envelope.question + first.stamp, body.is_idle
        if question.parts > 1 and question.is_last_part and not self._schedule.may_start_again:
            self._keep({})
        return b"".join([*first.pieces, *sealed_shares])

    def _deal_shares(self, uploads: list[Upload], question: bytes, is_idle: bool) -> tuple[list[Payload], list[bytes]]:
        """Return the shares that this site keeps, and the pieces of the envelopes that hold the others."""
        shares = {holder: [upload.shares.get(holder, b"") for upload in uploads] for holder in self.study.holders}
        own = shares.pop(self.name, []) if self._schedule.keeps_own_share else []
        pieces: list[bytes] = []
        for holder, held in shares.items():
            # Even an empty share shows its holder that this site contributed, unless the site's own reply does.
            if any(held) or is_idle or not self.study.needs_every_reply:
                pieces += self._mailbox.seal(holder, question, Share(held, is_idle)).pieces
        return own, pieces

    def _secret_for(self, checked: Question, ask: Ask) -> bytes:
        if not evidence.needs_secret(checked):
            return b""
        return site_secret.open_secret(self._mailbox, ask.secret, self.study.dealer)

    def _checked_total(self, ask: Ask) -> evidence.CheckedTotal | None:
        """Return the earlier total on which the question rests. It must be of this run, in which no table changes."""
        if ask.evidence is None or ask.evidence.question.run != ask.question.run:
            return None
        if self._verified is None or self._verified[0] != ask.evidence:
            secret = self._secret_for(ask.evidence.question, ask)
            self._verified = ask.evidence, evidence.verify(self._mailbox, secret, ask.evidence)
        return self._verified[1]

    def _first_part(self, question: Question, run: RunProgress) -> tuple[list[Integers], bytes, Source]:
        """Put a new question to the policy, which charges for all its parts at once."""
        source, state = cache(lambda: self._source(question)), self._state
        is_paid_for = question.is_resumed and run.paid_for == question.number
        uploads = max(state.uploads - 1, 0) if is_paid_for else state.uploads
        answer: Answer
        if is_paid_for and (earlier := self._interrupted_input(question)):
            charge, answer = self._policy.outline(question), RepeatedAnswer(self.study, question, earlier)
        else:
            charge, answer = self._policy.charge(
                question,
                uploads,
                basis=lambda: source().basis(question),
                compute=lambda: Answer(self.study, question, *source().answer(question, self._policy)),
                cost_so_far=state.cost,
            )
        is_training = self.study.models or isinstance(source(), Update)
        if is_training:
            task = str(question.params.get("task", ""))
            charge.has_examples = {task: bool(answer.weight)}
            self._policy.check_examples_as_before(task, bool(answer.weight), state.had_examples)
        self._release(question, charge)
        state.uploads, state.cost = uploads + 1, state.cost + charge.cost
        state.had_examples |= charge.has_examples
        label = (_IDLE if is_training and not answer.weight else b"busy") + os.urandom(_NAME_BYTES)
        if question.parts > 1 and not self._may_borrow:
            answer.detach()

        def stored(part: int) -> list[Payload]:
            return [label, *(vector.to_buffer() for vector in answer.part(part))]

        numbers = range(question.parts) if question.parts > 1 else ()
        self._keep({question.name_of_part(part): partial(stored, part) for part in numbers})
        return answer.take_first_part(), label, source()

    def _seeded(self, job: Job, question: bytes, job_number: int) -> Job:
        purpose = b"mask" + self.study.hash + question + bytes([job_number])
        return replace(job, seed_with=lambda other: self._mailbox.pair_key(other).digest(purpose))
