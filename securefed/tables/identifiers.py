"""Tells the columns that label a row from those that measure something."""

import re
from functools import lru_cache

import numpy as np

from securefed.tables.raw import Values

_IDENTIFIERS = {"id", "identifier", "mrn", "uuid", "ssn"}
_COUNTERS = {"index", "row", "no", "nr", "pid", "key", "case", "record", "subject", "patient", "participant", "sample"}
_DATES = {"date", "dob", "birthdate", "timestamp", "datetime"}


def label_kind(name: str, values: Values, is_index: bool = False) -> str | None:
    """Say whether a column of numbers holds identifiers or dates."""
    if _DATES.intersection(_words(name)):
        return "dates"
    if any((np.floor(part) < part).any() for part in (values[:100], values)):
        return None
    # A numbered flag, such as ID7, identifies no one.
    if any(map(str.isdigit, _words(name))) and np.isin(values[~np.isnan(values)], (0, 1)).all():
        return None
    if names_an_identifier(name) or name == "redcap_repeat_instance":
        return "identifiers"
    present, is_counter = values[~np.isnan(values)], names_a_counter(name) or (is_index and len(values) >= 10)
    steps = np.diff(np.sort(present) if is_counter else present)
    return "identifiers" if (is_counter and steps.all()) or (len(present) >= 10 and (steps == 1).all()) else None


def names_an_identifier(name: str) -> bool:
    return bool(
        _IDENTIFIERS.intersection(_words(name)) or re.fullmatch(r"(patient|subject|record|case|study)id", name, re.I)
    )


def names_a_counter(name: str) -> bool:
    return bool(_COUNTERS.intersection(_words(name))) or "#" in name or name.startswith("Unnamed: ")


@lru_cache(maxsize=1024)
def _words(name: str) -> tuple[str, ...]:
    return tuple(word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name))
