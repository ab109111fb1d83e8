"""Codes such as -999 that stand for a missing value: removes the declared ones, and notices others."""

import re

import numpy as np
import pandas as pd

from securefed.option_text import option
from securefed.tables.cells.raw import Values
from securefed.tables.cells.widths import as_typed, is_among

_LIKE_A_CODE = re.compile(r"-?(9+[6-9]?|88+|77+|66+)(\.9+)?|-[1-9]")
"""Matches the usual codes, such as 99, -999, 998, 888 and -1."""
_MOST_CODES = 3
"""How many of the lowest and of the highest distinct values are examined."""
_MANY_VALUES = 10
_FIRST_ROWS = 1000


def looks_like_a_code(value: float) -> bool:
    return bool(_LIKE_A_CODE.fullmatch(f"{as_typed(value):.15g}"))


def without_codes(values: Values, codes: list[str], width: int = 8) -> Values:
    """Replace with NaN each value that stands for one of the user's codes. `is_among` explains `width`."""
    if not codes:
        return values
    numbers = pd.to_numeric(pd.Series([code.replace(",", ".") for code in codes], dtype=object), errors="coerce")
    return np.where(is_among(values, numbers.dropna().astype(float), width), np.nan, values)


def code_warnings(name: str, values: Values) -> list[str]:
    """Warn of repeated values that lie far from the rest of a column, and so may be codes for a missing value."""
    if not _may_hold_codes(values):
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_varied = len(distinct) > _MANY_VALUES
    places = range(len(distinct))
    suspects = [
        at
        for at in sorted({*places[:_MOST_CODES], *places[-_MOST_CODES:]})
        if looks_like_a_code(distinct[at]) or (is_varied and at in (places[0], places[-1]))
    ]
    rest = np.delete(distinct, suspects)
    if len(rest) < 2:
        return []

    def stands_out(value: float, count: int) -> bool:
        # The distance from the other values, as a multiple of their range.
        distance = max(rest[0] - value, value - rest[-1]) / (rest[-1] - rest[0])
        if not looks_like_a_code(value):
            return bool(count > 2 and distance > 3)
        # A small negative number among few values may be the end of a scale, such as -1, 0 and 1.
        is_wrongly_negative = value < 0 <= rest[0] and (value <= -7 or (is_varied and distinct[1] >= 0))
        return bool(count > 1 and (distance > 1 or is_wrongly_negative))

    found = [at for at in suspects if stands_out(distinct[at], counts[at])]
    if not found:
        return []
    listing = " and ".join(f"{distinct[at]:.15g} in {counts[at]:,} of its rows" for at in found)
    return [
        f"{name!r} is {listing}, far from its other values; if that is a code for a missing value, declare it with "
        + option("missing")
    ]


def _may_hold_codes(values: Values) -> bool:
    """Clear most columns by their lowest and highest values, which is much faster than sorting them."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    first = values[:_FIRST_ROWS]
    inner = first[(first > low) & (first < high)]
    has_far_ends = len(inner) < _MANY_VALUES or high - low > 4 * np.ptp(inner)
    return bool(has_far_ends or looks_like_a_code(low) or looks_like_a_code(high))
