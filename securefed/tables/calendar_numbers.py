"""Recognises calendar dates that are stored as plain numbers, and so could pass for lengths of time."""

from datetime import datetime

import numpy as np

from securefed.array_types import Matrix

_YEARS = 1900, 2100
_TWENTY_YEARS = 7300
"""In days. Programs count days or seconds from 1899, 1960 or 1970, so a date since 1990 is at least this number."""
_MOST_SPREAD = 4
"""Such counts are all far from 0: the largest is at most this many times the smallest. Follow-up times are not."""
_FORMATS = {"%y%m%d": 6, "%d%m%y": 6, "%m%d%y": 6, "%d%m%Y": 8, "%m%d%Y": 8}
"""The ways to write a date as digits whose numbers are not all far from 0, each with its number of digits."""
_PLACEHOLDERS = [10**digits - 1 for digits in range(3, 9)]
"""These stand for an unknown date, and so does any value up to 1."""
_ENOUGH_VALUES, _MOST_TRIED = 10, 50


def look_like_dates(values: Matrix) -> bool:
    """Say whether the values are years, counts from a program's epoch, or dates in digits such as 20200105."""
    values = values[(values > 1) & ~np.isin(values, _PLACEHOLDERS)]
    if len(values) < 3:
        return False
    low, high = np.quantile(values, [0.01, 0.99], method="nearest")  # a few typing errors should not hide the rest
    if _TWENTY_YEARS <= low < high <= _MOST_SPREAD * low:
        return True
    if len(values) >= _ENOUGH_VALUES and _YEARS[0] <= low < high <= _YEARS[1]:
        return True
    if not 10_000 < high < 10**8:
        return False
    tried = np.unique(values[:_MOST_TRIED])
    if len(tried) < _ENOUGH_VALUES:
        return False
    return any(all(_is_date(value, form) for value in tried.tolist()) for form in _FORMATS)


def _is_date(value: float, form: str) -> bool:
    try:
        day = datetime.strptime(f"{value:0{_FORMATS[form]}.0f}", form)
    except ValueError:
        return False
    return value.is_integer() and _YEARS[0] <= day.year <= _YEARS[1]
