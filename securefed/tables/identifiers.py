"""Recognises columns of identifiers and dates, which look like numbers but measure nothing."""

import re
from functools import lru_cache

import numpy as np

from securefed.tables.raw import Values

_IDENTIFIERS = {"id", "identifier", "mrn", "uuid", "ssn"}
_COUNTERS = {"index", "row", "no", "nr", "pid", "key", "case", "record", "subject", "patient", "participant", "sample"}
_DATES = {"date", "dob", "birthdate", "timestamp", "datetime"}


def non_measurement_kind(name: str, values: Values, is_index: bool = False) -> str | None:
    """Return "identifiers" or "dates" if a column of numbers seems to hold those, and None if it measures something.

    Args:
        is_index: The column was a DataFrame's index.
    """
    if _DATES.intersection(_words(name)):
        return "dates"
    has_fractions = any((np.floor(some) < some).any() for some in (values[:100], values))
    if has_fractions:
        return None
    # A numbered flag, such as ID7, identifies no one.
    if any(map(str.isdigit, _words(name))) and np.isin(values[~np.isnan(values)], (0, 1)).all():
        return None
    if names_an_identifier(name) or name == "redcap_repeat_instance":
        return "identifiers"
    present = values[~np.isnan(values)]
    if names_a_counter(name) or (is_index and len(values) >= 10):
        is_identifier = bool(np.diff(np.sort(present)).all())  # no value repeats
    else:
        is_identifier = len(present) >= 10 and bool((np.diff(present) == 1).all())
    return "identifiers" if is_identifier else None


def names_an_identifier(name: str) -> bool:
    """Say whether a name such as "MRN" or "PatientID" marks an identifier, whatever the column holds."""
    return bool(
        _IDENTIFIERS.intersection(_words(name)) or re.fullmatch(r"(patient|subject|record|case|study)id", name, re.I)
    )


def names_a_counter(name: str) -> bool:
    """Say whether a name such as "record" or "case no" marks an identifier, provided that no value repeats."""
    return bool(_COUNTERS.intersection(_words(name))) or "#" in name or name.startswith("Unnamed: ")


@lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    """Split a name into its words in lower case. "PatientID_2" gives "patient", "id" and "2"."""
    return tuple(word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name))
