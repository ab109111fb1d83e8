"""Recognises columns of identifiers and dates, which look like numbers but measure nothing."""

import re
from enum import IntEnum
from functools import lru_cache

import numpy as np

from securefed.names import key
from securefed.tables.cells.raw import Values

_IDENTIFIERS = {"id", "identifier", "mrn", "uuid", "ssn"}
_COUNTERS = {"index", "row", "no", "nr", "pid", "key", "case", "record", "subject", "patient", "participant", "sample"}
_DATES = {"date", "dob", "birthdate", "timestamp", "datetime"}
_LENGTHS_OF_TIME = {"hours", "days", "weeks", "months", "years", "from", "since", "to", "until", "diff", "difference"}

# These patterns match a name's words, joined without anything between them.
_PERSON = "(patient|subject|subj|participant|person|individual)"
_NUMBER = "(id|identifier|uuid|no|nr|nbr|num|number|code|key)"
_KIND = "(u|unique|study|local|new|old|original|anon|pseudo|deid|masked|enc|hash|hashed)"
_PATIENTS_NUMBER = (
    f"{_KIND}?(({_PERSON}|pat|pt)({_NUMBER}|name|hash|barcode|token)|(id|identifier){_PERSON}"
    f"|(patient)?(mrn|ssn|nhs|medicalrecord){_NUMBER}?){_KIND}?"
)
_ROWS_NUMBER = f"id{_NUMBER}?|identifier|uuid|uid|rid|eid|seqn|record|(record|case|unique){_NUMBER}"
_PATIENT_OR_PLACE = f"study{_NUMBER}|hospital(no|nr|num|number)"

_CENTRES = {"site", "siteid", "centre", "center", "hospital", "clinic", "practice", "country", "trial", "study"}
_GROUPS = _CENTRES | {"ward", "unit", "doctor", "physician", "surgeon", "provider", "drug", "batch", "region", "group"}
_OCCASIONS = {"visit", "encounter", "admission", "stay", "episode", "sample", "specimen", "row", "event"}


class NamesPatient(IntEnum):
    """How surely a column's name marks it as the patients' identifier, from the most sure to the least."""

    CERTAINLY = 1
    """Such as "patient_id", "MRN" or "USUBJID"."""
    PROBABLY = 2
    """Such as "subject"."""
    POSSIBLY = 3
    """Such as "id" or "record_id", which may instead number the rows."""
    DOUBTFULLY = 4
    """Such as "study_id" or "hospital number", which may instead be a study's or a hospital's own."""


def how_it_names_a_patient(name: str) -> NamesPatient | None:
    """Return None for any other name, including that of another thing's identifier, such as "ward_id"."""
    joined = "".join(words_of(name.replace("#", " no")))
    patterns = {
        NamesPatient.CERTAINLY: _PATIENTS_NUMBER,
        NamesPatient.PROBABLY: f"{_PERSON}|pid",
        NamesPatient.POSSIBLY: _ROWS_NUMBER,
        NamesPatient.DOUBTFULLY: _PATIENT_OR_PLACE,
    }
    return next((how for how, pattern in patterns.items() if re.fullmatch(pattern, joined)), None)


def names_a_centre(name: str) -> bool:
    """Say whether a name such as "centre" or "site_id" marks the place at which patients may have been numbered."""
    return any(word in _CENTRES for word in words_of(name)[:1]) and len(words_of(name)) <= 2


def names_a_group(name: str) -> bool:
    """Say whether a name such as "ward_id" marks something that many patients share."""
    return not _GROUPS.isdisjoint(words_of(name))


def names_an_occasion(name: str) -> bool:
    """Say whether a name such as "visit_id" marks something of which a patient has many."""
    return not _OCCASIONS.isdisjoint(words_of(name))


def non_measurement_kind(name: str, values: Values, is_index: bool = False) -> str | None:
    """Return "identifiers" or "dates" if a column of numbers seems to hold those, and None if it measures something.

    Args:
        is_index: The column was a DataFrame's index.
    """
    if _DATES.intersection(words_of(name)):
        return "dates"
    has_fractions = any((np.floor(some) < some).any() for some in (values[:100], values))
    if has_fractions:
        return None
    # A numbered flag, such as ID7, identifies no one.
    if any(map(str.isdigit, words_of(name))) and np.isin(values[~np.isnan(values)], (0, 1)).all():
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
        _IDENTIFIERS.intersection(words_of(name)) or re.fullmatch(r"(patient|subject|record|case|study)id", name, re.I)
    )


def names_a_counter(name: str) -> bool:
    """Say whether a name such as "record" or "case no" marks an identifier, provided that no value repeats."""
    return bool(_COUNTERS.intersection(words_of(name))) or "#" in name or name.startswith("Unnamed: ")


def names_a_date(name: str) -> bool:
    """Say whether a name such as "death_date" or "date of death" marks a date, and "days_to_date" does not."""
    words = set(words_of(name))
    return bool(words & _DATES) and not words & _LENGTHS_OF_TIME


def names_rows(name: str) -> bool:
    """Say whether a name suits a column that tells the rows or the patients apart."""
    return names_an_identifier(name) or (names_a_counter(name) and len(key(name).split()) <= 2)


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    """Split a name into its words in lower case. "PatientID_2" gives "patient", "id" and "2"."""
    return tuple(word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+", name))
