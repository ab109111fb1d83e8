"""What a party remembers of its earlier sums. A ledger stores this history, and the policy consults it."""

from collections import Counter
from datetime import UTC, datetime

import msgspec


class Charge(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The record of one answer: what it cost, and what later decisions need to know about it.

    All digests of data are keyed with the party's private key, so a reader of the ledger cannot test a guess at them.
    Five fields are filled in and read only by `disclosure/table_policy.py` and `disclosure/table_history.py`.
    """

    study: bytes
    sums: int = 0
    """What the answer took from the budget of `max_sums`: 1, or 0 if it was free or repeated an earlier answer."""
    statistic: str = ""
    numbers: int = 0
    """How many numbers the answer holds."""
    columns: tuple[str, ...] = ()
    """For a table: the columns that the question named."""
    cohort: tuple[str, ...] = ()
    """The sites with which the answer is summed. Empty if sites may be absent, so that they are not known yet."""
    run: bytes = b""
    data: bytes = b""
    """A digest of the data behind the answer."""
    question: bytes = b""
    """A digest of what was asked, which is the same in every run."""
    answer: bytes = b""
    """A digest of the numbers that were sent."""
    table_cohort: dict[str, str] = {}
    """For a table: the partner sites and weightings of this answer that are new, or differ from earlier answers'."""
    exact_numbers: tuple[bytes, ...] = ()
    """For a table: a record of the rows behind each new unblurred number, sealed so that only the site can read it."""
    groups: dict[str, str] = {}
    """For a table: the groups of rows that this answer's question was the first to define."""
    sides: dict[str, int] = {}
    """For a table: the padded count of rows on each side of the question's comparisons, where that count is new."""
    weighted: tuple[bytes, bytes] | None = None
    """For offered values: a digest of the values, and a digest of the values together with their weight."""
    vector_digests: tuple[bytes, ...] = msgspec.field(default=(), name="parts")
    """A digest of each vector in the data, by which a subset of the same data is recognised."""
    cost: float = 0
    """What the answer took from the privacy budget."""
    noisy_answer: bytes = b""
    """The noisy numbers themselves, sealed to the site, if the site must send them again when it is asked again."""
    has_examples: dict[str, bool] = {}
    """In training: whether the site had any examples, under the name of the task, such as training or evaluation."""
    was_interrupted: bool = False
    """Whether the sum may have been under way when securefed was upgraded. Such a sum is asked again."""
    time: str = msgspec.field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))


class History:
    """A party's charges, indexed so that a decision takes no longer as they pile up."""

    def __init__(self) -> None:
        self.spent: Counter[bytes] = Counter()
        """How many sums are spent, by the study's hash."""
        self.cost = 0.0
        """The privacy cost of all answers in all studies. A new study does not bring a new privacy budget."""
        self.answers: dict[bytes, set[bytes]] = {}
        """The digests of the answers that were sent, by the question's digest."""
        self.first_asked: dict[bytes, Charge] = {}
        """The first charge for each question, by the question's digest."""
        self.first_of_run: dict[bytes, Charge] = {}
        self.cohorts: dict[tuple[str, bytes], dict[tuple[str, ...], str]] = {}
        """By statistic and digest of data: each cohort, with the time of its first use. The latest used comes last."""
        self.weights: dict[bytes, bytes] = {}
        """By the digest of offered values: the digest of the weight with which they were last summed."""
        self.had_examples: dict[bytes, dict[str, bool]] = {}
        """By study and then by task: whether the site had any examples in its latest round."""
        self.interrupted: Charge | None = None
        """The sum that an upgrade may have interrupted. It is forgotten once its statistic is summed again."""

    def add(self, charge: Charge) -> None:
        self.spent[charge.study] += charge.sums
        self.cost += charge.cost
        answers = self.answers.setdefault(charge.question, set())
        if charge.answer:
            answers.add(charge.answer)
        self.first_asked.setdefault(charge.question, charge)
        self.first_of_run.setdefault(charge.run, charge)
        for data in (charge.data, *charge.vector_digests):
            cohorts = self.cohorts.setdefault((charge.statistic, data), {})
            cohorts[charge.cohort] = cohorts.pop(charge.cohort, charge.time)  # moves the cohort to the end
        if charge.weighted:
            values, weight = charge.weighted
            self.weights[values] = weight
        self.had_examples.setdefault(charge.study, {}).update(charge.has_examples)
        if charge.was_interrupted:
            self.interrupted = charge
        elif self.interrupted and self.interrupted.statistic == charge.statistic:
            self.interrupted = None
