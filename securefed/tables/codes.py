"""Notices a code such as -999 that stands for a missing value, and would pass for a measurement."""

import re
from collections.abc import Collection

import numpy as np

from securefed.option_text import option
from securefed.tables.raw import Values

_LIKE_A_CODE = re.compile(r"-?(9+[6-9]?|88+|77+|66+)(\.9+)?|-[1-9]")
"""Matches the usual codes, such as 99, -999, 998, 888 and -1."""
_MOST_CODES = 3
"""How many of the lowest and of the highest distinct values are examined."""
_MANY_VALUES = 10
_FIRST_ROWS = 1000


def code_warnings(name: str, values: Values, labelled: Collection[float] = ()) -> list[str]:
    """Warn of repeated values that lie far from the rest of a column, and so may be codes for a missing value.

    Args:
        labelled: The values that have labels in a Stata, SPSS or SAS file. Such a value is suspect even if it occurs
            only once.
    """
    if not _may_hold_codes(values, labelled):
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    is_varied = len(distinct) > _MANY_VALUES
    places = range(len(distinct))
    suspects = [
        at
        for at in sorted({*places[:_MOST_CODES], *places[-_MOST_CODES:]})
        if _looks_like_a_code(distinct[at], labelled) or (is_varied and at in (places[0], places[-1]))
    ]
    rest = np.delete(distinct, suspects)
    if len(rest) < 2:
        return []

    def stands_out(value: float, count: int) -> bool:
        # The distance from the other values, as a multiple of their range.
        distance = max(rest[0] - value, value - rest[-1]) / (rest[-1] - rest[0])
        if not _looks_like_a_code(value, labelled):
            return bool(count > 2 and distance > 3)
        # A small negative number among few values may be the end of a scale, such as -1, 0 and 1.
        is_wrongly_negative = value < 0 <= rest[0] and (value <= -7 or (is_varied and distinct[1] >= 0))
        return bool((count > 1 or value in labelled) and (distance > 1 or is_wrongly_negative))

    found = [at for at in suspects if stands_out(distinct[at], counts[at])]
    if not found:
        return []
    listing = " and ".join(f"{distinct[at]:.15g} in {counts[at]:,} of its rows" for at in found)
    return [
        f"{name!r} is {listing}, far from its other values; if that is a code for a missing value, declare it with "
        + option("missing")
    ]


def _may_hold_codes(values: Values, labelled: Collection[float]) -> bool:
    """Clear most columns by their lowest and highest values, which is much faster than sorting them."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    first = values[:_FIRST_ROWS]
    inner = first[(first > low) & (first < high)]
    has_far_ends = len(inner) < _MANY_VALUES or high - low > 4 * np.ptp(inner)
    return bool(has_far_ends or _looks_like_a_code(low, labelled) or _looks_like_a_code(high, labelled))


def _looks_like_a_code(value: float, labelled: Collection[float]) -> bool:
    return (value in labelled and abs(value) > 10) or bool(_LIKE_A_CODE.fullmatch(f"{value:.15g}"))
