"""The first sum of every analysis: how many patients and sites it uses, and why it does not use the others."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Flags
from securefed.disclosure import filter_counts
from securefed.disclosure.exact_numbers import OUTDATED_SLOTS, ExactNumbers
from securefed.disclosure.patient_flow import CheckedGroups, PatientFlow
from securefed.disclosure.rule import AnalysisPlan
from securefed.disclosure.table_secret import TableSecret
from securefed.errors import InputError
from securefed.option_text import option
from securefed.tables.coverage import Coverage
from securefed.tables.question_table import QuestionTable
from securefed.tables.questions import FLOW
from securefed.tables.rows import Rows

_ROW_CLASSES = 2.0 ** np.arange(0.5, 20, 0.5)
"""A site says only which of these is nearest to the most rows of any of its patients."""


@dataclass(frozen=True, eq=False)
class Selection:
    """Which rows of one site's table a question uses, and why it does not use the others."""

    seen: QuestionTable
    used: Flags
    needed: tuple[str, ...] = ()
    """The columns in which a missing value drops a row."""
    excluded: int = 0
    dropped: int = 0
    trimmed: int = 0
    sits_out: bool = False
    merged: int = 0
    """The further rows of patients whom a baseline table counts once. They are not in `used`."""
    is_hidden: bool = False
    """Whether the counts must not show which rows the filter selects. See `filter_counts.py`."""


