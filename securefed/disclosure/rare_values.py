"""The rule of rare values: in each column and level, enough people must differ from the rest of their site.

If one person alone has a flag, the flag's products with the other columns are that person's row, whatever the weights.
The setting is `min_differing`.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.disclosure import small_counts, subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import option, setting
from securefed.tables.coverage import Coverage
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows


class RareValues(Rule):
    name = "rare values"
    is_always_enforced = is_counted_first = True

    differing: list[int]
    """For each of `Coverage.columns_and_levels`, the people who differ, up to the limit."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        return {"people": small_counts.zeros(len(coverage.columns_and_levels))}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage, most = rows.coverage, _most_counted(rows.coverage)
        people = differing(rows, slice(None), most)
        if len(rows) < coverage.study.rules.min_rows:
            # A small site's people may be the only ones who have a level, and yet not differ from each other.
            has_level = [rows.among([name], [level]).any() for name, level in coverage.levels]
            people[len(coverage.variables) :] = np.maximum(people[len(coverage.variables) :], has_level)
        return {"people": small_counts.to_send(rows, people, _labels(coverage), most)}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        return cls(small_counts.read(sums["people"], coverage.study.rules.min_differing).tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, least = proposal.coverage, proposal.coverage.study.rules.min_differing
        counted = [
            (name, level, people)
            for (name, level), people in zip(coverage.columns_and_levels, self.differing, strict=True)
            if name in proposal.columns and people < least
        ]
        # A level that no one has gives no one away.
        levels = [coverage.label(name, level) for name, level, people in counted if level is not None and people]
        if columns := [name for name, level, _ in counted if level is None]:
            rare, remedy = columns, "leave that out"
        elif levels:
            rare, remedy = levels, "merge that level with another, declare it with " + option("missing")
        else:
            return None
        return InputError(
            f"rule of rare values: {small_counts.fewer_than(coverage.study, least)} people differ from the rest of "
            f"their site in {quoted(rare)}, and the sums could give their rows away; "
            + remedy
            + ", or lower "
            + setting("min_differing"),
            "rare-values",
        )


class RareValuesInStrata(Rule):
    name = "rare values in parts"

    sizes: list[int]
    """The people in each part, up to the limit."""
    differing: list[list[int]]

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        parts = len(subgroups.strata_of(coverage, plan.strata_columns))
        return {"people": small_counts.zeros(parts, 1 + len(coverage.columns_and_levels))}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage, columns, most = rows.coverage, plan.strata_columns, _most_counted(rows.coverage)
        counts = cls.shape(coverage, plan)
        for part, levels in enumerate(subgroups.strata_of(coverage, columns)):
            marked = rows.among(columns, levels)
            people = differing(rows, marked, most)
            if plan.keeps_incomplete_rows:
                # Beside missing values, one person can be all that a part has of a column, and differ from no one.
                size = len(coverage.variables)
                has_any = rows.spread([len(rows.present(name, marked)) > 0 for name in rows.columns])
                people[:size] = np.maximum(people[:size], has_any)
            # An exact 0 for a rare value in one subgroup or arm would show that its people are in the others.
            people[list(plan.too_rare.places if plan.too_rare else ())] = 0
            people = np.append(min(marked.sum(), most), people)
            labels = np.append(noise_label("", None, "size"), _labels(coverage))
            labels += small_counts.label_of_stratum(columns, levels)
            counts["people"][:, part] = small_counts.to_send(rows, people, labels, most)
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        people = small_counts.read(sums["people"], coverage.study.rules.min_differing)
        return cls(people[:, 0].tolist(), people[:, 1:].tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, columns = proposal.coverage, proposal.plan.strata_columns
        least = coverage.study.rules.min_differing
        few = small_counts.fewer_than(coverage.study, least)
        for levels, size, counts in zip(
            subgroups.strata_of(coverage, columns), self.sizes, self.differing, strict=True
        ):
            where = subgroups.among(coverage, columns, levels)
            if 0 < size < least:
                return InputError(
                    f"rule of rare values: {where}there are {few} people; merge levels, or lower "
                    + setting("min_differing"),
                    "rare-values",
                )
            for (name, level), people in zip(coverage.columns_and_levels, counts, strict=True):
                if name in proposal.columns_in_strata and 0 < people < least:
                    return InputError(
                        f"rule of rare values: {where}{few} people differ from the rest in "
                        f"{coverage.label(name, level)!r}, and the sums could give their rows away; leave that out, "
                        "or merge levels",
                        "rare-values",
                    )
        return None


def differing(rows: Rows, among: Flags | slice, most: int) -> Indices:
    """Count the people who lack the commonest value, up to `most`, for each of `Coverage.columns_and_levels`."""
    counts = np.zeros(len(rows.coverage.columns_and_levels), np.intp)
    for place, (name, level) in enumerate(rows.coverage.columns_and_levels):
        if name in rows.columns and len(values := rows.present(name, among)):
            counts[place] = _count_differing(values if level is None else values == level, most)
    return counts


def _count_differing(values: Matrix, most: int) -> int:
    if len(set(values[: 2 * most].tolist())) > most:
        return most
    return min(most, len(values) - int(np.unique(values, return_counts=True)[1].max()))


def _most_counted(coverage: Coverage) -> int:
    return small_counts.counted_up_to(coverage.study, coverage.study.rules.min_differing)


def _labels(coverage: Coverage) -> NoiseLabels:
    return np.array([noise_label(name, level, "differing") for name, level in coverage.columns_and_levels], np.uint64)
