"""Decides whether a site may answer a question, given its budget and its earlier answers.

A secure sum hides each input within one total. It does not stop the coordinator from asking twice with a small
change, such as one site fewer or another weight, and subtracting the two totals. The policy refuses such questions.
"""

from __future__ import annotations

import hashlib
import hmac
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from securefed.arithmetic.integers import Buffer, Integers
from securefed.arithmetic.nested import size_of
from securefed.errors import InputError, quoted
from securefed.migrations.ledgers import repeats_interrupted_sum
from securefed.option_text import Advice
from securefed.protocol.answer import Answer
from securefed.protocol.history import Charge, History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.question import Question, packed
from securefed.protocol.refusals import DATA_CHANGED, NEW_EXAMPLES, NO_EXAMPLES, REFUSALS
from securefed.protocol.study import BaseStudy

_log = logging.getLogger("securefed")

ALLOW_ANOTHER = Advice("approve the study with ") + Advice("new_cohort=True", "--new-cohort") + " to allow it"
"""The advice that ends each refusal of another cohort or weight."""


@dataclass(frozen=True)
class DataDigests:
    """Digests of the data behind an answer, by which the policy recognises the same data in a later question."""

    whole: bytes
    is_fixed: bool = True
    """Whether the data must stay the same throughout a run. Offered values need not: they are new for each sum."""
    vectors: tuple[bytes, ...] = ()
    """A digest of each vector in the data, so that a subset of the same data is recognised too."""
    weighted: tuple[bytes, bytes] | None = None
    """For offered values: a digest of the values, and their weight as text."""
    is_update: bool = False
    """Whether the data are a newly trained model. See `data.Update`."""


