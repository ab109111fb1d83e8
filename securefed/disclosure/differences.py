"""The rule of differences: columns that agree for nearly everyone must not single out the few exceptions.

The attack. Suppose that the assigned and the received treatment differ for one patient. The difference of the two
columns is then a flag that this patient alone has, and its covariances are the patient's row, whatever the weights.
The same holds for a total score that is the sum of its items for all but one person.

The check. For each pair of columns or levels, the sites count the people in whom the two disagree, also within each
subgroup or arm. They also count the exceptions to any exact linear relation among the columns. Each total must be 0,
or reach `min_differing`.

What it does not stop. The rule sees only exact relations, and looks for those of three or more columns only over all
the rows. `extreme_values.py` covers a person who is far from a relation that holds approximately.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Self

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.disclosure import small_counts, subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.errors import InputError, quoted
from securefed.option_text import setting
from securefed.tables.collinearity import collinear
from securefed.tables.coverage import Coverage
from securefed.tables.grouping import Patients
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows

_FULL_LEVERAGE = 1 - 1e-6
"""A patient with this leverage is the only one to vary in some combination of the columns."""
_SPARE_ROWS = 3
"""A site needs this many more patients than columns to tell an exact relation from a coincidence."""
_ALL_ROWS = 0
"""The number of the group that holds all the rows. The strata follow it, from 1."""


class Differences(Rule):
    """Refuses a sum of columns that determine each other for all but a few people.

    A baseline table multiplies no columns, so for it there is nothing to count.
    """

    name = title = "differences"
    code = "few-differ"

    close_pairs: list[tuple[int, int, int]]
    """Each pair in which only a few people disagree: its group, and two places in `Coverage.columns_and_levels`."""
    related: list[int]
    """The columns that obey an exact linear relation for all but a few people."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        if plan.keeps_incomplete_rows:
            return {}
        groups = 1 + len(subgroups.strata_of(coverage, plan.strata_columns))
        first, _ = _pairs(coverage)
        size = len(coverage.variables)
        return {
            "pairs": small_counts.zeros(groups, len(first)),
            "exceptions": small_counts.zeros(size),
            "in a relation": np.zeros(size),
            "in none": np.zeros(size),
            "too small to tell": np.zeros(size),
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        if plan.keeps_incomplete_rows:
            return {}
        coverage, columns = rows.coverage, plan.strata_columns
        most = small_counts.counted_up_to(coverage.study, coverage.study.rules.min_differing)
        labels = np.array([noise_label(name, level, "pair") for name, level in coverage.columns_and_levels], np.uint64)
        first, second = _pairs(coverage)
        pair_labels = labels[first] + labels[second]

        counts = cls.shape(coverage, plan)
        people = _count_disagreeing(rows, slice(None), most)
        counts["pairs"][:, _ALL_ROWS] = small_counts.to_send(rows, people, pair_labels, most)
        for group, levels in enumerate(subgroups.strata_of(coverage, columns), start=1):
            people = _count_disagreeing(rows, rows.among(columns, levels), most)
            in_stratum = pair_labels + small_counts.label_of_stratum(columns, levels)
            counts["pairs"][:, group] = small_counts.to_send(rows, people, in_stratum, most)
        return counts | _count_relations(rows, labels[: len(coverage.variables)])

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        if plan.keeps_incomplete_rows:
            return cls([], [])
        least = coverage.study.rules.min_differing
        first, second = _pairs(coverage)
        people = small_counts.read(sums["pairs"], least)
        close_pairs = [
            (int(group), int(first[pair]), int(second[pair]))
            for group, pair in np.argwhere((people > 0) & (people < least))
        ]

        exceptions = small_counts.read(sums["exceptions"], least)
        # A relation without exceptions gives no one away. But a site that is too small to tell may hold an exception.
        has_few_exceptions = (exceptions < least) & ((exceptions > 0) | (sums["too small to tell"] > 0))
        holds_at_every_site = (sums["in a relation"] > 0) & (sums["in none"] == 0)
        related = np.flatnonzero(holds_at_every_site & has_few_exceptions)
        return cls(close_pairs, related.tolist() if len(related) > 1 else [])

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, columns = proposal.coverage, proposal.plan.strata_columns
        strata = subgroups.strata_of(coverage, columns)
        for group, *places in self.close_pairs:
            if group == _ALL_ROWS:
                summed, where = proposal.columns, ""
            else:
                summed, where = proposal.columns_in_strata, subgroups.among(coverage, columns, strata[group - 1])
            pair = [coverage.columns_and_levels[place] for place in places]
            if all(name in summed for name, _ in pair):
                first, second = (coverage.label(name, level) for name, level in pair)
                return self._few_exceptions(coverage, f"{where}{first!r} and {second!r} say the same")
        if self.related:
            names = quoted(coverage.variables[column] for column in self.related)
            return self._few_exceptions(coverage, f"{names} determine each other")
        return None

    def _few_exceptions(self, coverage: Coverage, relation: str) -> InputError:
        few = small_counts.fewer_than(coverage.study, coverage.study.rules.min_differing)
        return self.refusal(
            f"{relation} for all but {few} people, so the sums could give those people's rows away; leave one of "
            "these columns out, or lower " + setting("min_differing")
        )


def _pairs(coverage: Coverage) -> tuple[Indices, Indices]:
    """List the pairs to compare, as two arrays of places in `Coverage.columns_and_levels`.

    A category is compared through its levels, since the order of their positions means nothing.
    """
    places = [
        place
        for place, (name, level) in enumerate(coverage.columns_and_levels)
        if level is not None or coverage.schema.of(name).kind != "category"
    ]
    return _all_pairs(tuple(places))


@lru_cache(maxsize=4)
def _all_pairs(places: tuple[int, ...]) -> tuple[Indices, Indices]:
    first, second = np.array(places, np.intp)[np.array(np.triu_indices(len(places), 1))]
    return first, second


def _count_disagreeing(rows: Rows, among: Flags | slice, most: int) -> Indices:
    """For each pair of columns, count the people who break the pattern of the others, up to `most`.

    The pattern is a constant difference, as for two copies of a column, or a constant sum, as for opposite flags.
    """
    first, second = _pairs(rows.coverage)
    all_values, patients = rows.with_levels(among), rows.patients.among(among)
    counts = np.zeros(len(first), np.intp)
    if len(all_values) < 2:
        return counts
    values = patients.first(all_values)  # whoever disagrees in their first row disagrees

    # The first 100 rows rule out most measurements, so that few columns need a full pass.
    is_flag = np.array([bool(((column == 0) | (column == 1)).all()) for column in values[:100].T])
    is_flag[is_flag] = ((values[:, is_flag] == 0) | (values[:, is_flag] == 1)).all(axis=0)

    # One matrix product counts all pairs of flags.
    of_flags = is_flag[first] & is_flag[second]
    flags = values[:, is_flag]
    have_both = flags.T @ flags
    place_among_flags = np.cumsum(is_flag) - 1
    a, b = place_among_flags[first[of_flags]], place_among_flags[second[of_flags]]
    unequal = have_both[a, a] + have_both[b, b] - 2 * have_both[a, b]
    counts[of_flags] = np.minimum(unequal, len(values) - unequal)

    # The first rows settle most other pairs.
    head = values[: 4 * most]
    counts[~of_flags] = _count_off_pattern(head, Patients(len(head)), first[~of_flags], second[~of_flags])
    is_settled = (counts >= most) | (of_flags & (not patients.has_repeats))
    for pair in np.flatnonzero(~is_settled):
        counts[[pair]] = _count_off_pattern(all_values, patients, first[[pair]], second[[pair]])

    is_held = np.array([name in rows.columns for name, _ in rows.coverage.columns_and_levels])
    return np.where(is_held[first] & is_held[second], np.minimum(counts, most), 0)


def _count_off_pattern(values: Matrix, patients: Patients, first: Indices, second: Indices) -> Indices:
    """For each pair, count the patients whose difference is unusual, or those whose sum is, whichever are fewer."""
    a, b = values[:, first], values[:, second]
    rounding = 1e-12 * (np.abs(a) + np.abs(b)).max(axis=0)
    middle = len(patients) // 2
    counts = []
    for combined in (a - b, a + b):
        # A value that most people have is the median.
        usual = np.partition(patients.first(combined), middle, axis=0)[middle]
        counts.append(patients.sum(np.abs(combined - usual) > rounding).sum(axis=0))
    return np.asarray(np.minimum(*counts))


def _count_relations(rows: Rows, labels: NoiseLabels) -> dict[str, Any]:
    """Find this site's exact linear relations that hold for all but a few people, and count those exceptions.

    An exception is the only patient who varies in some combination of the columns, so their leverage is 1. Without
    such patients, the columns of the relation are collinear.
    """
    coverage = rows.coverage
    size = len(coverage.variables)
    is_number = rows.held & [coverage.schema.of(name).kind != "category" for name in coverage.variables]
    exceptions, in_relation, in_none = np.zeros((3, size))
    is_too_small = len(rows.patients) < is_number.sum() + _SPARE_ROWS
    if is_number.any() and not is_too_small:
        leading = rows.leading_patients(np.flatnonzero(is_number).tolist())
        exceptional = [patient for patient, leverage in leading.items() if leverage > _FULL_LEVERAGE]
        others = rows.with_levels(~np.isin(rows.patients.of_row, exceptional) if exceptional else slice(None))[:, :size]
        if not is_number.all():
            others = others[:, is_number]
        others = others - others[0]  # so that a constant column centres to exactly 0
        others -= others.mean(axis=0)
        scatter = others.T @ others
        is_collinear = collinear(scatter)
        in_relation[is_number] = is_collinear
        in_none[is_number] = (scatter.diagonal() > 0) & ~is_collinear
        exceptions = in_relation * len(exceptional)
    return {
        "exceptions": small_counts.to_send(rows, exceptions, labels),
        "in a relation": in_relation,
        "in none": in_none,
        "too small to tell": is_number & is_too_small,
    }
