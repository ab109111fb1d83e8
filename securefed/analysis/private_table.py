"""A site's side of an analysis under differential privacy.

Unlike `SiteTable`, it never refuses because of its rows. Such a refusal would reveal something without any noise.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from securefed.analysis.registry import check_version, load_statistic
from securefed.analysis.site_table import check_identifier, checked_coverage
from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.protocol.data import AnswerContext
from securefed.protocol.policy import DataDigests
from securefed.protocol.question import Question
from securefed.tables.cell_contributors import check_holders
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.study import Study
from securefed.tables.table import Table


class PrivateStatistic(Statistic):
    """A sum over rows, to which each site adds its share of the noise.

    `compute` gets all the rows, unclipped and with their missing values. It must never raise because of them. It must
    return exact numbers, such as fractions, because a rounding error would add to the sensitivity.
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


class PrivateTable:
    """Answers private questions from one site's table.

    Attributes:
        latest: The last question's statistic and rows, for the audit.
    """

    def __init__(self, study: Study, site: str, table: Table) -> None:
        self._study, self._site, self.table = study, site, table
        self.latest: tuple[Statistic, Rows] | None = None

    def digests(self, question: Question) -> DataDigests:
        return DataDigests(b"")

    def answer(self, question: Question, context: AnswerContext | None = None) -> tuple[Any, None]:
        statistic = check_version(self._study, load_statistic(question.statistic)).from_params(question.params)
        if not isinstance(statistic, PrivateStatistic):
            raise not_allowed("the statistic is not private")
        coverage = checked_coverage(self._study, question, statistic)
        check_identifier(self.table, question)
        self.latest, zeros = None, statistic.shape(coverage)
        if not coverage.held_by(self._site):
            return zeros, None
        rows = Rows(
            coverage, self._site, self.table, np.ones(len(self.table.values), bool), partial(check_holders, self._study)
        )
        self.latest = statistic, rows
        return statistic.compute(rows), None
