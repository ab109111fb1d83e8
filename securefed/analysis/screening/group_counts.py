"""The sum that comes first if a question has a term or a filter. See `disclosure/chosen_groups.py`."""

from __future__ import annotations

from typing import Any

import msgspec

from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.statistic import Statistic
from securefed.disclosure import chosen_groups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan
from securefed.protocol.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.questions import CHECKS_GROUPS, FLOW
from securefed.tables.rows import Rows

UNFILTERED = FlowCounts(AnalysisPlan(partial_sites=False))


class GroupCounts(Statistic):
    """Noisy counts of the groups that the question's filter and terms define, and what `filter_counts.py` needs.

    It travels under the name of `FlowCounts`, which every study allows, so terms and filters need no new study.
    """

    name = FLOW
    encoding = FlowCounts.encoding
    is_screening = True

    checks_groups: bool = msgspec.field(default=True, name=CHECKS_GROUPS)

    def label(self) -> str:
        return "rough counts of the people in the groups that the filter and the terms define"

    def takes_partial_sites(self) -> bool:
        return True

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        zeros = {"chosen": chosen_groups.zeros(coverage)}
        if of_filter := unfiltered_coverage(coverage):
            zeros["unfiltered"] = UNFILTERED.shape(of_filter)
        return zeros

    def compute(self, rows: Rows) -> dict[str, Any]:
        """A site sends `chosen_groups.count` instead, which also reads the rows that the filter excludes."""
        return self.shape(rows.coverage)

    def read(self, total: Total, coverage: Coverage) -> tuple[chosen_groups.EarlierGroups, PatientFlow | None]:
        """Raise if a group is refused. Otherwise return what to remember, and `FilteredFlow.unfiltered`."""
        groups = chosen_groups.judge(total.value["chosen"], coverage)
        of_filter = unfiltered_coverage(coverage)
        return groups, UNFILTERED.read(total.value["unfiltered"], of_filter) if of_filter else None


def unfiltered_coverage(coverage: Coverage) -> Coverage | None:
    """Return the coverage of all the rows of the filter's columns, if the filter's count might have to be blurred."""
    if not (coverage.row_filter and coverage.study.is_blurred):
        return None
    return Coverage.of(coverage.study, coverage.row_filter.columns, partial_sites=False)
