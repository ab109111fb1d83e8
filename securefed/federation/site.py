"""A site: the only party that sees data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

from securefed.backends import Integers, Job
from securefed.encoding import Encoding, exact
from securefed.errors import InputError, StudyError
from securefed.federation import messages
from securefed.federation.envelopes import Envelope, Kind, receipt_for
from securefed.federation.holder import Holder, Run
from securefed.federation.keys import PrivateKeys
from securefed.federation.layout import ArrayLayout, flatten
from securefed.federation.messages import Ask, Question, Refusal, Share, Uploaded
from securefed.federation.study import VALUES, Study

Statistic = Callable[[Mapping[str, Any]], Any]
"""Computes a site's arrays from the question's public parameters."""


class Site(Holder):
    """Computes statistics of its own data, and lets out only what the backend makes of them.

    Args:
        statistics: The function for each named statistic. "values" needs none: see `offer`.
        state: What `save` returned.
        prepare: Called once a question has passed every check. It may offer values, or raise to refuse.

    Attributes:
        last_error: Why the site refused the last question. The coordinator gets a code alone.
    """

    def __init__(
        self,
        study: Study,
        keys: PrivateKeys,
        statistics: Mapping[str, Statistic] | None = None,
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
        self._on_input: Callable[[list[Integers]], None] = lambda integers: None  # for the audit

    def offer(self, values: Any, weight: Any = None, *, params: Mapping[str, Any] | None = None) -> None:
        """Set the answer to the next question for "values". It is used once, and is not part of the state.

        With `params`, such as {"round": 7}, it answers only a question with those parameters. That keeps an
        offer that was never asked for out of a later sum.
        """
        self._offered = values, weight, None if params is None else messages.plain_params(params)

    def withdraw(self) -> None:
        """Take back an offer that was not asked for."""
        self._offered = None

    def _answer(self, envelope: Envelope, relayed: list[Envelope]) -> bytes:
        if envelope.kind != Kind.ASK:
            return super()._answer(envelope, relayed)
        question = self._mailbox.open(envelope, Ask).question
        messages.check_question(question, envelope)
        messages.check_shares(relayed, envelope, [])
        run = self._state.runs.setdefault(question.run, Run())
        if question.number <= max(run.asked, run.replied):
            raise self._replayed(question)
        run.asked, self.last_error = question.number, None
        try:
            return self._upload(question, envelope.question, run)
        except Exception as error:  # its text could hold a cell's value, so only a known code leaves
            self.last_error = error
            refusal = Refusal.of(messages.code_of(error))
            return self._mailbox.write(envelope.sender, envelope.question, refusal)

    def _upload(self, question: Question, question_hash: bytes, run: Run) -> bytes:
        jobs = question.jobs(self.study)
        if self.study.max_sums is not None and self._state.uploads >= self.study.max_sums:
            raise InputError(f"the study's budget of max_sums={self.study.max_sums} is spent", "budget")
        self._prepare(self)
        self._on_input(encoded := self._encode(question, jobs))
        uploads = [
            self.study.backend.upload(job, self.name, integers) for job, integers in zip(jobs, encoded, strict=True)
        ]
        shares = {holder: [upload.shares.get(holder, b"") for upload in uploads] for holder in self.study.holders}
        own = shares.pop(self.name, [])
        sealed = [self._mailbox.seal(holder, question_hash, Share(parts)) for holder, parts in shares.items()]
        body = Uploaded([up.summand for up in uploads], [up.note for up in uploads], receipt_for(sealed))
        first = self._mailbox.seal(self.study.coordinator.name, question_hash, body)
        run.own_shares, run.upload = own, question_hash + first.stamp
        self._state.uploads += 1
        return self._mailbox.bundle([piece for envelope in (first, *sealed) for piece in envelope.pieces])

    def _encode(self, question: Question, jobs: list[Job]) -> list[Integers]:
        values, weight = self._input(question)
        if question.weighted != (weight is not None):
            raise InputError("a weight must be offered if, and only if, the sum is weighted", "weight")
        encodings, arrays = question.encodings(self.study), list(flatten(values, question.layout))
        if not question.weighted:
            return [encodings[0].encode(arrays, jobs[0].bits)]
        weight = _exact_weight(weight, encodings[1])
        steps = Integers.from_ints([round(weight / encodings[1].step)], jobs[1].bits)
        return [encodings[0].encode(arrays, jobs[0].bits, weight), steps]

    def _input(self, question: Question) -> tuple[Any, Any]:
        if question.statistic in self.statistics:
            return self.statistics[question.statistic](question.params), None
        if question.statistic != VALUES:
            raise InputError(f"it has no function for the statistic {question.statistic!r}", "failed")
        if self._offered is None or self._offered[2] not in (None, question.params):
            raise InputError("no values were offered for this question", messages.NO_INPUT)
        (values, weight, _), self._offered = self._offered, None
        return values, weight


def _exact_weight(weight: Any, encoding: Encoding) -> Fraction:
    try:
        (array,) = flatten(weight, ArrayLayout(()))
        number = exact(array[()])
    except InputError:
        raise InputError("the weight must be one finite number, not NaN, infinity or text", "weight") from None
    if number < 0:
        raise InputError("the weight is negative; weights must be 0 or more", "weight")
    # From this size on, the grid holds every float64 exactly.
    least = encoding.step * 2**52
    if number and not least <= number <= encoding.bound:
        raise InputError(
            f"the weight is outside the bounds {float(least):.2g} to {encoding.bound:.2g}; rescale it",
            "weight",
        )
    return number
