"""A site: the only party that sees data."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import msgspec
import numpy as np

from securefed.backends import Integers, Job
from securefed.errors import InputError, StudyError
from securefed.federation import messages
from securefed.federation.answer import Answer
from securefed.federation.data import Data, Function, Source, Update
from securefed.federation.envelopes import Envelope, Kind, receipt_for
from securefed.federation.history import Charge
from securefed.federation.holder import Holder, Run
from securefed.federation.keys import PrivateKeys
from securefed.federation.messages import Ask, Payload, Question, Refusal, Share, Uploaded
from securefed.federation.private_policy import policy_for
from securefed.federation.study import VALUES, Study
from securefed.federation.watching import Contributed, tell
from securefed.integers import view_of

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

    def _answer(self, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if envelope.kind != Kind.ASK:
            return super()._answer(envelope, relayed)
        question = self._mailbox.open(envelope, Ask).question
        messages.check_question(self.study, question, envelope)
        messages.check_shares(self.study, relayed, envelope, [])
        run = self._state.runs.setdefault(question.run, Run())
        if run.was_asked(question):
            raise self._replayed(question)
        run.asked, run.asked_part, self.last_error = question.number, question.part, None
        try:
            return self._upload(question, envelope.question, run)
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

    def _upload(self, question: Question, question_hash: bytes, run: Run) -> bytes:
        study, jobs = self.study, question.jobs(self.study)
        if question.is_new:
            encoded, label, source = self._first_part(question)
        elif kept := self._kept(question.name_of_part(question.part)):
            label, source = bytes(kept[0]), None
            encoded = [view_of(data, job.length, job.bits) for data, job in zip(kept[1:], jobs, strict=True)]
        else:
            raise InputError("the earlier parts of this sum were not answered here", messages.NO_INPUT)
        is_idle = label.startswith(_IDLE)
        tell(Contributed(self.name, question, encoded, source))
        uploads = [
            study.backend.upload(self._seeded(job, question_hash + bytes([index])), self.name, integers)
            for index, (job, integers) in enumerate(zip(jobs, encoded, strict=True))
        ]
        shares = {holder: [upload.shares.get(holder, b"") for upload in uploads] for holder in study.holders}
        own = [] if study.backend.holders_unmask else shares.pop(self.name, [])
        sealed = [
            self._mailbox.seal(holder, question_hash, Share(held, is_idle))
            for holder, held in shares.items()
            if any(held) or is_idle or study.messages == 1 or study.backend.holders_unmask
        ]
        relayed = [piece for envelope in sealed for piece in envelope.pieces]
        summands, notes = [memoryview(upload.summand) for upload in uploads], [upload.note for upload in uploads]
        body = Uploaded(summands, notes, receipt_for(study, sealed), is_idle, label[-_NAME_BYTES:])
        first = self._mailbox.seal(study.coordinator.name, question_hash, body, relayed)
        run.own_shares, run.upload, run.is_idle = own, question_hash + first.stamp, is_idle
        if question.parts > 1 and question.is_last_part and not study.backend.holders_unmask:
            self._keep({})
        return self._mailbox.bundle([*first.pieces, *relayed])

    def _first_part(self, question: Question) -> tuple[list[Integers], bytes, Source]:
        """Put a new question to the policy, which charges for all its parts at once."""
        source = cache(lambda: self._source(question))
        charge, answer = self._policy.charge(
            question,
            self._state.uploads,
            basis=lambda: source().basis(question),
            compute=lambda: Answer(self.study, question, *source().answer(question, self._policy)),
            cost_so_far=self._state.cost,
        )
        self._release(question, charge)
        self._state.uploads += 1
        self._state.cost += charge.cost
        is_training = self.study.models or (isinstance(source(), Update) and self.study.messages > 1)
        label = (_IDLE if is_training and not answer.weight else b"busy") + os.urandom(_NAME_BYTES)
        if question.parts > 1 and not self._may_borrow:
            answer.detach()

        def stored(part: int) -> list[Payload]:
            return [label, *(vector.to_buffer() for vector in answer.part(part))]

        numbers = range(question.parts) if question.parts > 1 else ()
        self._keep({question.name_of_part(part): partial(stored, part) for part in numbers})
        return answer.take_first_part(), label, source()

    def _seeded(self, job: Job, purpose: bytes) -> Job:
        if self.study.messages == 1:  # its questions have no salt
            return job
        return replace(job, seed_with=lambda other: self._mailbox.pair_key(other).seed(b"mask" + purpose))
