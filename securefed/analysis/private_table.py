"""A site's side of an analysis under differential privacy.

Unlike `SiteTable`, it never refuses because of its rows. Such a refusal would reveal something without any noise.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.site_table import check_identifier, checked_coverage
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags
from securefed.errors import warn
from securefed.option_text import option
from securefed.protocol.data import AnswerContext
from securefed.protocol.policy import DataDigests
from securefed.protocol.question import Question
from securefed.tables.cell_contributors import check_holders
from securefed.tables.question_table import QuestionTable
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.study import Study
from securefed.tables.table import Table


class PrivateStatistic(Statistic):
    """A sum over rows, to which each site adds its share of the noise.

    `compute` gets all the rows, unclipped and with their missing values. It must never raise because of them. It must
    return exact numbers, such as fractions, because a rounding error would add to the sensitivity. It must
    add the rows up with `sum_within_limit`, so that the sensitivity of one row holds for all of a patient's rows.
    """

    encoding = Encoding(2.0**36, 2.0**-22)

    cost: float
    """What the sum takes from the privacy budget: the ρ of zero-concentrated differential privacy."""
    release: str
    """A label of the user's choice. A repeated question gets the same noisy answer, unless this label is new."""

    def __post_init__(self) -> None:
        if not 0 < self.cost < math.inf:
            raise ValueError("a question's privacy cost must be a positive number")

    def sensitivity(self) -> float:
        return 1.0

    def without_noise(self, rows: Rows) -> Any:
        """For the audit: what `compute` would give if it drew no noise of its own."""
        return self.compute(rows)


def sum_within_limit(rows: Rows, sum_of: Callable[[Flags], Any]) -> Any:
    """Add up a statistic so that the weights of one patient's rows come to at most 1.

    With a limit of k rows for each patient, a row has the weight 1 / k, or 1 / m if its patient has m > k rows.

    Args:
        sum_of: Returns the exact sums over the marked rows: numbers or arrays, or lists or dicts of those.
    """
    privacy = rows.coverage.study.privacy
    assert privacy is not None
    divisors = rows.patients.spread(np.maximum(rows.patients.sizes, privacy.most_rows))
    distinct = np.unique(divisors).tolist() or [1]
    return _weighted_sum(
        [sum_of(divisors == divisor) for divisor in distinct], [Fraction(1, each) for each in distinct]
    )


def _weighted_sum(parts: list[Any], weights: list[Fraction]) -> Any:
    first = parts[0]
    if weights == [1]:
        return first
    if isinstance(first, dict):
        return {name: _weighted_sum([part[name] for part in parts], weights) for name in first}
    if isinstance(first, list):
        return [_weighted_sum(list(entries), weights) for entries in zip(*parts, strict=True)]
    return sum(part * weight for part, weight in zip(parts, weights, strict=True))


class PrivateTable:
    """Answers private questions from one site's table.

    Attributes:
        latest: The last question's statistic and rows, for the audit.
    """

    def __init__(self, study: Study, site: str, table: Table) -> None:
        self._study, self._site, self.table = study, site, table
        self.latest: tuple[Statistic, Rows] | None = None
        assert study.privacy is not None
        if table.patients.sizes.max(initial=0) > study.privacy.most_rows:
            warn(
                f"site {site!r}: {table.identifier!r} shows that {len(table.values):,} rows are of "
                f"{len(table.patients):,} patients, and each patient counts as at most "
                + option("rows_per_patient", study.privacy.most_rows)
                + "; if that is the wrong column, name the right one with "
                + option("patient")
            )

    def digests(self, question: Question) -> DataDigests:
        return DataDigests(b"")

    def answer(self, question: Question, context: AnswerContext | None = None) -> tuple[Any, None]:
        statistic = check_version(self._study, load_statistic(question.statistic)).from_params(question.params)
        if not isinstance(statistic, PrivateStatistic):
            raise not_allowed("the statistic is not private")
        coverage = checked_coverage(self._study, question, statistic)
        coverage.schema.check_bounded(coverage.derived)
        check_identifier(self.table, question)
        self.latest, zeros = None, statistic.shape(coverage)
        if not coverage.held_by(self._site):
            return zeros, None
        seen = QuestionTable.of(self.table, coverage, self._site)
        rows = Rows(coverage, self._site, seen.table, seen.is_selected, partial(check_holders, self._study))
        self.latest = statistic, rows
        return statistic.compute(rows), None
