"""Blurs the number of rows that a filter selects, wherever the exact number would say something about a few people.

That is so in three cases:

- The filter reads several columns, and is close to another group. See `chosen_groups.py`.
- The filter reads several columns, and an update has brought a single patient to one side of some comparison.
  If one new patient is over 75, the counts of "age > 75 and hiv == 1" before and after would tell about that patient.
- Before the filter, the question has nearly the same values in the filter's columns as an earlier exact number had. So
  it is after one admission, or if one patient lacks a value that only this question needs. The two counts of "hiv == 1"
  would then differ by that patient. `ExactNumbers` decides this at each site.

The sites then add noise to every count of rows or patients that they send. Every patient is still in the analysis.
Nothing else may show whether the selected rows are the same as before, so no other number is exact.

If only a few patients lack a value in some column, the counts of missing values have noise in any case. They would say
whether the filter selects those patients.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.disclosure.blurring import CountNoise
from securefed.disclosure.chosen_groups import Verdict, few_people
from securefed.disclosure.patient_flow import CheckedGroups, PatientFlow
from securefed.disclosure.table_secret import TableSecret
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.filters import Comparison
from securefed.tables.noise import noise_labels
from securefed.tables.question_table import QuestionTable
from securefed.tables.questions import Columns
from securefed.tables.rows import CountOffset, Rows
from securefed.tables.table import Table


def whole_coverage(coverage: Coverage) -> Coverage | None:
    """Return the coverage of a question's columns and its filter's, without the filter, if counts might be blurred."""
    if not (coverage.row_filter and coverage.study.is_blurred):
        return None
    return Coverage.of(coverage.study, tuple(dict.fromkeys([*coverage.row_filter.columns, *coverage.sources])))


def before_filter(table: Table, coverage: Coverage, site: str, complete_in: Columns | None) -> Flags:
    """Mark the rows that a question would use if its filter selected everyone who has values for it."""
    assert coverage.row_filter is not None
    needed = [
        *coverage.row_filter.columns,
        *coverage.sources_of(*(coverage.held_by(site) if complete_in is None else complete_in)),
    ]
    if not set(needed) <= set(table.columns):
        return np.zeros(len(table.values), bool)
    return table.is_complete(needed)


def count_missing(table: Table, whole: Rows) -> Matrix:
    """For each column, count the patients who lack a value in it, and then those who lack one in no other column."""
    is_missing = np.isnan(table.values[:, [table.columns.index(name) for name in whole.columns]])
    is_only_gap = is_missing & (is_missing.sum(axis=1, keepdims=True) == 1)
    return np.array([whole.spread(table.patients.sum(marked).sum(axis=0)) for marked in (is_missing, is_only_gap)])


def sides(secret: TableSecret, coverage: Coverage) -> dict[str, int]:
    """Count the patients on each side of each of the filter's comparisons, for the ledger.

    Each count has a secret number added, so that it says nothing to a reader of the ledger.
    """
    counts, table = {}, secret.table
    for name, comparison, truth in _sides_of(coverage):
        if set(comparison.columns) <= set(table.columns):
            pad = int.from_bytes(secret.key("side", name)[:5])
            counts[name] = pad + table.patients.count(comparison.truth(table.column) == truth)
    return counts


def count_moved(secret: TableSecret, coverage: Coverage, earlier: Mapping[str, Sequence[int]]) -> Matrix:
    """For each of `sides`, say whether it differs from the ledger's last other count by 0, 1 or more patients."""
    now, moved = sides(secret, coverage), []
    for name, _, _ in _sides_of(coverage):
        others = [count for count in earlier.get(name, ()) if name in now and count != now[name]]
        moved.append(min(abs(now[name] - others[-1]), 2) if others else 0)
    return np.array(moved, float)


def _sides_of(coverage: Coverage) -> list[tuple[str, Comparison, int]]:
    comparisons = coverage.row_filter.comparisons if coverage.row_filter else ()
    return [(f"{comparison} is {truth}", comparison, truth) for comparison in comparisons for truth in (0, 1)]


def checked(
    coverage: Coverage, verdict: Verdict, unfiltered: PatientFlow, missing: Matrix, moved: Matrix
) -> CheckedGroups:
    """Decide what can be decided from the totals over all the sites."""
    where, whole = coverage.row_filter, whole_coverage(coverage)
    assert where is not None
    assert whole is not None
    links_columns = min(len(where.columns), len(where.comparisons)) > 1
    return CheckedGroups(
        is_close=verdict.is_close,
        blurs_counts=links_columns and (verdict.is_filter_close or 1 in moved),
        blurs_missing=bool(((missing > 0) & (missing < few_people(coverage.study))).any()),
        unfiltered=unfiltered,
        incomplete=tuple(name for name, patients in zip(whole.variables, missing[0], strict=True) if patients),
    )


def fingerprint(secret: TableSecret, coverage: Coverage, groups: CheckedGroups, seen: QuestionTable) -> int:
    """Return what this site adds to `FilteredFlow.fingerprint`.

    The same rows get the same noise, however the filter is worded. But a close filter's noise depends on its words,
    or equal noise would show that no one differs.
    """
    return secret.fingerprint_of(coverage.where if groups.is_close else np.packbits(seen.is_selected).tobytes())


def offset(
    secret: TableSecret,
    coverage: Coverage,
    groups: CheckedGroups,
    seen: QuestionTable,
    used: Flags,
    of_all_counts: bool,
) -> CountOffset:
    """Return what this site adds to all its counts, or to that of dropped rows alone.

    Args:
        used: Marks the rows that the question uses.
    """
    assert groups.unfiltered is not None
    identity = groups.unfiltered.seed, fingerprint(secret, coverage, groups, seen), sorted(groups.incomplete)
    labels = noise_labels("", range(6), repr(identity))
    blur, most_rows = CountNoise(secret, share=1 / len(coverage.study.sites)), groups.unfiltered.most_rows
    noise = blur.rounded(blur.count_noise(labels[:3]) * [1, most_rows, most_rows], labels[3:])
    patients, further_rows, dropped = noise.astype(int).tolist()
    if not groups.incomplete:
        dropped = 0
    if not of_all_counts:
        return CountOffset(dropped=dropped)

    # A site that has patients, or patients with several rows, must still seem to.
    in_use = secret.table.patients.count(used)
    repeats = int(used.sum()) - in_use
    patients = max(patients, 1 - in_use) if in_use else 0
    return CountOffset(patients, max(further_rows, 1 - repeats) if repeats else 0, dropped)
