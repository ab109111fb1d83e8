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
from securefed.disclosure.flow import Flow
from securefed.disclosure.rule import Proposal, Rule, Survey
from securefed.tables.blur import labels_of
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows


class IsolatedPeople(Rule):
    name = "isolated people"

    cleared: list[str]
    """The columns about which exact numbers would isolate no one, or enough people."""

    @classmethod
    def shape(cls, coverage: Coverage, survey: Survey) -> dict[str, Any]:
        if not (coverage.study.is_blurred and survey.exact_columns):
            return {}
        subgroups = coverage.level_count(survey.by) if survey.by else 0
        return {"people": small_counts.zeros(len(survey.exact_columns), 1 + 2 * subgroups)}

    @classmethod
    def count(cls, rows: Rows, survey: Survey, flow: Flow) -> dict[str, Any]:
        counts = cls.shape(rows.coverage, survey)
        most = small_counts.counted_up_to(rows.coverage.study, rows.coverage.study.rules.min_differing)
        for place, name in enumerate(survey.exact_columns):
            people = np.zeros(counts["people"].shape[-1])
            isolated = rows.blur.people_isolated(name)
            people[: len(isolated)] = np.minimum(isolated, most)
            labels = labels_of(name, range(len(people)), cls.name)
            counts["people"][:, place] = small_counts.to_send(rows, people, labels, most)
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, survey: Survey) -> Self:
        if not sums:
            return cls([])
        # Each site finds its own best combination, so the total is too low. Half of the usual limit allows for that.
        least = coverage.study.rules.min_differing // 2
        people = small_counts.read(sums["people"], least)
        is_cleared = ((people == 0) | (people >= least)).all(axis=1)
        return cls([name for name, cleared in zip(survey.exact_columns, is_cleared, strict=True) if cleared])

    def objection(self, proposal: Proposal) -> None:
        return None