class Policy:
    """One party's check of each question, and its reckoning of what each answer costs.

    Args:
        history: The earlier answers in the party's ledger. Without a history, only the budget is checked.
        may_change_cohort: Whether the operator allows the same data to be summed among other sites, or with another
            weight.
    """

    def __init__(
        self, study: BaseStudy, keys: PrivateKeys, history: History | None = None, may_change_cohort: bool = False
    ) -> None:
        self.study = study
        self.keys = keys
        self.history = history
        self.may_change_cohort = may_change_cohort

    def charge(
        self,
        question: Question,
        uploads: int,
        digests: Callable[[], DataDigests],
        compute: Callable[[Charge], Answer],
        cost_so_far: float = 0,
    ) -> tuple[Charge, Answer]:
        """Return the charge for a question and the site's answer, or raise to refuse the question.

        Args:
            uploads: How many sums the site has answered. It is used only if there is no history.
            digests, compute: Read the site's data. They are called as late as possible, so that a question that is
                refused in any case costs no work.
            cost_so_far: What the site has spent of a privacy budget. It too is used only if there is no history.
        """
        self.study.check_allows(question.statistic)
        history = self.history
        if history is None:
            self._check_budget(uploads)
            charge = self.outline(question)
            charge.sums = 1
            return charge, compute(charge)

        charge = self._outline_with_digest(question)
        is_paid_for = self._repeats_interrupted_sum(question, charge) and self._has_data_of_interrupted_sum(digests)
        # Sending the same numbers again is free. But if sites may be absent, they could go into a different total.
        free_answers = history.answers.get(charge.question, set()) if charge.cohort else set()
        if not (free_answers or is_paid_for):
            self._check_budget(history.spent[self.study.hash])

        answer = self._check_data_and_compute(charge, digests, compute, history, is_paid_for)
        if charge.answer not in free_answers and not is_paid_for:
            self._check_budget(history.spent[self.study.hash])
            charge.sums = self._price(question)
        return charge, answer

    def check_may_prepare(self, question: Question, uploads: int) -> None:
        """Refuse to begin a sum that could not be paid for, since preparing it already sends messages."""
        self.study.check_allows(question.statistic)
        self._check_budget(uploads if self.history is None else self.history.spent[self.study.hash])

    def estimate(self, question: Question, total: Iterable[Integers] | None) -> Charge:
        """Return the coordinator's estimate of what the sites charged for a question.

        The coordinator calls this twice: without a total when it asks, and again when it has the total. A new question
        is charged at the first call. A repeated question is charged at the second, and only if its total is new, since
        some site's answer must then have been new.
        """
        charge = self._outline_with_digest(question)
        earlier_totals = None
        if self.history and charge.cohort:
            earlier_totals = self.history.answers.get(charge.question)
        if total is None:
            is_charged = earlier_totals is None and not self._repeats_interrupted_sum(question, charge)
        else:
            charge.answer = self.digest_of(total)
            is_charged = bool(earlier_totals and charge.answer not in earlier_totals)
        if is_charged:
            charge.sums = self._price(question)
        return charge

    def outline(self, question: Question) -> Charge:
        """Return a charge that describes the question and costs nothing, as the ledger records even for a refusal."""
        study = self.study
        needs_every_site = study.min_sites == len(study.sites)
        return Charge(
            study=study.hash,
            statistic=question.statistic,
            numbers=size_of(question.layout),
            cohort=tuple(sorted(study.site_names)) if needs_every_site else (),
            run=question.run,
        )

    def check_examples_as_before(self, task: str, has_examples: bool, remembered: Mapping[str, bool]) -> None:
        """Refuse a round of training if the site has lost all its examples, or gained its first, since its last round.

        The totals of the two rounds would then differ by this site's own count of examples and its own update.

        Args:
            remembered: Whether the site had examples in its last round, by task. Used only if there is no history.
        """
        earlier = self.history.had_examples.get(self.study.hash, {}) if self.history else remembered
        if earlier.get(task, has_examples) == has_examples or self.may_change_cohort:
            return
        if not has_examples:
            raise InputError(REFUSALS[NO_EXAMPLES], NO_EXAMPLES)
        # Where sites may be absent, a site that gains examples is no different from one that comes back online.
        if self.study.min_sites == len(self.study.sites):
            raise InputError(REFUSALS[NEW_EXAMPLES], NEW_EXAMPLES)

    def digest(self, *pieces: Buffer) -> bytes:
        """Return a digest under the party's private key, so that a reader of the ledger cannot test a guess."""
        return self._digest(pieces)

    def digest_of(self, vectors: Iterable[Integers]) -> bytes:
        """Return the keyed digest of an answer or a total."""
        return self._digest(vector.to_buffer() for vector in vectors)

    def _digest(self, pieces: Iterable[Buffer]) -> bytes:
        digests = [hashlib.sha256(piece).digest() for piece in pieces]
        return hmac.digest(self.keys.identity, packed(["securefed digest", *digests]), "sha256")[:16]

    def _data_digest(self, digests: DataDigests) -> bytes:
        return hmac.digest(self.keys.identity, b"securefed data" + digests.whole, "sha256")

    def _outline_with_digest(self, question: Question) -> Charge:
        charge = self.outline(question)
        charge.question = self.digest(question.content(self.study))
        return charge

    # The budget

    def _price(self, question: Question) -> int:
        """Return how many of the study's `max_sums` a new answer to this question takes."""
        return 1

    def _check_budget(self, spent: int) -> None:
        if self.study.max_sums is not None and spent >= self.study.max_sums:
            raise InputError(
                f"the study's budget of max_sums={self.study.max_sums} is spent; agree on a new study to ask more",
                "budget",
            )

    def _repeats_interrupted_sum(self, question: Question, charge: Charge) -> bool:
        interrupted = self.history.interrupted if self.history else None
        return interrupted is not None and repeats_interrupted_sum(interrupted, charge, question.is_resumed)

    def _has_data_of_interrupted_sum(self, digests: Callable[[], DataDigests]) -> bool:
        """Say whether the site's data are those that went into the sum which an upgrade interrupted."""
        interrupted = self.history.interrupted if self.history else None
        return interrupted is not None and interrupted.data == self._data_digest(digests())

    # The data

    def _check_data_and_compute(
        self,
        charge: Charge,
        digests: Callable[[], DataDigests],
        compute: Callable[[Charge], Answer],
        history: History,
        is_paid_for: bool,
    ) -> Answer:
        """Compare the data with those of earlier answers, compute the answer, and put their digests in the charge."""
        data = digests()
        if not data.is_update:
            self._record_digests(charge, data)
            if data.is_fixed and history.first_of_run.get(charge.run, charge).data != charge.data:
                raise data_changed()
            if not (self.may_change_cohort or is_paid_for):
                self._check_same_cohort_and_weight(charge, history)
        answer = compute(charge)
        charge.answer = self.digest_of(answer)
        if data.is_update:  # an update has a digest only now that it has been trained
            self._record_update(charge, digests(), history)
        return answer

    def _record_digests(self, charge: Charge, data: DataDigests) -> None:
        charge.data = self._data_digest(data)
        charge.vector_digests = tuple(map(self.digest, data.vectors))
        if data.weighted:
            values, weight = data.weighted
            charge.weighted = self.digest(values), self.digest(values, weight)

    def _check_same_cohort_and_weight(self, charge: Charge, history: History) -> None:
        """Refuse to put the same data into a different total than before, since the two could be subtracted."""
        for data in (charge.data, *charge.vector_digests):
            cohorts = history.cohorts.get((charge.statistic, data))
            if not cohorts:
                continue
            # Only the latest cohort counts: once the operator has approved a change, the new cohort stands.
            cohort, time = next(reversed(cohorts.items()))
            if not cohort or cohort != charge.cohort:
                sites = quoted(cohort) or "whichever sites were present"
                raise InputError(
                    f"{charge.statistic!r} was answered on the same data at {time} with another cohort ({sites}), "
                    "and subtracting the two totals could show a site's input; " + ALLOW_ANOTHER,
                    "other-cohort",
                )
        values, weight = charge.weighted or (b"", b"")
        if history.weights.get(values, weight) != weight:
            raise InputError(
                "the same values were summed before with another weight, and subtracting the two totals could show "
                "them; " + ALLOW_ANOTHER,
                "other-weights",
            )

    def _record_update(self, charge: Charge, data: DataDigests, history: History) -> None:
        """Record a trained model's digest, and warn if the same model may now be averaged with other sites."""
        charge.data = self._data_digest(data)
        earlier_cohorts = history.cohorts.get((charge.statistic, charge.data), {})
        may_have_other_cohort = not charge.cohort or charge.cohort not in earlier_cohorts
        if data.whole and earlier_cohorts and may_have_other_cohort:
            _log.warning(
                "%r sends the same update as before. If the other sites do too and one is missing, the difference of "
                "the two means shows that site's update",
                self.keys.name,
            )


def data_changed() -> InputError:
    return InputError("this site's data have changed since the analysis began; run the analysis again", DATA_CHANGED)
