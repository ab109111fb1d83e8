"""The totals of an analysis's first sum, which every later question passes on to the sites."""

import msgspec


class PatientFlow(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Exact counts of the patients and sites in an analysis. Every row of every table is in one of the first four."""

    rows: int
    """The rows that are used."""
    dropped: int
    """The rows with a missing value in a column that the question needs."""
    trimmed: int
    """The outliers that were set aside, if the question asked for that."""
    left_out: int
    """The rows of sites that lack a column, or that sit out."""
    sites: int
    """The sites that have rows in use."""
    sitting_out: int
    """The small sites that add nothing, under `small_sites="sit-out"`."""

    # The rest is summed only where totals are blurred.
    seed: int = 0
    """The sum of keyed digests of the sites' tables. When one table changes, every site draws new weights."""
    fingerprints: tuple[int, ...] = ()
    """For each column, the sum of keyed digests of its values in use. It shows only whether they have changed."""
    dropped_only_for: tuple[int, ...] = msgspec.field(default=(), name="sole_gaps")
    """For each column, the rows that are dropped for its missing values alone."""
    outdated: tuple[int, ...] = ()
    """Sums of the tags of earlier exact numbers, since which many people have changed. See `exact_numbers.py`."""

    @property
    def all_rows(self) -> int:
        return self.rows + self.dropped + self.trimmed + self.left_out
