"""How a party with a ledger charges for questions about tables, where that differs from sums of arrays."""

from collections.abc import Callable, Iterable

from securefed.arithmetic.integers import Integers
from securefed.disclosure.table_history import TableHistory
from securefed.protocol.answer import Answer, RepeatedAnswer
from securefed.protocol.history import Charge, History
from securefed.protocol.keys import PrivateKeys
from securefed.protocol.policy import DataDigests, Policy
from securefed.protocol.private_policy import PrivatePolicy, policy_for
from securefed.protocol.question import Question
from securefed.protocol.study import BaseStudy
from securefed.tables.questions import CHECKS_GROUPS, OPENING_STATISTICS, columns_of, filter_of, with_filter
from securefed.tables.study import Study, is_of_tables

_SEALED_AS = b"securefed noisy answer"


class TablePolicy(Policy):
    """The policy of a study of tables that is exact or blurred."""

    study: Study

    def outline(self, question: Question) -> Charge:
        return _with_columns(super().outline(question), question, self.study, self.keys.name)

    def _price(self, question: Question) -> int:
        """The opening sums are free, so an analysis that the disclosure rules refuse costs no budget.

        But there is no end to the terms and filters that could be tried, so the check of their groups is charged.
        """
        if question.statistic in OPENING_STATISTICS and CHECKS_GROUPS not in question.params:
            return 0
        return 1

    def _check_same_cohort_and_weight(self, charge: Charge, history: History) -> None:
        """Leave this check to the rule of one cohort in `cohorts.py`, which holds even after the table has changed."""

    def _has_data_of_interrupted_sum(self, digests: Callable[[], DataDigests]) -> bool:
        """Assume so. The earlier release digested tables in another way, so the two cannot be compared."""
        return True


class PrivateTablePolicy(PrivatePolicy):
    """Answers each private question once, and sends those very numbers, free of charge, whenever it is asked again.

    That holds even if the table has changed. New noise would cost more budget. And if the old noise were added to the
    new table's statistic, the difference of the two answers would show the changed rows exactly.
    """

    study: Study
    history: TableHistory

    def outline(self, question: Question) -> Charge:
        return _with_columns(super().outline(question), question, self.study, self.keys.name)

    def charge(
        self,
        question: Question,
        uploads: int,
        digests: Callable[[], DataDigests],
        compute: Callable[[Charge], Answer],
        cost_so_far: float = 0,
    ) -> tuple[Charge, Answer]:
        free_charge = self._outline_with_digest(question)
        if sealed := self.history.noisy_answers.get(free_charge.question):
            return free_charge, RepeatedAnswer(self.study, question, self.keys.signer.open(sealed, _SEALED_AS))
        charge, answer = super().charge(question, uploads, digests, compute, cost_so_far)
        charge.noisy_answer = self.keys.public.verifier.seal(answer.to_bytes(), _SEALED_AS)
        return charge, answer

    def estimate(self, question: Question, total: Iterable[Integers] | None) -> Charge:
        charge = super().estimate(question, total)
        if self.history.answers.get(charge.question):
            charge.sums = charge.cost = 0
        return charge


def ledger_policy(
    study: BaseStudy, keys: PrivateKeys, history: TableHistory, may_change_cohort: bool = False
) -> Policy:
    """Return the policy for a party that keeps a ledger, in a study of tables or of arrays."""
    if not is_of_tables(study):
        return policy_for(study, keys, history, may_change_cohort)
    kind = PrivateTablePolicy if study.privacy else TablePolicy
    return kind(study, keys, history, may_change_cohort)


def _with_columns(charge: Charge, question: Question, study: Study, party: str) -> Charge:
    """Add the question's columns to a charge. Also add to its cohort each of the party's columns that some site lacks.

    Such a column is summed over fewer sites than the others, and so has a cohort of its own.
    """
    charge.columns = with_filter(columns_of(question), filter_of(question))
    if study.link:
        return charge  # every linked column is at one site, and is analysed with all the sites' columns
    partly_held = []
    for name in study.columns.get(party, ()):
        sites = tuple(sorted(study.holding[name]))
        if sites != charge.cohort:
            partly_held.append(f"{name} at {' + '.join(sites)}")
    charge.cohort += tuple(sorted(partly_held))
    return charge
