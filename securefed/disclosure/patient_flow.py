"""The totals of an analysis's first sum, which every later question passes on to the sites."""

from __future__ import annotations

import msgspec

from securefed.errors import InputError
from securefed.option_text import option


class FilteredFlow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a filter did."""

    excluded: int
    """The rows that fail the filter. A row for which the filter lacks a value counts as dropped instead."""
    patients: int
    """The patients with a row that the filter selects."""
    fingerprint: int = 0
    """If totals are blurred: the sum of keyed digests of which rows are selected. Other rows get other weights."""
    blurring_sites: int = 0
    """How many sites add noise to their counts. See `filter_counts.py`."""


class CheckedGroups(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What the check of a question's filter and terms found, in the sum before the patients were counted."""

    is_close: bool
    """Whether some group differs from another by only a few people. See `chosen_groups.py`."""

    # The remaining fields are known only under a filter, and if totals are blurred. See `filter_counts.py`.
    blurs_counts: bool = False
    blurs_missing: bool = False
    unfiltered: PatientFlow | None = None
    """The counts of the complete rows, before the filter."""
    incomplete: tuple[str, ...] = ()
    """The columns in which some row lacks a value."""


class PatientFlow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Exact counts of the patients that an analysis uses and leaves out, as in a trial's flow diagram.

    Every row of every table is counted in exactly one of `rows`, `dropped`, `trimmed` and `left_out`, or in
    `FilteredFlow.excluded`. Questions carry this record, so the fields' encoded names must not change.
    """

    rows: int
    """The rows that are used."""
    dropped: int
    """The rows with a missing value in a column that the question needs."""
    trimmed: int
    """The outliers that were set aside, if the question asked for that."""
    left_out: int
    """The rows of sites that do not take part, because they lack a column or are too small."""
    sites: int
    """The sites that have rows in use."""
    sitting_out: int
    """The small sites that add nothing, under `small_sites="sit-out"`."""
    patients: int
    """The patients whose rows are used. They are fewer than `rows` if some patient has several."""
    all_patients: int
    """The patients in all the tables."""
    varying: tuple[int, ...] = ()
    """Only for a baseline table: for each column, the sites at which it differs between the rows of some patient."""

    # The remaining fields are summed only where totals are blurred.
    seed: int = 0
    """The sum of keyed digests of the sites' tables. If any table changes, all sites draw new weights."""
    fingerprints: tuple[int, ...] = ()
    """For each of `Coverage.sources`, the sum of keyed digests of its values in use, which shows if they changed."""
    dropped_only_for: tuple[int, ...] = msgspec.field(default=(), name="sole_gaps")
    """For each of `Coverage.sources`, how many patients lose a row that lacks a value in no other column."""
    most_rows: float = 1.0
    """Roughly the most rows that any one patient has, in all the tables."""
    outdated: tuple[int, ...] = ()
    """Names the earlier exact numbers since which many people have changed. See `ExactNumbers.outdated`."""

    filtered: FilteredFlow | msgspec.UnsetType = msgspec.UNSET
    """Only if the question has a filter."""
    groups: CheckedGroups | msgspec.UnsetType = msgspec.UNSET
    """Only if the question has a filter or a term, and its totals need guarding."""

    @property
    def excluded(self) -> int:
        """The rows that fail the filter."""
        return self.filtered.excluded if self.filtered else 0

    @property
    def dropped_and_excluded(self) -> tuple[int, int]:
        """The two counts as a result shows them. If they have noise, they are kept within what is possible."""
        dropped = self.dropped
        if self.groups and self.groups.unfiltered:
            dropped = min(max(dropped, 0), self.groups.unfiltered.dropped)
        return dropped, max(self.excluded + self.dropped - dropped, 0)

    @property
    def is_count_blurred(self) -> bool:
        return bool(self.filtered and self.filtered.blurring_sites)

    @property
    def is_missing_blurred(self) -> bool:
        return self.is_count_blurred or bool(self.groups and self.groups.blurs_missing)

    @property
    def allows_exact_numbers(self) -> bool:
        return not (self.is_count_blurred or (self.groups and self.groups.is_close))

    @property
    def selected_patients(self) -> int:
        """The patients whom the filter selects, or all of them, whether or not they have missing values."""
        return self.filtered.patients if self.filtered else self.all_patients

    @property
    def all_rows(self) -> int:
        return self.rows + self.dropped + self.trimmed + self.left_out + self.excluded

    @property
    def has_repeats(self) -> bool:
        return self.patients < self.rows

    @property
    def heaviest_patient(self) -> float:
        """How many average patients together move a sum as far as the patient with the most rows does.

        That is the square of how many times the average rows this patient has. To hide them, noise must be that many
        times as large.
        """
        return max(self.most_rows * self.all_patients / max(self.all_rows, 1), 1.0) ** 2

    def check_one_row_each(self, what: str, alternative: str) -> None:
        """Raise if some patient has several rows, since `what` would take each row for another patient."""
        if self.has_repeats:
            raise InputError(
                f"{self.rows:,} rows are of {self.patients:,} patients, and "
                + what
                + " would take each row for another patient; keep one row for each patient, or "
                + alternative
                + ". If the rows are of different patients after all, say so at the sites with "
                + option("patient", ""),
                "not-allowed",
            )


OUTDATED_ENTRY = "outdated"
"""The key of `PatientFlow.outdated` in the first sum. Sites fill it from earlier totals, so it is no site's secret."""
