"""The sum that comes first if a question has a term or a filter. See `disclosure/chosen_groups.py`."""

from __future__ import annotations

from typing import Any

import msgspec

from securefed.analysis.screening.patient_flow import FlowCounts
from securefed.analysis.statistic import Statistic
from securefed.disclosure import chosen_groups
from securefed.tables.coverage import Coverage
from securefed.tables.questions import CHECKS_GROUPS, FLOW
from securefed.tables.rows import Rows


class GroupCounts(Statistic):
    """Noisy counts of the groups that the question's filter and terms define.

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
        return chosen_groups.zeros(coverage)

    def compute(self, rows: Rows) -> dict[str, Any]:
        """A site sends `chosen_groups.count` instead, which also reads the rows that the filter excludes."""
        return self.shape(rows.coverage)
