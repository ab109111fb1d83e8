"""Notices a code such as -999 that stands for a missing value, and would pass for a measurement."""

import re
from collections.abc import Collection

import numpy as np

from securefed.option_text import option
from securefed.tables.raw import Values

_LIKE_A_CODE = re.compile(r"-?(9+[6-9]?|88+|77+|66+)(\.9+)?|-[1-9]")
_MOST_CODES, _MANY_VALUES, _PROBE = 3, 10, 1000


def code_warnings(name: str, values: Values, labelled: Collection[float] = ()) -> list[str]:
    """Take the values that a statistics package has labels for. One of those need not be repeated."""

    def looks_like_one(value: float) -> bool:
        return (value in labelled and abs(value) > 10) or bool(_LIKE_A_CODE.fullmatch(f"{value:.15g}"))

    # This clears most columns without sorting them.
    first, low, high = values[:_PROBE], np.fmin.reduce(values), np.fmax.reduce(values)
    inner = first[(first > low) & (first < high)]
    is_wide = len(inner) < _MANY_VALUES or high - low > 4 * np.ptp(inner)
    if not (is_wide or looks_like_one(low) or looks_like_one(high)):
        return []
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    outer = sorted({*range(len(distinct))[:_MOST_CODES], *range(len(distinct))[-_MOST_CODES:]})
    is_varied = len(distinct) > _MANY_VALUES
    suspects = [at for at in outer if looks_like_one(distinct[at]) or (is_varied and at in (outer[0], outer[-1]))]
    if len(rest := np.delete(distinct, suspects)) < 2:
        return []

    def stands_out(value: float, count: int) -> bool:
        widths = max(rest[0] - value, value - rest[-1]) / (rest[-1] - rest[0])
        if not looks_like_one(value):
            return bool(count > 2 and widths > 3)
        is_impossible = value < 0 <= rest[0] and (value <= -7 or (is_varied and distinct[1] >= 0))
        return bool((count > 1 or value in labelled) and (widths > 1 or is_impossible))

    found = [at for at in suspects if stands_out(distinct[at], counts[at])]
    listing = " and ".join(f"{distinct[at]:.15g} in {counts[at]:,} of its rows" for at in found)
    return [
        f"{name!r} is {listing}, far from its other values; if that is a code for a missing value, declare it with "
        + option("missing")
    ] * bool(found)
