"""Finds the column that says whose row each row is, and groups the rows by it. The identifiers never leave the site."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from securefed.array_types import Flags, Indices
from securefed.errors import InputError, quoted, unknown
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells.raw import RawColumn, RawTable
from securefed.tables.identifiers import (
    NamesPatient,
    how_it_names_a_patient,
    names_a_centre,
    names_a_group,
    names_an_identifier,
    names_an_occasion,
    names_rows,
)
from securefed.tables.reading import Reading
from securefed.tables.spelling import MISSING, as_written

_BLANK = -1
_CODES = (-1, -9, -99, -999, -9999)
_WORDS_FOR_UNKNOWN = {"unknown", "unk", "missing", "redacted", "removed", "masked", "anonymous", "xxx", "***"}
PLACEHOLDERS = MISSING | _WORDS_FOR_UNKNOWN | set(map(str, _CODES))
"""What people write, in lower case, in place of an identifier that they do not have."""
_MOST_GROUPS, _ROWS_OF_A_GROUP = 50, 10
"""An identifier with no more different values than this, and so many rows for each, may be a ward's or a trial's."""
_NEARLY_ALL = 0.9
_IF_NO_PATIENT = "say that every row is another patient with " + option("patient", "")


class Identifier(NamedTuple):
    """A table's column of patients' identifiers."""

    name: str
    labels: Indices
    """For each row, a number that only the same patient's rows share."""


def find_identifier(table: RawTable, reading: Reading) -> Identifier | None:
    """Return the column that `patient` names, or else the one that its name and values show to identify patients."""
    if reading.patient is not None:
        return _named_identifier(table, reading)

    found: dict[NamesPatient, list[Identifier]] = {}
    for column, how in _candidates(table, reading):
        candidate = Identifier(column.name, _labels(column))
        # A column called "patient" with two values is a flag, and a "study_id" with one value names the study.
        fewest = 1 if how is NamesPatient.CERTAINLY else 3
        if _count_distinct(candidate.labels) >= fewest:
            found.setdefault(how, []).append(candidate)
    best = min(found, default=None)
    identifier = None if best is None else _the_only_grouping(found[best])
    if identifier and _has_repeats(identifier.labels):
        _check_groups_are_patients(table, identifier, is_certain=best is NamesPatient.CERTAINLY)
    elif best is None or best >= NamesPatient.POSSIBLY:
        for column in _other_identifiers(table, reading):
            labels = _labels(column)
            if _count_distinct(labels) > _MOST_GROUPS and _has_repeats(labels):
                raise _may_be_patients(column.name, "repeats")
    return identifier


def find_identifier_by_name(table: RawTable, reading: Reading) -> Identifier | None:
    """Like `find_identifier`, for differential privacy. Only the header and the options decide, and no row does."""
    if reading.patient is not None:
        return _named_identifier(table, reading)
    candidates = _candidates(table, reading)
    best = min((how for _, how in candidates), default=NamesPatient.DOUBTFULLY)
    columns = [column for column, how in candidates if how is best]
    if best >= NamesPatient.POSSIBLY:
        doubtful = [column for column in _other_identifiers(table, reading) if not names_an_occasion(column.name)]
        if best is NamesPatient.DOUBTFULLY:
            doubtful += columns
        if doubtful:
            raise _may_be_patients(doubtful[0].name, "may repeat, and under privacy no row may decide what it means")
    if len(columns) > 1:
        raise InputError(
            f"{quoted(column.name for column in columns)} all seem to identify patients, and under privacy no row may "
            "decide between them; name the right one with " + option("patient")
        )
    return Identifier(columns[0].name, _labels(columns[0])) if columns else None


def with_own_labels(labels: Indices) -> Indices:
    """Make each row without an identifier a patient of its own."""
    return np.where(labels == _BLANK, -1 - np.arange(len(labels)), labels)


def blank_identifier_warnings(table: RawTable, identifier: Identifier) -> list[str]:
    blank = np.flatnonzero(identifier.labels == _BLANK)
    if not len(blank):
        return []
    return [
        f"{len(blank):,} rows have no value in {identifier.name!r}, so each is protected as a patient of its own; the "
        f"first is {table.place(blank[0])}"
    ]


def patient_labels(table: RawTable, identifier: Identifier | None, reading: Reading, kept: Flags) -> Indices | None:
    """Return the label of each kept row's patient, or None if no patient has several rows.

    Raise if a row lacks the identifier that the other rows have. It may be a row of means, or a further visit.
    """
    if reading.patient == "":
        return None
    _check_rows_are_identified(table, identifier, kept)
    if identifier is None or not _has_repeats(identifier.labels):
        return None
    return with_own_labels(identifier.labels[kept])


def keeping_identifiers_apart(column: RawColumn, cells: pd.Series, reading: Reading) -> RawColumn:
    """Spell out as text any identifiers that a float would merge: very long ones, and those such as 1.1 and 1.10."""
    is_candidate = key(column.name) == key(reading.patient or "") or how_it_names_a_patient(column.name)
    if column.stored is None or not is_candidate:
        return column
    is_long = np.abs(column.stored) >= 2**53
    has_decimals = np.floor(column.stored) < column.stored
    is_inexact = (is_long | has_decimals) & np.isfinite(column.stored)
    if not is_inexact.any():
        return column
    respelled = cells.to_numpy(object, copy=True)
    respelled[is_inexact] = [as_written(cell) for cell in respelled[is_inexact]]
    return RawColumn.of(column.name, pd.Series(respelled, dtype=object), keep_text=True)


