"""Removes the rows below a header that are not patients, such as comments, footnotes and totals."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from securefed.array_types import Flags, Indices
from securefed.errors import InputError
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.identifiers import names_rows, non_measurement_kind
from securefed.tables.spelling import MISSING, is_label, is_number
from securefed.tables.summaries import find_summaries

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_MOST_MEASUREMENTS = 16
"""How many columns are searched for summary rows."""
_SAMPLED_ROWS = 200
_MANY_ROWS = 30
_MOST_UNUSUAL_IDENTIFIERS = 10
_HAS_A_DIGIT = "(?s).*[0-9].*"


def without_filler(table: RawTable, header: Sequence[str]) -> RawTable:
    """Leave out a file's blank rows, repeated headers, comments, and the notes or totals at its end."""
    is_filler = _repeated_headers(table, header)
    is_filler[_blank_rows(table)] = True
    is_filler[_comment_rows(table)] = True
    table = table.take(~is_filler)

    end = len(table.lines)
    while end and _is_footer(table, end - 1):
        end -= 1
    if not end:
        raise InputError("the table has no rows of data below its header; check that it was exported in full")
    if end == len(table.lines):
        return table
    return table.without(
        np.arange(end, len(table.lines)), f"the notes or totals from {table.place(end)} on were left out"
    )


def without_summaries(table: RawTable) -> RawTable:
    """Leave out rows of sums, means and the like, with a warning.

    The table's own first measurements decide, so the same rows go whichever columns a question asks about.
    """
    is_labelled = np.zeros(len(table.lines), bool)
    for column in table.columns:
        if column.codes is not None:
            is_labelled |= column.per_cell(_out_of_place_words(column), False)
    most_varied_first = sorted(_measurements(table), key=lambda values: -len(np.unique(values[:_SAMPLED_ROWS])))
    found = find_summaries(most_varied_first, is_labelled)

    examples = [f"{table.place(row)} holds each column's {found[row]}" for row in list(found)[:3]]
    if len(found) > 3:
        examples.append(f"so do {len(found) - 3:,} more")
    table = table.without(np.array([*found], int), "rows that are no patient were left out: " + "; ".join(examples))
    return replace(table, warnings=[*table.warnings, *_unusual_identifier_warnings(table)])


def empty_rows(table: RawTable, read: Iterable[Values]) -> Indices:
    """Find the rows that have no value in the columns that are `read`, and are not patients with missing values.

    Such a row either has no measurement at all, or repeats another row's identifier, as a REDCap export does for each
    further form of a patient.
    """
    rows = np.arange(len(table.lines))
    for values in read:
        in_rows = values if len(rows) == len(values) else values[rows]  # avoids a copy of a whole column
        rows = rows[np.isnan(in_rows)]
        if not len(rows):
            return rows
    measurements = _measurements(table)
    is_empty = np.zeros(len(rows), bool)
    if measurements:
        is_empty |= np.all([np.isnan(values[rows]) for values in measurements], axis=0)
    identifier = next((column for column in table.columns if names_rows(column.name)), None)
    if identifier is not None:
        people = pd.Series(identifier.numbers(".") if identifier.codes is None else identifier.codes)
        is_empty |= people.duplicated(keep=False).to_numpy()[rows] & ~identifier.is_blank(rows)
    return np.asarray(rows[is_empty])


def _blank_rows(table: RawTable) -> Indices:
    rows = np.arange(len(table.lines))
    for column in table.columns:
        if len(rows):
            rows = rows[column.is_blank(rows)]
    return rows


def _repeated_headers(table: RawTable, header: Sequence[str]) -> Flags:
    """Mark the rows that repeat the header, as where several exports were pasted together."""
    named = [(column, name) for column, name in zip(table.columns, header, strict=True) if is_label(name)]
    if not named or any(column.codes is None for column, _ in named):
        return np.zeros(len(table.lines), bool)
    has_name = [
        column.per_cell(column.among([name.strip().lower(), f"# {name}".lower()]), False) for column, name in named
    ]
    return np.asarray(np.all(has_name, axis=0))


