"""Blurs the number of rows that a filter selects, wherever the exact number would say something about a few people.

That is so in three cases:

- The filter reads several columns, and is close to another group. See `chosen_groups.py`.
- Only a few patients lack a value in some column. The count of dropped rows would say if they are selected.
- Only a few patients have changed in the filter's columns since an exact number about those. Otherwise the coordinator
  could count "hiv == 1" before and after one admission. `ExactNumbers` decides this at each site.

The sites then add noise to every count of rows or patients that they send. Every patient is still in the analysis.
Nothing else may show whether the selected rows are the same as before, so no other number is exact.
"""

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.disclosure.blurring import CountNoise
from securefed.disclosure.chosen_groups import Verdict, few_people
from securefed.disclosure.patient_flow import CheckedGroups, PatientFlow
from securefed.disclosure.table_secret import TableSecret
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.question_table import QuestionTable
from securefed.tables.rows import CountOffset, Rows
from securefed.tables.table import Table


def whole_coverage(coverage: Coverage) -> Coverage | None:
    """Return the coverage of all the rows of the columns that a question reads, if its counts might be blurred."""
    if not (coverage.row_filter and coverage.study.is_blurred):
        return None
    return Coverage.of(coverage.study, tuple(dict.fromkeys([*coverage.row_filter.columns, *coverage.sources])))


def count_missing(whole: Rows) -> Matrix:
    """For each column, count the patients who lack a value in it, and then those who lack one in no other column."""
    is_missing = np.isnan(whole.table.values[:, [whole.table.columns.index(name) for name in whole.columns]])
    is_only_gap = is_missing & (is_missing.sum(axis=1, keepdims=True) == 1)
    return np.array([whole.spread(whole.patients.sum(marked).sum(axis=0)) for marked in (is_missing, is_only_gap)])


def checked(coverage: Coverage, verdict: Verdict, unfiltered: PatientFlow, missing: Matrix) -> CheckedGroups:
    """Decide the first two cases, from the totals over all the sites."""
    where, whole = coverage.row_filter, whole_coverage(coverage)
    assert where is not None
    assert whole is not None
    links_columns = min(len(where.columns), len(where.comparisons)) > 1
    has_few_missing = bool(((missing > 0) & (missing < few_people(coverage.study))).any())
    return CheckedGroups(
        is_close=verdict.is_close,
        blurs_counts=(verdict.is_filter_close and links_columns) or has_few_missing,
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
    secret: TableSecret, coverage: Coverage, groups: CheckedGroups, seen: QuestionTable, used: Flags
) -> CountOffset:
    """Return what this site adds to its counts. `used` marks the rows that the question uses."""
    assert groups.unfiltered is not None
    identity = groups.unfiltered.seed, fingerprint(secret, coverage, groups, seen), sorted(groups.incomplete)
    labels = noise_labels("", range(6), repr(identity))
    blur = CountNoise(secret, share=1 / len(coverage.study.sites))
    most_rows = groups.unfiltered.most_rows
    sizes = [1, most_rows, most_rows if groups.incomplete else 0]
    patients, further_rows, dropped = (
        blur.rounded(blur.count_noise(labels[:3]) * sizes, labels[3:]).astype(int).tolist()
    )
    return _keeping_some(secret.table, used, patients, further_rows, dropped)


def _keeping_some(table: Table, used: Flags, patients: int, further_rows: int, dropped: int) -> CountOffset:
    """A site that has patients, or patients with several rows, must still seem to."""
    in_use = table.patients.count(used)
    repeats = int(used.sum()) - in_use
    patients = max(patients, 1 - in_use) if in_use else 0
    return CountOffset(patients, max(further_rows, 1 - repeats) if repeats else 0, dropped)
