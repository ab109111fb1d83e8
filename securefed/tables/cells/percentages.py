"""Puts a column's percentages and plain numbers on one scale: 45% is either 45 points or the fraction 0.45.

A percentage is a text with a percent sign, which is written in points, or a workbook's cell with a percent format,
which is stored as a fraction.
"""

import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.reading import Reading

POINTS, FRACTION = "points", "fraction"
UNIT_OF_SCALE = {POINTS: "%", FRACTION: "fraction"}
"""How a schema declares each scale."""
DECLARE_THE_SCALE = (
    "give the column the unit '%' or 'fraction' in the schema, or say whether 45% is 45 or 0.45 with "
    + option("percent", POINTS)
    + " or "
    + option("percent", FRACTION)
)

_SCALE_OF_UNIT = {
    **dict.fromkeys(("%", "percent", "per cent", "percentage", "percentage points", "pct"), POINTS),
    **dict.fromkeys(("fraction", "proportion"), FRACTION),
}
_LOWEST_BOUND_OF_POINTS = 5
"""An upper bound between 1 and this suits a ratio that may pass 100% as well as it suits a few points."""
_ALIKE = 4
"""Typical values on one scale differ by at most this factor. Weeks and days, which differ by 7, are not alike."""


def declared_scale(name: str, reading: Reading) -> str | None:
    """Return the scale that the schema's unit gives a column, or else the option `percent`, or else the bounds."""
    declared = reading.schema.of(name)
    if scale := _SCALE_OF_UNIT.get(key(declared.unit), reading.percent):
        return scale
    if declared.bounds and declared.bounds[1] <= 1:
        return FRACTION
    if declared.bounds and declared.bounds[1] >= _LOWEST_BOUND_OF_POINTS:
        return POINTS
    return None


def percent_cells(column: RawColumn) -> Flags:
    """Mark the cells that are percentages, if they are numbers at all."""
    has_sign = column.per_cell(column.containing("%"), False)
    return has_sign if column.has_percent_format is None else has_sign | column.has_percent_format


def on_scale(column: RawColumn, values: Values, scale: str) -> Values:
    """Convert each of the column's percentages to this scale. Its plain numbers stay as they are."""
    if scale == FRACTION:
        return np.where(column.per_cell(column.containing("%"), False), converted(values, FRACTION), values)
    if column.has_percent_format is None:
        return values
    return np.where(column.has_percent_format, converted(values, POINTS), values)


def converted(values: Values, scale: str) -> Values:
    """Convert values from the other scale to this one. The rounding makes 0.07 exactly 7, as a bound may be."""
    with np.errstate(over="ignore"):
        return np.round(values * 100, 12) if scale == POINTS else np.round(values / 100, 14)


def on_one_scale(column: RawColumn, values: Values, scale: str | None, table: RawTable) -> tuple[Values, str]:
    """Return a column that has percentages on the declared `scale`, or else on its own, and say which that is.

    Raise if the column also has plain numbers that could be on either scale, or that contradict the declared one.
    """
    is_percent = percent_cells(column)
    is_plain = ~is_percent & (np.abs(values) > 0)
    if not is_plain.any():
        has_signs = (column.containing("%") & ~column.is_word).any()
        scale = scale or (POINTS if has_signs else FRACTION)
        return on_scale(column, values, scale), scale

    in_points = on_scale(column, values, POINTS)
    may_be_fraction = is_plain & (np.abs(values) <= 1)
    plain_scale = scale_of(values[is_plain], in_points[is_percent])
    are_points = not may_be_fraction.any() and plain_scale == POINTS
    if scale == POINTS and plain_scale == FRACTION:
        raise InputError(
            f"the column is declared to hold percentage points, but {values[is_plain][0]:g} on "
            f"{table.place(is_plain.argmax())} seems to be a fraction; write every value as a percentage, or none"
        )
    if scale == FRACTION and are_points:
        raise InputError(
            f"the column is declared to hold fractions, but {values[is_plain][0]:g} on "
            f"{table.place(is_plain.argmax())} is none; write every value as a percentage, or none"
        )
    if not (scale or are_points):
        row = (may_be_fraction if may_be_fraction.any() else is_plain).argmax()
        raise InputError(
            f"the value on {table.place(row)} has no percent sign, though others have, so it could be a fraction; "
            "write every value with the sign, or " + DECLARE_THE_SCALE
        )
    scale = scale or POINTS
    return on_scale(column, values, scale), scale


def scale_of(plain: Values, points: Values) -> str | None:
    """Return the scale on which plain numbers are clearly like these percentages, if there is one."""
    if are_alike(plain, points):
        return POINTS
    return FRACTION if are_alike(plain, points / 100) else None


def are_alike(first: Values, second: Values) -> bool:
    """Say whether two sets of values are of the same typical size. Zeros say nothing of a scale, and do not count."""
    sizes = [np.abs(values[np.abs(values) > 0]) for values in (first, second)]
    if not all(map(len, sizes)):
        return False
    smaller, larger = sorted(map(np.median, sizes))
    return bool(larger <= _ALIKE * smaller)
