"""Makes measurements of a column's numbers: without labelled codes, and with percentages and durations converted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from securefed.names import key
from securefed.tables.cells import durations, labels, percentages
from securefed.tables.cells.codes import without_codes
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.cells.widths import is_among
from securefed.tables.reading import Reading


class Measurements(NamedTuple):
    values: Values
    scale: str | None = None
    """`POINTS` or `FRACTION` if some cells were percentages, and `DAYS` if some were durations, in whatever unit."""
    warnings: Sequence[str] = ()
    labelled_codes: Sequence[float] = ()
    """The values that their labels showed to be missing values."""


def measured(column: RawColumn, values: Values, has_durations: bool, table: RawTable, reading: Reading) -> Measurements:
    """Take the numbers as the column's cells spell them, without the declared codes. Raise if any is ambiguous."""
    declared, codes = reading.schema.of(column.name), reading.codes_for(column.name)
    if may_have_labelled_codes(column, reading):
        labelled = labels.missing_codes(column, values, declared, table)
        warnings = labels.dropped_code_warnings(column, values, labelled)
        return Measurements(np.where(is_among(values, labelled), np.nan, values), None, warnings, labelled)
    if has_durations:
        values = durations.with_durations(column, values, declared, table)
        is_code = column.per_cell(column.among([key(code) for code in codes]), False)
        return Measurements(without_codes(np.where(is_code, np.nan, values), codes), durations.DAYS)
    if column.codes is None and column.has_percent_format is None:
        return Measurements(values)
    values = without_shown_codes(column, values, codes)
    if np.isnan(values[percentages.percent_cells(column)]).all():
        return Measurements(values)
    scale = percentages.declared_scale(column.name, reading)
    return Measurements(*percentages.on_one_scale(column, values, scale, table))


def may_have_labelled_codes(column: RawColumn, reading: Reading) -> bool:
    return bool(column.value_labels) and key(column.name) not in map(key, reading.keep_labelled)


def without_shown_codes(column: RawColumn, values: Values, codes: list[str]) -> Values:
    """Replace with NaN each number that a workbook shows as a code for a missing value, as it shows 9.99 as 999%."""
    if column.has_percent_format is None:
        return values
    shown = percentages.on_scale(column, values, percentages.POINTS)
    is_code = np.isnan(without_codes(shown, [code.rstrip("% ") for code in codes]))
    return np.where(column.has_percent_format & is_code, np.nan, values)
