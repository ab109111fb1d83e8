"""The rule of small sites. A site with fewer than `min_rows` rows takes part, and the larger sites hide its patients.

That fails if there is only one larger site, which could subtract its own part from a result and be left with a few
people. So the other sites together must have `min_rows` rows. A study can also have its small sites sit out or
refuse, with the setting `small_sites`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from securefed.disclosure import small_counts
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import option, setting
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows
from securefed.tables.study import Study


class SmallSites(Rule):
    name = "small sites"
    is_always_enforced = is_counted_first = True

    larger_sites: int
    people_at_small_sites: int
    """Up to twice `min_rows`."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        return {"larger sites": 0, "people": small_counts.zeros(1)}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        is_larger = len(rows) >= rows.coverage.study.rules.min_rows
        people, label = np.array([0 if is_larger else len(rows)]), noise_labels("", [None], cls.name)
        return {"larger sites": is_larger, "people": small_counts.to_send(rows, people, label)}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        (people,) = small_counts.read(sums["people"], 2 * coverage.study.rules.min_rows)
        return cls(int(sums["larger sites"]), int(people))

    def objection(self, proposal: Proposal) -> InputError | None:
        study = proposal.coverage.study
        least = study.rules.min_rows
        if self.larger_sites * least + self.people_at_small_sites >= min(study.min_contributors, 2) * least:
            return None
        return InputError(
            f"rule of small sites: beside the largest site, {small_counts.fewer_than(study, least)} people have "
            f"complete rows of {quoted(proposal.coverage.variables)}, so that site could work out their totals; use "
            "columns with fewer missing values, add a site, or lower " + setting("min_rows"),
            "too-few-rows",
        )


def takes_part(study: Study, site: str, rows: int, columns: Sequence[str]) -> bool:
    """Say whether a site with so many complete rows adds them to the sums. Raise if the study has it refuse."""
    rules = study.rules
    if rows >= rules.min_rows or rules.small_sites == "take part":
        return True
    if rules.small_sites == "sit out":
        return False
    raise InputError(
        f"rule of small sites: site {site!r} has fewer than {rules.min_rows} complete rows of {quoted(columns)}; let "
        "it take part with " + option("small_sites", "take-part") + ", or lower " + setting("min_rows"),
        "too-few-rows",
    )
