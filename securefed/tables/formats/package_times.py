"""Turns the numbers that a Stata, SPSS or SAS file formats as dates or durations into those.

pyreadstat's own conversion stops at one impossible date, knows fewer formats, and drops the days of a duration.
"""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

from securefed.tables.formats.stored_times import DATE_SECONDS, DAY, DURATION_SECONDS

_SINCE_1960 = -3_653 * DAY
_SINCE_1582 = -141_428 * DAY
_YEAR = 365.2425 * DAY


class _Scale(NamedTuple):
    seconds: float
    """How long one unit is."""
    origin: int | None
    """The date that 0 stands for, in seconds since 1970. None for a duration."""


_WIDTH = r"[0-9]*\.?[0-9]*"
_STATA = {
    "%-?t[cC].*": _Scale(1e-3, _SINCE_1960),
    "%-?(t[db]|d).*": _Scale(DAY, _SINCE_1960),
    # A week, month, quarter or half year becomes a date within it. A year, %ty, is stored as itself and stays a number.
    "%-?tw.*": _Scale(_YEAR / 52, _SINCE_1960 + 3 * DAY),
    "%-?tm.*": _Scale(_YEAR / 12, _SINCE_1960 + 14 * DAY),
    "%-?tq.*": _Scale(_YEAR / 4, _SINCE_1960 + 14 * DAY),
    "%-?th.*": _Scale(_YEAR / 2, _SINCE_1960 + 14 * DAY),
}
_SPSS = {
    f"([AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR){_WIDTH}": _Scale(1, _SINCE_1582),
    f"[DM]?TIME{_WIDTH}": _Scale(1, None),
}
_SAS = {
    "(?i)(DATE|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|MONYY|YYMON|(WEEK|WORD)DAT[EX]|JULIAN|NLDATE|YEAR"
    f"|(IS|E|B)8601DA){_WIDTH}": _Scale(DAY, _SINCE_1960),
    f"(?i)(DATETIME|DATEAMPM|MDYAMPM|DTDATE|DTMONYY|NLDATM|TOD|TIMEAMPM|(IS|E|B)8601(D[TNZ]|T[MZ])){_WIDTH}": _Scale(
        1, _SINCE_1960
    ),
    f"(?i)(TIME|HHMM|MMSS|HOUR){_WIDTH}": _Scale(1, None),
}
_SCALES = {"dta": _STATA, "sav": _SPSS, "por": _SPSS, "sas7bdat": _SAS, "xport": _SAS}


def as_times(numbers: pd.Series, package: str, shown_as: str) -> pd.Series:
    """Return a column as dates or durations, if it has such a format. An impossible one becomes a missing value."""
    scale = next((scale for pattern, scale in _SCALES[package].items() if re.fullmatch(pattern, shown_as)), None)
    if scale is None:
        return numbers
    first, last = DURATION_SECONDS if scale.origin is None else DATE_SECONDS
    origin = scale.origin or 0
    stored = numbers.to_numpy(np.float64, na_value=np.nan)
    is_possible = (stored >= (first - origin) / scale.seconds) & (stored <= (last - origin) / scale.seconds)
    seconds = np.where(is_possible, stored, np.nan) * scale.seconds + origin
    times = np.round(seconds * 1e6).astype("timedelta64[us]" if scale.origin is None else "datetime64[us]")
    return pd.Series(times, numbers.index)