def _comment_rows(table: RawTable) -> list[int]:
    """List the rows that start with # and are comments. A patient's number, such as #A-12, may start that way too."""
    if not table.columns:
        return []
    first, last = table.columns[0], table.columns[-1]
    starts_with_hash = first.matching("#.*") & first.is_word
    if not starts_with_hash.any():
        return []
    comments = []
    for row in np.flatnonzero(first.per_cell(starts_with_hash, False)).tolist():
        text = first.text_at(row)
        is_short_remark = text[:2].strip() == "#" and last.is_blank(np.array([row]))[0]
        is_spaced_remark = table.delimiter == " " and text == "#"
        if is_short_remark or is_spaced_remark or not _has_number(table, row):
            comments.append(row)
    return comments


def _has_number(table: RawTable, row: int) -> bool:
    return any(
        is_number(column.text_at(row)) or (column.stored is not None and not np.isnan(column.stored[row]))
        for column in table.columns
    )


def _is_footer(table: RawTable, row: int) -> bool:
    """Say whether one of the last rows is a note, or is called a total.

    A word that patients' rows have too, such as "total" for a kind of resection, does not make a row a total.
    """
    at = np.array([row])
    filled = [place for place, column in enumerate(table.columns) if not column.is_blank(at)[0]]
    first = table.columns[filled[0]]
    code = -1 if first.codes is None else first.codes[row]
    if code < 0 or not first.is_word[code] or first.text_at(row)[0].isdigit():
        return False
    is_note = 2 * (filled[-1] + 1) <= len(table.columns) and not _has_number(table, row)
    is_called_total = bool(_SUMMARY.fullmatch(first.text_at(row)))
    return is_note or (is_called_total and (first.counts[code] == 1 or _out_of_place_words(first)[code]))


def _measurements(table: RawTable) -> list[Values]:
    """Return the first few columns that are mostly numbers, and are not identifiers or dates."""
    found = []
    for column in table.columns:
        if not (column.name and _is_mostly_numbers(column)):
            continue
        values = column.numbers(_likely_decimal_mark(column, table.delimiter))
        # Judged away from the ends, where a summary would hide that the column only numbers the rows.
        middle = values[len(values) // 4 :][: min(len(values) // 2, _SAMPLED_ROWS)]
        if not (non_measurement_kind(column.name, middle) or np.isnan(values).all()):
            found.append(values)
        if len(found) == _MOST_MEASUREMENTS:
            break
    return found


def _is_mostly_numbers(column: RawColumn) -> bool:
    return column.stored is not None or bool(2 * column.counts[column.is_word].sum() < column.counts.sum())


def _likely_decimal_mark(column: RawColumn, delimiter: str | None) -> str:
    """Return the mark under which most texts are numbers. In a tie, a file with semicolons has decimal commas."""
    if not len(column.texts):
        return "."
    marks = ",." if delimiter == ";" else ".,"
    return max(marks, key=lambda mark: np.isfinite(column.spelled[mark]).sum())


def _out_of_place_words(column: RawColumn) -> Flags:
    """Mark the texts that may label a summary row: words among numbers, codes or dates, or a one-off level."""
    is_word, counts = column.is_word, column.counts
    numbers = counts[~is_word & ~column.among(MISSING)].sum()
    if column.stored is not None:
        numbers += np.isfinite(column.stored).sum()
    if counts[is_word].sum() < numbers:
        return is_word
    is_mostly_distinct = len(counts) > counts.sum() / 2
    if is_mostly_distinct:
        is_unusual = is_word & ~column.matching(_HAS_A_DIGIT)
    else:
        is_unusual = is_word & (counts == 1) & (counts.sum() >= _MANY_ROWS)
    are_a_minority = 2 * counts[is_unusual].sum() < counts.sum()
    return np.asarray(is_unusual & are_a_minority)


def _unusual_identifier_warnings(table: RawTable) -> list[str]:
    """Warn of a row that has a word in place of a patient's number, although its values summarise nothing."""
    for column in table.columns:
        if column.codes is None or (column.name and not names_rows(column.name)):
            continue
        is_unusual = column.is_word & ~column.matching(_HAS_A_DIGIT)
        if 0 < column.counts[is_unusual].sum() <= min(_MOST_UNUSUAL_IDENTIFIERS, column.size // 10):
            row = int(column.per_cell(is_unusual, False).argmax())
            return [
                f"{table.place(row)} is labelled {column.text_at(row)[:40]!r}, unlike the other rows, and was read "
                "as a patient; delete that row if it is not one"
            ]
    return []
