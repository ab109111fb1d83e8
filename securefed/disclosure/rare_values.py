"""The rule of rare values: in each column and level, enough people must differ from the rest of their site.

The attack. Suppose that one person alone has a 1 in a column of zeros. The sum of that column times age is then that
person's age, and so on for every other column. Blurring does not help: the person's weight is in every product, and
cancels in their ratios.

The check. Each site counts the people who lack its commonest value, in each column and level. The total must reach
`min_differing`, over all the rows and within each subgroup or arm.

What it does not stop. The rule looks at one column at a time, so it misses a combination of two common levels that
only one person has. `differences.py` covers columns that nearly repeat each other.
"""

from __future__ import annotations

from itertools import starmap
from typing import Any, Self

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.disclosure import small_counts, subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import option, setting
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import MERGE_LEVELS, level_text, name_text
from securefed.tables.grouping import Patients
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows


class RareValues(Rule):
    """Refuses a sum of a column or level in which too few people differ from the rest, among all the rows."""

    name = title = "rare values"
    code = "rare-values"
    is_always_enforced = True
    is_counted_first = True

    differing: list[int]
    """For each of `Coverage.columns_and_levels`, the people who differ, counted up to `min_differing`."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        return {"people": small_counts.zeros(len(coverage.columns_and_levels))}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage = rows.coverage
        most = _most_counted(coverage)
        people = count_differing(rows, slice(None), most)
        if len(rows.patients) < coverage.study.rules.min_rows:
            # A small site's people may be the only ones who have a level, and yet not differ from each other.
            has_level = [rows.among([name], [level]).any() for name, level in coverage.levels]
            of_levels = slice(len(coverage.variables), None)
            people[of_levels] = np.maximum(people[of_levels], has_level)
        return {"people": small_counts.to_send(rows, people, _labels(coverage), most)}

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        return cls(small_counts.read(sums["people"], coverage.study.rules.min_differing).tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage = proposal.coverage
        least = coverage.study.rules.min_differing
        rare_columns: list[str] = []
        rare_levels: list[tuple[str, int]] = []
        for (name, level), people in zip(coverage.columns_and_levels, self.differing, strict=True):
            if name not in proposal.columns or people >= least:
                continue
            if level is None:
                rare_columns.append(name)
            elif people > 0:  # a level that no one has gives no one away
                rare_levels.append((name, level))

        if rare_columns:
            remedy = "leave that column out"
        elif rare_levels:
            remedy = _how_to_merge(coverage, *rare_levels[0]) + ", leave those people out with " + option("where")
        else:
            return None
        return self.refusal(
            f"{small_counts.fewer_than(coverage.study, least)} people differ from the rest of their site in "
            f"{quoted(rare_columns or starmap(coverage.label, rare_levels))}, so the sums could give those people's "
            "rows away; " + remedy + ", or lower " + setting("min_differing")
        )


class RareValuesInStrata(Rule):
    """Refuses a subgroup or arm that has too few people, or in which too few people differ from the rest."""

    name = "rare values in parts"
    title = RareValues.title
    code = RareValues.code

    sizes: list[int]
    """The people in each stratum, counted up to `min_differing`."""
    differing: list[list[int]]
    """For each stratum, the same counts as in `RareValues.differing`."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        strata = subgroups.strata_of(coverage, plan.strata_columns)
        return {"people": small_counts.zeros(len(strata), 1 + len(coverage.columns_and_levels))}

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage = rows.coverage
        most = _most_counted(coverage)
        counts = cls.shape(coverage, plan)
        for stratum, levels in enumerate(subgroups.strata_of(coverage, plan.strata_columns)):
            in_stratum = rows.among(plan.strata_columns, levels)
            people = count_differing(rows, in_stratum, most)
            if plan.keeps_incomplete_rows:
                # If the others' values are missing, one person can be alone in a column, and so differ from no one.
                has_any = rows.spread([len(rows.present(name, in_stratum)) > 0 for name in rows.columns])
                of_columns = slice(len(coverage.variables))
                people[of_columns] = np.maximum(people[of_columns], has_any)
            if plan.too_rare:
                # An exact 0 for a rare value in one stratum would show that its people are in the other strata.
                people[list(plan.too_rare.places)] = 0

            size_and_people = np.append(min(rows.patients.count(in_stratum), most), people)
            labels = np.append(noise_label("", None, "size"), _labels(coverage))
            labels += small_counts.label_of_stratum(plan.strata_columns, levels)
            counts["people"][:, stratum] = small_counts.to_send(rows, size_and_people, labels, most)
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        people = small_counts.read(sums["people"], coverage.study.rules.min_differing)
        return cls(sizes=people[:, 0].tolist(), differing=people[:, 1:].tolist())

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, columns = proposal.coverage, proposal.plan.strata_columns
        least = coverage.study.rules.min_differing
        few = small_counts.fewer_than(coverage.study, least)
        strata = subgroups.strata_of(coverage, columns)
        for levels, size, differing in zip(strata, self.sizes, self.differing, strict=True):
            where = subgroups.among(coverage, columns, levels)
            if 0 < size < least:
                return self.refusal(
                    f"{where}there are {few} people, so that group's sums could give their rows away; "
                    f"{MERGE_LEVELS}, or lower " + setting("min_differing")
                )
            for (name, level), people in zip(coverage.columns_and_levels, differing, strict=True):
                if name in proposal.columns_in_strata and 0 < people < least:
                    return self.refusal(
                        f"{where}{few} people differ from the rest in {coverage.label(name, level)!r}, so the sums "
                        f"could give those people's rows away; leave that column out, or {MERGE_LEVELS}"
                    )
        return None


def _how_to_merge(coverage: Coverage, name: str, level: int) -> str:
    if name in coverage.derived:
        return "widen that band or level"
    neighbours = (level - 1, level) if level else (0, 1)
    merged = " + ".join(level_text(coverage.level_name(name, position)) for position in neighbours)
    return f"merge that level with another by a term such as merge({name_text(name)}, {merged})"


def count_differing(rows: Rows, among: Flags | slice, most: int) -> Indices:
    """For each of `Coverage.columns_and_levels`, count the people who lack the commonest value, up to `most`."""
    counts = np.zeros(len(rows.coverage.columns_and_levels), np.intp)
    for place, (name, level) in enumerate(rows.coverage.columns_and_levels):
        if name not in rows.columns:
            continue
        values = rows.present(name, among)
        if len(values):
            patients = rows.patients_present(name, among)
            counts[place] = _count_unusual(values if level is None else values == level, patients, most)
    return counts


def _count_unusual(values: Matrix, patients: Patients, most: int) -> int:
    """Count the patients who lack the commonest value in at least one of their rows."""
    firsts = patients.first(values)
    # Many different values among the first patients settle the count without sorting the column.
    if len(set(firsts[: 2 * most].tolist())) > most:
        return most
    has_one_value = ~patients.sum(values != patients.spread(firsts))
    _, frequencies = np.unique(firsts[has_one_value], return_counts=True)
    return min(most, len(patients) - int(frequencies.max(initial=0)))


def _most_counted(coverage: Coverage) -> int:
    return small_counts.counted_up_to(coverage.study, coverage.study.rules.min_differing)


def _labels(coverage: Coverage) -> NoiseLabels:
    return np.array([noise_label(name, level, "differing") for name, level in coverage.columns_and_levels], np.uint64)
