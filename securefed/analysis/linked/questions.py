"""The parameters of the four questions about linked tables, and the shape of the answer to the first."""

from __future__ import annotations

from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from securefed.analysis.linked.own_columns import Findings
from securefed.analysis.linked.plan import MomentPlan, Opening
from securefed.analysis.screening.needs import Range
from securefed.protocol.question import Question
from securefed.tables.coverage import Coverage
from securefed.tables.questions import Columns
from securefed.tables.rows import not_allowed

Asked = TypeVar("Asked")


class Matching(msgspec.Struct, frozen=True):
    ranges: Columns
    """The columns whose `Range` is wanted."""

    def zeros(self, coverage: Coverage) -> dict[str, Any]:
        """Each site fills in its own columns, and the first site also the counts. So the sum merely gathers them."""
        return {
            "at each site": np.zeros(len(coverage.study.sites)),
            "counts": np.zeros(3),
            "findings": np.zeros((len(coverage.variables), len(Findings._fields))),
            "is selective": np.zeros(len(coverage.variables)),
            "has level": np.zeros(len(coverage.levels)),
            "ranges": np.zeros((len(self.ranges), len(Range._fields))),
        }


class Multiplying(msgspec.Struct, frozen=True):
    plan: MomentPlan
    flags: list[int]
    """The factors that have two values. The answer opens their counts, and no other moment."""


class Moments(msgspec.Struct, frozen=True):
    opening: Opening


class Combining(msgspec.Struct, frozen=True):
    count: Annotated[int, msgspec.Meta(ge=1)]
    digest: bytes
    """A keyed digest of the coefficients, by which the coordinator recognises the question when it resumes."""


def parameters(question: Question, kind: type[Asked]) -> Asked:
    try:
        return msgspec.convert(question.params, kind)
    except msgspec.ValidationError as error:
        raise not_allowed(str(error)) from None