class FlowCounts(Statistic, omit_defaults=True):
    """The counts that become a `PatientFlow`, which describes each of them."""

    name = FLOW
    encoding = Encoding(2.0**50, 1)
    is_screening = True

    plan: AnalysisPlan = msgspec.field(name="survey")
    groups_checked: CheckedGroups | None = None

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        counts = (
            "exact counts of the rows that are used, excluded by a filter, dropped for missing values, trimmed or left "
            "out, and of patients and sites"
        )
        if coverage.study.is_blurred:
            counts += (
                "; roughly the most rows of any one patient; and keyed digests, which show only whether some site's "
                "table or column has changed, and whether for many people"
            )
        return counts + (
            ". These cost no budget. A question with a term or a filter first spends one sum on rough counts of the "
            "groups that those define"
        )

    def label(self) -> str:
        return "counts of the rows and sites that are used"

    def takes_partial_sites(self) -> bool:
        return self.plan.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        counted = "rows", "dropped", "trimmed", "left_out", "sites", "sitting_out", "patients", "all_patients"
        zeros: dict[str, Any] = dict.fromkeys(counted, 0)
        by_column, by_source = np.zeros(len(coverage.variables)), np.zeros(len(coverage.sources))
        if self.plan.keeps_incomplete_rows:
            zeros["varying"] = by_column
        if coverage.derived:
            zeros["undefined"] = by_column
        if coverage.row_filter:
            zeros["filtered"] = dict.fromkeys(("excluded", "patients", "fingerprint", "blurring_sites"), 0)
        if coverage.study.is_blurred:
            zeros |= {"seed": 0, "fingerprints": by_source, "sole_gaps": by_source}
            zeros["most_rows"] = np.zeros(len(_ROW_CLASSES))
            zeros["outdated"] = np.zeros(OUTDATED_SLOTS)
        return zeros

    def compute(self, rows: Rows) -> dict[str, Any]:
        """Return the counts of a table that has only these rows. A site sends `of_site`, which counts all its rows."""
        return self.shape(rows.coverage) | {"rows": rows.count, "patients": rows.patient_count, "sites": len(rows) > 0}

    def of_site(
        self, rows: Rows, selection: Selection, secret: TableSecret | None, exact_numbers: ExactNumbers | None
    ) -> dict[str, Any]:
        coverage, seen = rows.coverage, selection.seen
        table, offset = seen.table, rows.offset
        hides_missing = selection.is_hidden or bool(self.groups_checked and self.groups_checked.blurs_missing)
        used = len(rows) + selection.merged + offset.patients + offset.further_rows
        excluded, dropped = selection.excluded - sum(offset), selection.dropped + offset.dropped
        counts: dict[str, Any] = self.compute(rows) | {
            "rows": used,
            "all_patients": len(table.patients),
            "dropped": dropped,
            "trimmed": selection.trimmed,
            "left_out": len(selection.used) - used - excluded - dropped - selection.trimmed,
            "sitting_out": selection.sits_out,
        }
        if self.plan.keeps_incomplete_rows and table.patients.has_repeats:
            counts["varying"] = rows.spread([table.varies_within_patients(name) for name in rows.columns])
        if coverage.derived:
            # Under blurring a mark has a secret size, so that the total does not count the sites.
            counts["undefined"] = np.isin(coverage.variables, seen.undefined) * (1 + secret.seed() if secret else 1)
        if coverage.row_filter:
            counts["filtered"] = {
                "excluded": excluded,
                "patients": table.patients.count(seen.is_selected) if rows.columns else 0,
                "blurring_sites": selection.is_hidden,
                "fingerprint": 0,
            }
            if secret and self.groups_checked:
                counts["filtered"]["fingerprint"] = filter_counts.fingerprint(
                    secret, coverage, self.groups_checked, seen
                )
            if hides_missing:
                counts["filtered"]["patients"] = rows.patient_count
        if secret is None or exact_numbers is None:
            return counts

        names, held = coverage.sources, coverage.sources_of(*rows.columns)
        everyone = np.ones_like(rows.used)
        selected = everyone if hides_missing else seen.is_selected
        in_use = everyone if selection.is_hidden else rows.used
        incomplete = filter(secret.table.has_missing, coverage.sources_of(*selection.needed))
        is_missing = {name: np.isnan(secret.table.column(name)) & selected for name in incomplete}
        lacks_one_value = np.sum(list(is_missing.values()), axis=0) == 1
        return counts | {
            "seed": secret.seed(),
            "fingerprints": np.array([secret.fingerprint(in_use, name) if name in held else 0 for name in names]),
            "sole_gaps": np.array(
                [
                    table.patients.count(is_missing[name] & lacks_one_value) if name in is_missing else 0
                    for name in names
                ]
            ),
            "most_rows": _class_of(table.patients.sizes.max(initial=1)),
            "outdated": exact_numbers.outdated(rows),
        }

    def read(self, sums: dict[str, Any], coverage: Coverage) -> PatientFlow:
        """Read the total, and refuse a term that has no value for someone. Dropping such rows would bias results."""
        counts = _as_integers(sums)
        is_undefined = np.greater(counts.pop("undefined", ()), 0)
        if is_undefined.any():
            raise InputError(
                f"the term {coverage.names(is_undefined)} has no value for some patients, as a logarithm has none at 0 "
                "or below; add a constant, as in log(x + 1), declare a code for a missing value with "
                + option("missing")
                + ", or leave those patients out with "
                + option("where"),
                "not-allowed",
            )
        counts["outdated"] = tuple(total for total in counts.get("outdated", ()) if total)
        if "most_rows" in counts:
            counts["most_rows"] = float(_ROW_CLASSES[np.flatnonzero(counts["most_rows"])].max(initial=1))
        flow = msgspec.convert(counts, PatientFlow)
        return replace(flow, groups=self.groups_checked) if self.groups_checked else flow


def _as_integers(sums: dict[str, Any]) -> dict[str, Any]:
    integers: dict[str, Any] = {}
    for name, value in sums.items():
        if isinstance(value, dict):
            integers[name] = _as_integers(value)
        else:
            integers[name] = tuple(map(int, value)) if np.ndim(value) else int(value)
    return integers


def _class_of(most_rows: int) -> Flags:
    """Mark the nearest of `_ROW_CLASSES`, or none if no patient has more than one row."""
    distances = np.abs(np.log(_ROW_CLASSES / most_rows))
    return np.asarray((distances == distances.min()) & (most_rows > 1))


def sites_without_rows(flow: PatientFlow, coverage: Coverage) -> str:
    """Say, for a message, how many of the sites that hold the columns add no row. The text is empty if all add some."""
    sites = coverage.sites_taking_part
    if flow.sites == sites:
        return ""
    if flow.sitting_out:
        least = coverage.study.rules.min_rows
        return f"{flow.sitting_out} of the {sites} sites had fewer than {least} patients with complete rows"
    lacking = f"{sites - flow.sites} of the {sites} sites had no complete row"
    return f"{lacking} that meets the filter" if coverage.row_filter else lacking
