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
    """A digest of the data behind the answer: for a table, of its complete rows."""
    contents: bytes = b""
    """A digest of a table with all its rows."""
    question: bytes = b""
    """A digest of what was asked, which is the same in every run."""
    answer: bytes = b""
    """A digest of the numbers that were given."""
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
        """By statistic and data: each cohort, and when it was first answered."""
        self.choices: dict[bytes, dict[Columns, None]] = {}
        """By data: each choice of columns, in the order in which they were first answered."""
        self.largest: dict[tuple[bytes, str], dict[Columns, int]] = {}
        """By study and statistic: the most numbers in one answer, for each choice of columns."""

    def add(self, charge: Charge) -> None:
        self.spent[charge.study] += charge.sums
        answers = self.answers.setdefault(charge.question, set())
        if charge.answer:
            answers.add(charge.answer)
        self.first_of_run.setdefault(charge.run, charge)
        self.cohorts.setdefault((charge.statistic, charge.data), {}).setdefault(charge.cohort, charge.time)
        self.choices.setdefault(charge.data, {})[charge.columns] = None
        largest = self.largest.setdefault((charge.study, charge.statistic), {})
        largest[charge.columns] = max(charge.numbers, largest.get(charge.columns, 0))