def _named_identifier(table: RawTable, reading: Reading) -> Identifier | None:
    if not reading.patient:
        return None
    for column in table.columns:
        if key(column.name) == key(reading.patient):
            return Identifier(column.name, _labels(column))
    raise InputError(unknown("column", reading.patient, [column.name for column in table.columns if column.name]))


def _candidates(table: RawTable, reading: Reading) -> list[tuple[RawColumn, NamesPatient]]:
    """List the columns whose names suit a patient's identifier.

    A column that the schema declares, or that was renamed, counts only by a name that is certain.
    """
    renamed = {key(new) for old, new in reading.rename.items() if how_it_names_a_patient(old) is NamesPatient.CERTAINLY}
    candidates = []
    for column in table.columns:
        how = NamesPatient.CERTAINLY if key(column.name) in renamed else how_it_names_a_patient(column.name)
        if how and (how is NamesPatient.CERTAINLY or column.name not in reading.schema):
            candidates.append((column, how))
    return candidates


def _labels(column: RawColumn) -> Indices:
    """Number the different identifiers from 0. Letter case does not count, and the number 7 is the text "7".

    A placeholder such as "unknown" or -999 is blank.
    """
    labels, numbers = np.full(column.size, _BLANK), np.zeros(0)
    if column.stored is not None:
        labels, numbers = pd.factorize(np.where(np.isin(column.stored, _CODES), np.nan, column.stored))
    if column.codes is None:
        return labels
    of_numbers = pa.array([as_written(float(number)) for number in numbers], column.texts.type)
    label_of_text = pa.concat_arrays([of_numbers, column.lowered]).dictionary_encode().indices.to_numpy()
    is_placeholder = column.among(PLACEHOLDERS)
    label_of_text = np.where(is_placeholder, _BLANK, label_of_text[len(numbers) :])
    return np.where(column.codes < 0, labels, column.per_cell(label_of_text, _BLANK))


def _count_distinct(labels: Indices) -> int:
    return int(np.count_nonzero(np.bincount(labels[labels != _BLANK])))


def _has_repeats(labels: Indices) -> bool:
    return bool(_count_distinct(labels) < np.count_nonzero(labels != _BLANK))


def _the_only_grouping(candidates: list[Identifier]) -> Identifier:
    """Return the fullest of some equally likely identifiers. Raise if they disagree on which rows are one patient's."""
    fullest = min(candidates, key=lambda candidate: np.count_nonzero(candidate.labels == _BLANK))
    for other in candidates:
        if other is fullest:
            continue
        have_both = (fullest.labels != _BLANK) & (other.labels != _BLANK)
        groupings = [pd.factorize(candidate.labels[have_both])[0] for candidate in (fullest, other)]
        if not np.array_equal(*groupings):
            raise InputError(
                f"{quoted([fullest.name, other.name])} both seem to identify patients, but group the rows differently; "
                "name the right one with " + option("patient")
            )
    return fullest


def _other_identifiers(table: RawTable, reading: Reading) -> list[RawColumn]:
    """List the identifiers such as "donor_id", whose names do not say whether they are the patients'."""
    return [
        column
        for column in table.columns
        if names_an_identifier(column.name)
        and column.name not in reading.schema
        and not (how_it_names_a_patient(column.name) or names_a_group(column.name))
    ]


def _check_groups_are_patients(table: RawTable, identifier: Identifier, is_certain: bool) -> None:
    """Raise if the rows that share an identifier may well be of different patients."""
    labels = identifier.labels
    patients = _count_distinct(labels)
    if not is_certain and patients <= min(_MOST_GROUPS, len(labels) / _ROWS_OF_A_GROUP):
        raise _may_be_patients(identifier.name, f"has only {patients} values in {len(labels):,} rows")
    for column in table.columns:
        if names_a_centre(column.name) and column.name != identifier.name:
            pairs = np.column_stack([labels, _labels(column)])
            # A few patients may have moved, but not half of them.
            if len(np.unique(pairs[(pairs != _BLANK).all(axis=1)], axis=0)) > 1.5 * patients:
                raise _may_be_patients(identifier.name, f"seems to start again in each {column.name!r}")


def _may_be_patients(name: str, doubt: str) -> InputError:
    return InputError(
        f"the identifier {name!r} {doubt}; if rows that share it are one patient's, say so with "
        + option("patient", name)
        + ", and otherwise name the right column, or "
        + _IF_NO_PATIENT
    )


def _check_rows_are_identified(table: RawTable, identifier: Identifier | None, kept: Flags) -> None:
    """Raise if a row has neither the patients' identifier nor any other that nearly all the rows have."""
    is_unidentified = kept & (identifier.labels == _BLANK) if identifier else kept.copy()
    names = [identifier.name] if identifier else []
    for column in table.columns:
        if not is_unidentified.any():
            return
        if names_rows(column.name) or (not column.name and column is table.columns[0]):
            labels = _labels(column)
            if _count_distinct(labels[kept]) >= _NEARLY_ALL * kept.sum():
                is_unidentified &= labels == _BLANK
                names.append(column.name)
    if not (names and is_unidentified.any()):
        return
    rows = np.flatnonzero(is_unidentified)
    problem = f"{table.place(rows[0])} has no value in {names[0]!r}, which identifies the other rows"
    if len(rows) > 1:
        problem += f", nor have {len(rows) - 1:,} more"
    raise InputError(f"{problem}; fill it in, delete the row if it is no patient's, or " + _IF_NO_PATIENT)
