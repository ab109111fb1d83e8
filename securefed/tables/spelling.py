"""How people write numbers, truth values and missing values."""

import re
from decimal import Decimal
from string import ascii_lowercase

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "#n/a", "#null!", "<na>", "null", "none", "?", ".", "-", "--", "–", "—"}
    | {f".{mark}" for mark in ascii_lowercase + "_"}  # the kinds of missing value of Stata and SAS
    | {"#nv", "#n/d", "#n/b", "#i/t", "#\u043d/\u0434"}  # Excel's #N/A in other languages
)
TRUTH = {"yes": 1.0, "y": 1.0, "true": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "false": 0.0, "f": 0.0}
SPACES = " \u00a0\u202f\u2009'\u2019"
"""Spaces and apostrophes that separate thousands. Unlike a point or a comma, they cannot be a decimal mark."""
LEADING_ZERO = "0[0-9]+(?:[.,][0-9]*)?"
"""Matches a code such as 031 or 003.1. Neither 0 nor 0.5 is one."""

_YEAR = "(?:19|20)[0-9]{2}"
_MONTH = "(?:0?[1-9]|1[0-2])"
_DAY = r"[0-3]?[0-9](?:st|nd|rd|th|er)?"
_MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?|mär|mrz|mai|okt|dez|ene|abr|ago|dic)"
)
_GAP = "(?:[-/., ']{0,2}| of | de )"
_DATE_FORMS = (
    "[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}",  # 2020-01-05 and 5/1/20
    f"{_YEAR}[.]? {_MONTH}[.]? {_DAY}[.]?|{_DAY}[.]? {_MONTH}[.]? {_YEAR}",
    f"{_YEAR}[01][0-9][0-3][0-9]|[0-3][0-9][0-3][0-9]{_YEAR}",  # 20200105, where it is not read as a number
    rf"{_DAY}{_GAP}\pL{{3,}}{_GAP}{_YEAR}(?: ?\pL[.])?|\pL{{3,}}{_GAP}{_DAY}, ?{_YEAR}",  # with any month's name
    f"(?:{_DAY}{_GAP}{_MONTH_NAME}|{_MONTH_NAME}[-/. ]+{_DAY})(?:{_GAP}(?:{_YEAR}|[0-9]{{2}}))?",  # 05JAN20 and Jan 5
    f"{_MONTH_NAME}{_GAP}(?:{_YEAR}|[0-9]{{2}})|{_YEAR}{_GAP}{_MONTH_NAME}(?:{_GAP}{_DAY})?",
    f"{_YEAR}[-/m]{_MONTH}|{_MONTH}[-/.]{_YEAR}|{_YEAR}-[0-3][0-9]{{2}}",  # a month, and a day of the year
    f"{_YEAR}[- ]?(?:w[0-9]{{1,2}}(?:-?[1-7])?|q[1-4])|q[1-4][-/ ]?{_YEAR}",  # a week, and a quarter
    f"{_YEAR}[年년] ?{_MONTH}[月월](?: ?{_DAY}[日일])?",
    f"{_YEAR}-[0-9-]{{5}}/{_YEAR}-[0-9-]{{5}}",  # a week, as pandas writes it
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? |\pL+, "
DATE = (
    f"(?i:(?:{_WEEKDAY})?(?:{'|'.join(_DATE_FORMS)})(?:(?:,? |[T:_]).*)?"
    f"|[0-9]{{1,2}}:[0-9]{{2}}.*|(?:{_WEEKDAY}){_MONTH_NAME} +{_DAY} .*)"
)
"""Matches a date or a time of day. It is in the syntax of Arrow's regular expressions."""


def number_pattern(decimal: str) -> str:
    """Return a regular expression for a number with this decimal mark, such as -1,234.5 or 45%."""
    other = "," if decimal == "." else "."
    in_threes = rf"[1-9][0-9]{{0,2}}(?:[{other}{SPACES}][0-9]{{3}})+"
    in_lakhs = rf"[1-9][0-9]?(?:[{other}][0-9]{{2}})+[{other}][0-9]{{3}}"  # as in India: 12,34,567
    whole = f"(?:[0-9]+|{in_threes}|{in_lakhs})"
    return rf"[-+−]?(?:{whole}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:[eE][-+]?[0-9]+)?(?:[{SPACES}]?%)?"


_NUMBER = re.compile(f"{number_pattern('.')}|{number_pattern(',')}")


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def is_number(cell: object) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip())) if isinstance(cell, str) else isinstance(cell, int | float)


def is_label(cell: object) -> bool:
    """Say whether a cell holds words, as opposed to a number or a missing value."""
    return isinstance(cell, str) and cell.strip().casefold() not in MISSING and not is_number(cell)


def as_written(cell: object) -> str:
    """Spell a stored cell as a person would. Workbooks, and columns with a missing value, store 2 as 2.0."""
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    if type(cell) is int:
        return str(Decimal(cell))  # `str` refuses an integer of thousands of digits
    return "" if cell is None else str(cell)
