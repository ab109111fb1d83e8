"""The rule of differences: no few people may be the only ones in whom some columns disagree.

Suppose that the assigned and the received treatment differ for one patient. The difference of the two columns is then
a flag that this patient alone has, and its covariances are the patient's row, whatever the weights. The same holds for
a total that is the sum of its parts for all but one person. The setting is `min_differing`.
"""

from __future__ import annotations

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
from securefed.tables.noise import NoiseLabels, noise_label
from securefed.tables.rows import Rows

_ALONE = 1 - 1e-6
"""A row with this leverage is the only one to vary in some combination of the columns."""
_SPARE_ROWS = 3
"""A site needs this many more rows than columns to tell an exact relation from a coincidence."""


class Differences(Rule):
    name = "differences"

    close_pairs: list[tuple[int, int, int]]
    """Where a few people differ: the part (0 for all the rows), and two places in `Coverage.columns_and_levels`."""
    related: list[int]
    """The columns that obey an exact linear relation for all but a few people."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        if plan.keeps_incomplete_rows:
            return {}
        groups, size = 1 + len(subgroups.strata_of(coverage, plan.strata_columns)), len(coverage.variables)
        return {
            "pairs": small_counts.zeros(groups, len(_pairs(coverage)[0])),
            "exceptions": small_counts.zeros(size),
            **{name: np.zeros(size) for name in ("in a relation", "in none", "too small to tell")},
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        if plan.keeps_incomplete_rows:
            return {}
        coverage, columns = rows.coverage, plan.strata_columns
        most = small_counts.counted_up_to(coverage.study, coverage.study.rules.min_differing)
        own = np.array([noise_label(name, level, "pair") for name, level in coverage.columns_and_levels], np.uint64)
        first, second = _pairs(coverage)
        counts = cls.shape(coverage, plan)
        for group, levels in enumerate([(), *subgroups.strata_of(coverage, columns)]):
            marked = rows.among(columns, levels) if levels else slice(None)
            labels = own[first] + own[second] + small_counts.label_of_stratum(columns[: len(levels)], levels)
            counts["pairs"][:, group] = small_counts.to_send(rows, _disagreeing(rows, marked, most), labels, most)
        return counts | _relations(rows, own[: len(rows.held)])

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        if plan.keeps_incomplete_rows:
            return cls([], [])
        least, (first, second) = coverage.study.rules.min_differing, _pairs(coverage)
        people = small_counts.read(sums["pairs"], least)
        close = [(int(at), int(first[k]), int(second[k])) for at, k in np.argwhere((people > 0) & (people < least))]
        exceptions = small_counts.read(sums["exceptions"], least)
        # A relation without exceptions gives no one away, but a site that is too small to tell may hold one.
        has_few = (exceptions < least) & ((exceptions > 0) | (sums["too small to tell"] > 0))
        related = np.flatnonzero((sums["in a relation"] > 0) & (sums["in none"] == 0) & has_few)
        return cls(close, related.tolist() if len(related) > 1 else [])

    def objection(self, proposal: Proposal) -> InputError | None:
        coverage, columns = proposal.coverage, proposal.plan.strata_columns
        parts = subgroups.strata_of(coverage, columns)
        for group, *pair in self.close_pairs:
            named = [coverage.columns_and_levels[place] for place in pair]
            if {name for name, _ in named} <= set(proposal.columns_in_strata if group else proposal.columns):
                where = subgroups.among(coverage, columns, parts[group - 1]) if group else ""
                first, second = (coverage.label(*one) for one in named)
                return _refusal(coverage, f"{where}{first!r} and {second!r} say the same")
        if self.related:
            return _refusal(coverage, f"{quoted(coverage.variables[at] for at in self.related)} determine each other")
        return None


def _refusal(coverage: Coverage, what: str) -> InputError:
    few = small_counts.fewer_than(coverage.study, coverage.study.rules.min_differing)
    return InputError(
        f"rule of differences: {what} for all but {few} people, and the sums could give those people's rows away; "
        "leave one of these columns out, or lower " + setting("min_differing"),
        "few-differ",
    )


def _pairs(coverage: Coverage) -> tuple[Indices, Indices]:
    """List the pairs among `Coverage.columns_and_levels`. A category takes part through its levels."""
    places = [
        place
        for place, (name, level) in enumerate(coverage.columns_and_levels)
        if level is not None or coverage.schema.of(name).kind != "category"
    ]
    first, second = np.triu_indices(len(places), 1)
    return np.take(places, first).astype(np.intp), np.take(places, second).astype(np.intp)


def _disagreeing(rows: Rows, marked: Flags | slice, most: int) -> Indices:
    """For each pair, count the people whose difference is not the usual one; or their sum, if those are fewer."""
    first, second = _pairs(rows.coverage)
    values = rows.with_levels(marked)
    counts = np.zeros(len(first), np.intp)
    if len(values) < 2:
        return counts
    is_flag = np.array([bool(((column == 0) | (column == 1)).all()) for column in values[:100].T])
    is_flag[is_flag] = ((values[:, is_flag] == 0) | (values[:, is_flag] == 1)).all(axis=0)
    flags, place = values[:, is_flag], np.cumsum(is_flag) - 1
    both, of_flags = flags.T @ flags, is_flag[first] & is_flag[second]
    a, b = place[first[of_flags]], place[second[of_flags]]
    unequal = both[a, a] + both[b, b] - 2 * both[a, b]
    counts[of_flags] = np.minimum(unequal, len(values) - unequal)
    # The first rows settle most pairs.
    counts[~of_flags] = _off_the_usual(values[: 4 * most], first[~of_flags], second[~of_flags])
    for pair in np.flatnonzero(~of_flags & (counts < most)):
        counts[[pair]] = _off_the_usual(values, first[[pair]], second[[pair]])
    is_held = np.array([name in rows.columns for name, _ in rows.coverage.columns_and_levels])
    return np.where(is_held[first] & is_held[second], np.minimum(counts, most), 0)


def _off_the_usual(values: Matrix, first: Indices, second: Indices) -> Indices:
    a, b = values[:, first], values[:, second]
    rounding = 1e-12 * (np.abs(a) + np.abs(b)).max(axis=0)
    counts = []
    for combined in (a - b, a + b):
        # A value that most people have is the median.
        usual = np.partition(combined, len(values) // 2, axis=0)[len(values) // 2]
        counts.append((np.abs(combined - usual) > rounding).sum(axis=0))
    return np.asarray(np.minimum(*counts))


def _relations(rows: Rows, labels: NoiseLabels) -> dict[str, Any]:
    """Find the columns that are collinear once the people who alone vary in some direction are left out."""
    coverage, size = rows.coverage, len(rows.held)
    is_number = rows.held & [coverage.schema.of(name).kind != "category" for name in coverage.variables]
    exceptions, in_relation, in_none = np.zeros((3, size))
    is_too_small = len(rows) < is_number.sum() + _SPARE_ROWS
    if is_number.any() and not is_too_small:
        is_alone = rows.leverages(np.flatnonzero(is_number).tolist()) > _ALONE
        others = rows.with_levels(~is_alone if is_alone.any() else slice(None))[:, :size]
        others = others if is_number.all() else others[:, is_number]
        others = others - others[0]
        others -= others.mean(axis=0)
        scatter = others.T @ others
        in_relation[is_number] = collinear(scatter)
        in_none[is_number] = (scatter.diagonal() > 0) & ~collinear(scatter)
        exceptions = in_relation * is_alone.sum()
    return {
        "exceptions": small_counts.to_send(rows, exceptions, labels),
        "in a relation": in_relation,
        "in none": in_none,
        "too small to tell": is_number & is_too_small,
    }
