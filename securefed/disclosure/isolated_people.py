"""Finds the columns for which a new exact number, combined with earlier ones, would be about only a few people.

The attack. Suppose that one patient lacks both of two laboratory values. Take the count of events in four models: with
neither value as a covariate, with each, and with both. Any two of the models differ by many people. Yet adding the
first count and the last, and subtracting the other two, leaves only that patient. A subgroup that gains one patient in
a large update isolates that patient too.

The check. Each site estimates how many of its people are left by the best combination of its earlier sets of rows. A
column is cleared for exact numbers if the total is 0, or at least half of `min_differing`.

This is not a `Rule`, since it refuses nothing. `exact_numbers.py` sends a blurred number for a column that is not
cleared. The check relies on the sites' ledgers, so it knows nothing of numbers that a lost ledger recorded.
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
    """Counts the people whom a new exact number would single out, and lists the columns for which that is safe."""

    name = "isolated people"

    cleared: list[str]
    """The columns about which exact numbers would isolate no one, or enough people to hide each other."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        if not (coverage.study.is_blurred and plan.exact_columns):
            return {}
        # One count for all the rows, and two for each subgroup. See `ExactNumbers.people_isolated`.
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
