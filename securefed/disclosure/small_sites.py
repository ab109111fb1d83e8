"""The rule of small sites: the largest site must not be able to work out the totals of a few people elsewhere.

The attack. A site with fewer than `min_rows` patients takes part, and the larger sites hide them. But if there is
only one larger site, that site can subtract its own rows from a result. What is left describes a few people.

The check. All sites but the largest must together have at least `min_rows` patients with a complete row. A study can
also keep its small sites out of the sums, or have them refuse, with the setting `small_sites`.

What it does not stop. Several large sites that collude can still subtract all their rows.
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
    """Refuses a sum if all sites but the largest have too few patients between them."""

    name = title = "small sites"
    code = "too-few-rows"
    is_always_enforced = True
    is_counted_first = True

    larger_sites: int
    """How many sites have at least `min_rows` patients."""
    people_at_small_sites: int
    """The patients of all the other sites together, counted up to twice `min_rows`."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        return {"larger sites": 0, "people": small_counts.zeros(1)}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        is_larger = len(rows.patients) >= rows.coverage.study.rules.min_rows
        people = np.array([0 if is_larger else len(rows.patients)])
        labels = noise_labels("", [None], cls.name)
        return {"larger sites": is_larger, "people": small_counts.to_send(rows, people, labels)}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        (people,) = small_counts.read(sums["people"], 2 * coverage.study.rules.min_rows)
        return cls(int(sums["larger sites"]), int(people))

    def objection(self, proposal: Proposal) -> InputError | None:
        study = proposal.coverage.study
        min_rows = study.rules.min_rows
        # Each larger site counts as `min_rows` patients, so two such shares are enough. A study that accepts sums from
        # a single site needs only one share.
        patients = self.larger_sites * min_rows + self.people_at_small_sites
        if patients >= min(study.min_contributors, 2) * min_rows:
            return None
        fix = how_to_get_more_rows(proposal.coverage)
        return self.refusal(
            f"beside the largest site, {small_counts.fewer_than(study, min_rows)} people have complete rows of "
            f"{quoted(proposal.coverage.variables)}, so the largest site could subtract its own rows from a result and "
            f"learn about those people; {fix}, add a site, or lower " + setting("min_rows")
        )


def takes_part(study: Study, site: str, patients: int, columns: Sequence[str]) -> bool:
    """Say whether a site with this many patients adds them to the sums. Raise if small sites must refuse."""
    rules = study.rules
    if patients >= rules.min_rows or rules.small_sites == "take part":
        return True
    if rules.small_sites == "sit out":
        return False
    raise SmallSites.refusal(
        f"site {site!r} has fewer than {rules.min_rows} patients with complete rows of {quoted(columns)}, and in this "
        "study such a site refuses; let it take part with "
        + option("small_sites", "take-part")
        + ", or lower "
        + setting("min_rows")
    )


def how_to_get_more_rows(coverage: Coverage) -> str:
    return "widen the filter" if coverage.row_filter else "use columns with fewer missing values"
