"""A site: the only party that sees data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from securefed.backends import Integers
from securefed.errors import StudyError
from securefed.federation import messages
from securefed.federation.data import Data, Function, Source, encode
from securefed.federation.envelopes import Envelope, Kind, receipt_for
from securefed.federation.history import Charge
from securefed.federation.holder import Holder, Run
from securefed.federation.keys import PrivateKeys
from securefed.federation.messages import Ask, Question, Refusal, Share, Uploaded
from securefed.federation.policy import Policy
from securefed.federation.study import VALUES, Study
from securefed.federation.watching import Contributed, tell


class Site(Holder):
    """Computes statistics of its own data, and lets out only what the backend makes of them.

    Args:
        statistics: The function for each named statistic. "values" needs none: see `offer`.
        state: What `save` returned.
        prepare: Called once the study allows a question. It may offer values, or raise to refuse.

    Attributes:
        last_error: Why the site refused the last question. The coordinator gets a code alone.
    """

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
        self._policy = Policy(study, keys)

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

    def _release(self, question: Question, charge: Charge, answer: list[Integers]) -> None:
        """Called when the policy has allowed an answer, as the last chance to refuse it."""

    def _upload(self, question: Question, question_hash: bytes, run: Run) -> bytes:
        source = cache(lambda: self._source(question))
        charge, encoded = self._policy.charge(
            question,
            self._state.uploads,
            basis=lambda: source().basis(question),
            compute=lambda: encode(self.study, question, *source().answer(question, self._policy)),
        )
        self._release(question, charge, encoded)
        tell(Contributed(self.name, question, encoded, source()))
        jobs = question.jobs(self.study)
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
