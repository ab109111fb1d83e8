"""What a party remembers of the sums in which it took part. A ledger stores it, and the policy consults it."""

from collections import Counter
from datetime import UTC, datetime

import msgspec

Columns = tuple[str, ...]


class Charge(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one answer cost, and what later decisions need to know of it. The digests are keyed by the party's key."""

    study: bytes
    sums: int = 0
    """Taken from the budget: 1, or 0 for numbers that were released before."""
    statistic: str = ""
    numbers: int = 0
    columns: Columns = ()
    """The columns that the question named."""
    cohort: tuple[str, ...] = ()
    """Who it was summed with; empty where the study leaves that open. Then any column that fewer sites hold."""
    run: bytes = b""
    data: bytes = b""
    """A digest of the data behind the answer."""
    question: bytes = b""
    """A digest of what was asked, which is the same in every run."""
    answer: bytes = b""
    """A digest of the numbers that were given."""
    table_cohort: dict[str, str] = {}
    """For a table: what is new or has changed among the sites and weightings with which it is summed."""
    exact_numbers: tuple[bytes, ...] = ()
    """For a blurred table: a record of the rows behind each new exact number, sealed to the site."""
    weighted: tuple[bytes, bytes] | None = None
    """For offered values: a digest of them, and one of their weight."""
    parts: tuple[bytes, ...] = ()
    """For data that are no table: a digest of each column."""
    cost: float = 0
    """Taken from the privacy budget."""
    noisy_answer: bytes = b""
    """In a private study of tables: the numbers that were given, sealed to the site."""
    has_examples: dict[str, bool] = {}
    """In a round of training or evaluation, by the name of that task."""
    was_interrupted: bool = False
    """Its sum may have been under way at an upgrade, and is then asked again."""
    time: str = msgspec.field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


class History:
    """Charges, indexed so that no decision takes longer as they pile up."""

    def __init__(self) -> None:
        self.spent: Counter[bytes] = Counter()
        """The sums that are spent, by study."""
        self.answers: dict[bytes, set[bytes]] = {}
        """The digests of the answers that were given, by question."""
        self.first_of_run: dict[bytes, Charge] = {}
        self.cohorts: dict[tuple[str, bytes], dict[tuple[str, ...], str]] = {}
        """By statistic and data: each cohort and when it was first answered, with the latest used last."""
        self.largest: dict[tuple[bytes, str], dict[Columns, int]] = {}
        """By study and statistic: the most numbers in one answer, for each choice of columns."""
        self.numbers: dict[tuple[bytes, str], Counter[Columns]] = {}
        """By study and statistic: the numbers in all answers together, for each choice of columns."""
        self.weights: dict[bytes, bytes] = {}
        """The digest of the latest weight, by that of the values."""
        self.table_cohort: dict[str, str] = {}
        self.exact_numbers: list[bytes] = []
        """Both as in `Charge`, over all studies."""
        self.cost = 0.0
        """Of all private answers. A new study does not bring a new budget."""
        self.noisy_answers: dict[bytes, bytes] = {}
        self.first_asked: dict[bytes, Charge] = {}
        """Both by question."""
        self.had_examples: dict[bytes, dict[str, bool]] = {}
        """By study, and then by task: whether the site had any in its latest round."""
        self.interrupted: Charge | None = None
        """The sum that an upgrade may have interrupted, until its statistic is summed again."""

    def add(self, charge: Charge) -> None:
        self.spent[charge.study] += charge.sums
        self.cost += charge.cost
        self.first_asked.setdefault(charge.question, charge)
        if charge.noisy_answer:
            self.noisy_answers[charge.question] = charge.noisy_answer
        answers = self.answers.setdefault(charge.question, set())
        if charge.answer:
            answers.add(charge.answer)
        self.had_examples.setdefault(charge.study, {}).update(charge.has_examples)
        if charge.was_interrupted:
            self.interrupted = charge
        elif self.interrupted and self.interrupted.statistic == charge.statistic:
            self.interrupted = None
        self.first_of_run.setdefault(charge.run, charge)
        for data in (charge.data, *charge.parts):
            known = self.cohorts.setdefault((charge.statistic, data), {})
            known[charge.cohort] = known.pop(charge.cohort, charge.time)
        if charge.weighted:
            self.weights[charge.weighted[0]] = charge.weighted[1]
        self.table_cohort |= charge.table_cohort
        self.exact_numbers += charge.exact_numbers
        self.numbers.setdefault((charge.study, charge.statistic), Counter())[charge.columns] += (
            charge.numbers * charge.sums
        )
        largest = self.largest.setdefault((charge.study, charge.statistic), {})
        largest[charge.columns] = max(charge.numbers, largest.get(charge.columns, 0))

    def carry_over(self, earlier: bytes, study: bytes) -> None:
        """Count the numbers that an earlier form of a study released towards the limits of its present form."""
        for (of, statistic), numbers in list(self.numbers.items()):
            if of == earlier:
                self.numbers.setdefault((study, statistic), Counter()).update(numbers)
                self.largest[study, statistic] = self.largest[of, statistic] | self.largest.get((study, statistic), {})
