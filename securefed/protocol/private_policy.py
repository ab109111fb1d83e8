"""What may be released in a private study: whatever its budget covers.

No decision here looks at the data, since a refusal that did would itself be an exact release.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from securefed.arithmetic.integers import Integers
from securefed.errors import InputError
from securefed.option_text import setting
from securefed.privacy.guarantee import PrivacyBudget
from securefed.protocol.answer import Answer, RepeatedAnswer
from securefed.protocol.history import Charge, History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.messages import Question
from securefed.protocol.policy import Basis, Policy
from securefed.protocol.study import Study

_SEALED_AS = b"securefed noisy answer"


class PrivatePolicy(Policy):
    """A question about tables is answered once, and gets those very numbers whenever it is asked again.

    That holds even if the table has changed. New noise would cost more budget, and the old noise on new rows would
    show those rows exactly. Arrays are new for each sum, and each gets new noise.
    """

    def charge(
        self,
        question: Question,
        uploads: int,
        basis: Callable[[], Basis],
        compute: Callable[[], Answer],
        cost_so_far: float = 0,
    ) -> tuple[Charge, Answer]:
        privacy, history, charge = self.study.privacy, self._history, self._outline_with_question(question)
        assert privacy is not None
        if history and (sealed := history.noisy_answers.get(charge.question)):
            return charge, RepeatedAnswer(self.study, question, self._keys.signer.open(sealed, _SEALED_AS))
        charge.sums, charge.cost = 1, question.cost(self.study)
        self._check_budget(history.spent[self.study.hash] if history else uploads)
        if not privacy.allows((spent := history.cost if history else cost_so_far) + charge.cost):
            plan = "; to make several sums, cut the budget into as many " + setting("shares")
            raise InputError(
                f"the privacy budget does not cover this question: {PrivacyBudget.of(privacy, spent)}"
                + ("" if self.study.columns else plan),
                "privacy-budget",
            )
        answer = compute()
        if history and self.study.columns:
            charge.noisy_answer = self._keys.public.verifier.seal(answer.to_bytes(), _SEALED_AS)
        return charge, answer

    def estimate(self, question: Question, total: Iterable[Integers] | None) -> Charge:
        """The cost counts once the total has come, since sites refuse a question that is beyond their budget."""
        charge, history = self._outline_with_question(question), self._history or History()
        if total is not None:
            charge.answer = self.digest_of(total)
            if not (self.study.columns and history.answers.get(charge.question)):
                charge.sums, charge.cost = 1, question.cost(self.study)
        return charge

    def _outline_with_question(self, question: Question) -> Charge:
        charge = self.outline(question)
        charge.question = self.digest(question.content(self.study))
        return charge


def policy_for(study: Study, keys: PrivateKeys, *settings: Any) -> Policy:
    return (PrivatePolicy if study.privacy else Policy)(study, keys, *settings)
