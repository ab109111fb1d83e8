"""What a site remembers of its earlier answers from tables, for the disclosure rules that look across questions."""

from collections import Counter
from collections.abc import Iterable, Mapping

from securefed.protocol.data import AnswerContext
from securefed.protocol.history import Charge, History
from securefed.tables.questions import Columns

_SEALED_AS = b"securefed exact numbers"


class TableHistory(History):
    """A history that also indexes what the charges say about tables. Every ledger keeps one."""

    def __init__(self) -> None:
        super().__init__()
        self.largest: dict[tuple[bytes, str], dict[Columns, int]] = {}
        """By study and statistic, and then by choice of columns: the most numbers in any one answer."""
        self.numbers: dict[tuple[bytes, str], Counter[Columns]] = {}
        """By study and statistic, and then by choice of columns: the numbers in all charged answers together."""
        self.table_cohort: dict[str, str] = {}
        """The partner sites and weightings with which the site's table was last summed, in any study."""
        self.exact_numbers: list[bytes] = []
        """A sealed record of the rows behind each unblurred number that the site has sent, in any study."""
        self.groups: dict[str, str] = {}
        """The groups that filters and terms have defined, in any study. See `chosen_groups.EarlierGroups`."""
        self.sides: dict[str, list[int]] = {}
        """The counts of `filter_counts.sides` under which filters were counted exactly, in order."""
        self.noisy_answers: dict[bytes, bytes] = {}
        """The site's sealed answer to each private question, by the question's digest."""

    def add(self, charge: Charge) -> None:
        super().add(charge)
        largest = self.largest.setdefault((charge.study, charge.statistic), {})
        largest[charge.columns] = max(charge.numbers, largest.get(charge.columns, 0))
        numbers = self.numbers.setdefault((charge.study, charge.statistic), Counter())
        numbers[charge.columns] += charge.numbers * charge.sums
        self.table_cohort |= charge.table_cohort
        self.exact_numbers += charge.exact_numbers
        self.groups |= charge.groups
        for side, count in charge.sides.items():
            self.sides.setdefault(side, []).append(count)
        if charge.noisy_answer:
            self.noisy_answers[charge.question] = charge.noisy_answer

    def carry_over(self, earlier_hash: bytes, study_hash: bytes) -> None:
        """Count the numbers that a study released under its earlier hash towards its limits under its present hash."""
        for (released_in, statistic), numbers in list(self.numbers.items()):
            if released_in == earlier_hash:
                present = study_hash, statistic
                self.numbers.setdefault(present, Counter()).update(numbers)
                self.largest[present] = self.largest[earlier_hash, statistic] | self.largest.get(present, {})


def largest_releases(history: History | None, study_hash: bytes, statistic: str) -> Mapping[Columns, int]:
    """Return, for each choice of columns, the most numbers of this statistic that the study has released at once."""
    if history is None:
        return {}
    assert isinstance(history, TableHistory)
    return history.largest.get((study_hash, statistic), {})


class EarlierAnswers:
    """A site's view of its history while it answers one question from its table. Without a ledger it is empty."""

    def __init__(self, context: AnswerContext) -> None:
        self._policy, self._charge = context.policy, context.charge
        history = context.policy.history
        assert history is None or isinstance(history, TableHistory)
        self._history = history

    def cohort(self) -> Mapping[str, str]:
        """Return the partner sites and weightings that must stay as they were, unless the operator allows a change."""
        if self._history is None or self._policy.may_change_cohort:
            return {}
        return self._history.table_cohort

    def exact_numbers(self) -> list[bytes]:
        """Return the record of the rows behind each unblurred number that the site has sent."""
        if self._history is None:
            return []
        return [self._policy.keys.signer.open(record, _SEALED_AS) for record in self._history.exact_numbers]

    def groups(self) -> Mapping[str, str]:
        return self._history.groups if self._history else {}

    def remember_groups(self, groups: Mapping[str, str]) -> None:
        """Add the groups that are new, or are close for the first time, to the present answer's charge."""
        known = self.groups()
        self._charge.groups = {
            text: origin for text, origin in groups.items() if text not in known or (origin and not known[text])
        }

    def sides(self) -> Mapping[str, list[int]]:
        return self._history.sides if self._history else {}

    def remember_sides(self, counts: Mapping[str, int]) -> None:
        known = self.sides()
        self._charge.sides = {side: count for side, count in counts.items() if known.get(side, [])[-1:] != [count]}

    def largest_releases(self, statistic: str) -> Mapping[Columns, int]:
        return largest_releases(self._history, self._policy.study.hash, statistic)

    def equations(self, statistics: Iterable[str]) -> Mapping[Columns, int]:
        """Count the numbers of these statistics that the study has released so far, for each choice of columns.

        Nothing is counted if the present question was answered before, since a repeat adds no equation on the rows.
        """
        released: Counter[Columns] = Counter()
        if self._history is not None and self._charge.question not in self._history.answers:
            for name in statistics:
                released += self._history.numbers.get((self._policy.study.hash, name), Counter())
        return released

    def remember(self, cohort: Mapping[str, str], exact_numbers: Iterable[bytes]) -> None:
        """Add the present answer's cohort and unblurred numbers to its charge, which the ledger will record."""
        if self._history is None:
            return
        known, verifier = self._history.table_cohort, self._policy.keys.public.verifier
        self._charge.table_cohort = {what: sites for what, sites in cohort.items() if known.get(what) != sites}
        self._charge.exact_numbers = tuple(verifier.seal(record, _SEALED_AS) for record in exact_numbers)
