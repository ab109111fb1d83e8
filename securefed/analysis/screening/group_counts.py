"""The sum that comes first if a question has a term or a filter. See `chosen_groups.py` and `filter_counts.py`."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from securefed.analysis.screening.patient_flow import FlowCounts, Selection
from securefed.analysis.statistic import Statistic
from securefed.disclosure import chosen_groups, filter_counts
from securefed.disclosure.chosen_groups import EarlierGroups
from securefed.disclosure.exact_numbers import ExactNumbers
from securefed.disclosure.patient_flow import CheckedGroups
from securefed.disclosure.rule import AnalysisPlan
from securefed.disclosure.table_secret import TableSecret
from securefed.protocol.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.question_table import QuestionTable
from securefed.tables.questions import CHECKS_GROUPS, FLOW, Columns
from securefed.tables.rows import Rows

_UNFILTERED = FlowCounts(AnalysisPlan())


class GroupCounts(Statistic):
    """Noisy counts of the groups that the question's filter and terms define, and counts of the rows before the filter.

    It travels under the name of `FlowCounts`, which every study allows, so terms and filters need no new study.
    """

    name = FLOW
    encoding = FlowCounts.encoding
    is_screening = True

    checks_groups: bool = msgspec.field(default=True, name=CHECKS_GROUPS)
    complete_in: Columns | None = None
    """As in the `AnalysisPlan` that follows."""

    def label(self) -> str:
        return "rough counts of the people in the groups that the filter and the terms define"

    def columns(self) -> Columns:
        return self.complete_in or ()

    def takes_partial_sites(self) -> bool:
        return True

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        zeros: dict[str, Any] = {"chosen": chosen_groups.zeros(coverage)}
        if coverage.row_filter and (whole := filter_counts.whole_coverage(coverage)):
            zeros["moved"] = np.zeros(2 * len(coverage.row_filter.comparisons))
            zeros |= {"unfiltered": _UNFILTERED.shape(whole), "missing": np.zeros((2, len(whole.variables)))}
        return zeros

    def compute(self, rows: Rows) -> dict[str, Any]:
        """A site sends `chosen_groups.count` and `before_filter` instead, which also read the excluded rows."""
        return self.shape(rows.coverage)

    def before_filter(self, whole: Rows, secret: TableSecret, exact_numbers: ExactNumbers) -> dict[str, Any]:
        everyone = Selection(
            QuestionTable(secret.table, whole.used, ~whole.used), whole.used, dropped=int((~whole.used).sum())
        )
        unfiltered = _UNFILTERED.of_site(whole, everyone, secret, exact_numbers)
        return {"unfiltered": unfiltered, "missing": filter_counts.count_missing(secret.table, whole)}

    def read(self, total: Total, coverage: Coverage) -> tuple[EarlierGroups, CheckedGroups]:
        """Raise if a group is refused. Otherwise return what the sites must remember, and what later sums carry."""
        sums = total.value
        verdict = chosen_groups.judge(sums["chosen"], coverage)
        whole = filter_counts.whole_coverage(coverage)
        if whole is None:
            return verdict.groups, CheckedGroups(verdict.is_close)
        unfiltered = _UNFILTERED.read(sums["unfiltered"], whole)
        return verdict.groups, filter_counts.checked(coverage, verdict, unfiltered, sums["missing"], sums["moved"])
