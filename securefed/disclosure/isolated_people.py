"""The rule of isolated people: no combination of exact numbers may be about only a few people.

Suppose that one patient lacks both of two laboratory values. Take the events in four models: with neither value, with
each, and with both. Any two of the models differ by many people, yet adding the first and the last and subtracting the
other two leaves only that patient. A subgroup that gains one patient in a large update isolates that patient too.

This rule refuses nothing. It says which columns may have exact numbers, and `exact_numbers.py` blurs the others.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from securefed.disclosure import small_counts
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, ScreeningCount
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows


class IsolatedPeople(ScreeningCount):
    name = "isolated people"

    cleared: list[str]
    """The columns about which exact numbers would isolate no one, or enough people."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        if not (coverage.study.is_blurred and plan.exact_columns):
            return {}
        subgroups = coverage.level_count(plan.by) if plan.by else 0
        return {"people": small_counts.zeros(len(plan.exact_columns), 1 + 2 * subgroups)}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        counts = cls.shape(rows.coverage, plan)
        most = small_counts.counted_up_to(rows.coverage.study, rows.coverage.study.rules.min_differing)
        for place, name in enumerate(plan.exact_columns):
            people = np.zeros(counts["people"].shape[-1])
            isolated = rows.blur.people_isolated(name)
            people[: len(isolated)] = np.minimum(isolated, most)
            labels = noise_labels(name, range(len(people)), cls.name)
            counts["people"][:, place] = small_counts.to_send(rows, people, labels, most)
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        if not sums:
            return cls([])
        # Each site finds its own best combination, so the total is too low. Half of the usual limit allows for that.
        least = coverage.study.rules.min_differing // 2
        people = small_counts.read(sums["people"], least)
        is_cleared = ((people == 0) | (people >= least)).all(axis=1)
        return cls([name for name, cleared in zip(plan.exact_columns, is_cleared, strict=True) if cleared])
