"""The policy of a differentially private study: a site answers whatever its privacy budget covers.

No decision here looks at the data. A refusal that depended on the data would reveal something without any noise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from securefed.arithmetic.integers import Integers
from securefed.errors import InputError
from securefed.option_text import Advice, setting
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.answer import Answer
from securefed.protocol.history import Charge, History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.policy import DataDigests, Policy
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy


class PrivatePolicy(Policy):
    """Charges every answer to the privacy budget. Each sum is taken to have new inputs, and so gets new noise."""

    def charge(
        self,
        question: Question,
        uploads: int,
        digests: Callable[[], DataDigests],
        compute: Callable[[Charge], Answer],
        cost_so_far: float = 0,
    ) -> tuple[Charge, Answer]:
        charge, history = self._outline_with_digest(question), self.history
        charge.sums = 1
        charge.cost = question.cost(self.study)
        self._check_budget(history.spent[self.study.hash] if history else uploads)
        self._check_privacy_budget(history.cost if history else cost_so_far, charge.cost)
        return charge, compute(charge)

    def estimate(self, question: Question, total: Iterable[Integers] | None) -> Charge:
        """Count the cost only once the total has come, since the sites refuse a question beyond their budget."""
        charge = self._outline_with_digest(question)
        if total is not None:
            charge.answer = self.digest_of(total)
            charge.sums = 1
            charge.cost = question.cost(self.study)
        return charge

    def _check_privacy_budget(self, spent: float, cost: float) -> None:
        privacy = self.study.privacy
        assert privacy is not None
        if privacy.allows(spent + cost):
            return
        message = Advice(f"the privacy budget does not cover this question: {PrivacyBudget.of(privacy, spent)}")
        if not self.study.questions_state_cost:
            message += "; to make several sums, set " + setting("shares") + " to their number"
        raise InputError(message, "privacy-budget")


def policy_for(
    study: BaseStudy, keys: PrivateKeys, history: History | None = None, may_change_cohort: bool = False
) -> Policy:
    """Return the private policy if the study is private, and otherwise the ordinary policy."""
    kind = PrivatePolicy if study.privacy else Policy
    return kind(study, keys, history, may_change_cohort)
