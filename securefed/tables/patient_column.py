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
from securefed.tables.identifiers import NamesPatient, how_it_names_a_patient, names_an_identifier, names_rows
from securefed.tables.reading import Reading
from securefed.tables.spelling import MISSING, as_written

_BLANK = -1
_MOST_GROUPS = 50
"""An identifier with no more different values than this is taken for that of a ward, a drug or the like."""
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
        column = _named_column(table, reading.patient)
        return None if column is None else Identifier(column.name, _labels(column))

    found: dict[NamesPatient, list[Identifier]] = {}
    for column, how in _candidates(table, reading):
        candidate = Identifier(column.name, _labels(column))
        # A column called "patient" with two values is a flag, and a "study_id" with one value names the study.
        fewest = 1 if how is NamesPatient.CERTAINLY else 3
        if _count_distinct(candidate.labels) >= fewest:
            found.setdefault(how, []).append(candidate)
    if not found:
        _check_no_other_identifier_repeats(table, reading)
        return None
    return _the_only_grouping(found[min(found)])


def find_identifier_by_name(table: RawTable, reading: Reading) -> Identifier | None:
    """Like `find_identifier`, for differential privacy. Only the header and the options decide, and no row does.

    The rows without an identifier may all be one person's, and so count as one patient.
    """
    if reading.patient is not None:
        column = _named_column(table, reading.patient)
    else:
        column, _ = min(_candidates(table, reading), key=lambda candidate: candidate[1], default=(None, None))
    return None if column is None else Identifier(column.name, _labels(column))


def patient_labels(table: RawTable, identifier: Identifier | None, reading: Reading, kept: Flags) -> Indices | None:
    """Return the label of each kept row's patient, or None if no patient has several rows.

    Raise if a row lacks the identifier that the other rows have. It may be a row of means, or a further visit.
    """
    if reading.patient == "":
        return None
    _check_rows_are_identified(table, identifier, kept)
    if identifier is None or not _has_repeats(identifier.labels):
        return None
    labels = identifier.labels[kept]
    # Such a row has some other identifier, and so is a patient of its own.
    is_blank = labels == _BLANK
    labels[is_blank] = -1 - np.arange(is_blank.sum())
    return labels


def keeping_identifiers_apart(column: RawColumn, cells: pd.Series, reading: Reading) -> RawColumn:
    """Spell out as text any identifiers that are too long for a float, which would merge them."""
    is_candidate = key(column.name) == key(reading.patient or "") or how_it_names_a_patient(column.name)
    if column.stored is None or not is_candidate:
        return column
    is_long = (np.abs(column.stored) >= 2**53) & np.isfinite(column.stored)
    if not is_long.any():
        return column
    respelled = cells.to_numpy(object, copy=True)
    respelled[is_long] = [as_written(cell) for cell in respelled[is_long]]
    return RawColumn.of(column.name, pd.Series(respelled, dtype=object), keep_text=True)


def _named_column(table: RawTable, name: str) -> RawColumn | None:
    if not name:
        return None
    for column in table.columns:
        if key(column.name) == key(name):
            return column
    raise InputError(unknown("column", name, [column.name for column in table.columns if column.name]))


def _candidates(table: RawTable, reading: Reading) -> list[tuple[RawColumn, NamesPatient]]:
    """List the columns whose names suit a patient's identifier. One that the schema declares needs a certain name."""
    candidates = []
    for column in table.columns:
        how = how_it_names_a_patient(column.name)
        if how and (how is NamesPatient.CERTAINLY or column.name not in reading.schema):
            candidates.append((column, how))
    return candidates


def _labels(column: RawColumn) -> Indices:
    """Number the different identifiers from 0. Letter case does not count, and the number 7 is the text "7"."""
    labels, numbers = np.full(column.size, _BLANK), np.zeros(0)
    if column.stored is not None:
        labels, numbers = pd.factorize(column.stored)
    if column.codes is None:
        return labels
    of_numbers = pa.array([as_written(float(number)) for number in numbers], column.texts.type)
    label_of_text = pa.concat_arrays([of_numbers, column.lowered]).dictionary_encode().indices.to_numpy()
    label_of_text = np.where(column.among(MISSING), _BLANK, label_of_text[len(numbers) :])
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


def _check_no_other_identifier_repeats(table: RawTable, reading: Reading) -> None:
    """Raise if a column such as "donor_id" repeats, and has so many values that they could stand for patients."""
    for column in table.columns:
        if not names_an_identifier(column.name) or column.name in reading.schema:
            continue
        labels = _labels(column)
        if _count_distinct(labels) > _MOST_GROUPS and _has_repeats(labels):
            raise InputError(
                f"the identifier {column.name!r} repeats; if rows that share it are one patient's, say so with "
                + option("patient", column.name)
                + ", and otherwise "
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
