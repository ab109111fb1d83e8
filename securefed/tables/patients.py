"""Which of the rows below a header are patients."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.names import key
from securefed.tables.identifiers import label_kind, names_a_counter, names_an_identifier
from securefed.tables.raw import Flags, Positions, RawColumn, RawTable, Values
from securefed.tables.spelling import MISSING, is_label, is_number
from securefed.tables.summaries import find_summaries

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)
_MOST_WITNESSES, _PROBE, _FEW, _MANY = 16, 200, 10, 30


def without_filler(table: RawTable, header: Sequence[str]) -> RawTable:
    """Leave out a file's blank rows, repeated headers, comments, and the notes or totals at its end."""
    columns, everyone = table.columns, np.arange(len(table.lines))
    is_filler = np.zeros(len(everyone), bool)
    is_filler[_blank_in(columns, everyone)] = True
    named = [(column, name) for column, name in zip(columns, header, strict=True) if is_label(name)]
    if named and all(column.codes is not None for column, _ in named):
        repeats = [
            column.per_cell(column.among([name.strip().lower(), f"# {name}".lower()]), False) for column, name in named
        ]
        is_filler |= np.all(repeats, axis=0)
    if columns and (is_marked := columns[0].matching("#.*") & columns[0].is_word).any():
        for row in np.flatnonzero(columns[0].per_cell(is_marked, False)).tolist():
            # A patient's number may begin so too.
            is_remark = columns[0].text_at(row)[:2].strip() == "#" and columns[-1].is_blank(np.array([row]))[0]
            is_filler[row] |= (
                is_remark or (table.delimiter == " " and columns[0].text_at(row) == "#") or not _has_number(table, row)
            )
    table = table.take(~is_filler)
    end = len(table.lines)
    while end and _is_closing(table, end - 1):
        end -= 1
    if not end:
        raise InputError("it has no rows of data below its header")
    if end == len(table.lines):
        return table
    return table.without(
        np.arange(end, len(table.lines)), f"the notes or totals from {table.place(end)} on were left out"
    )


def without_summaries(table: RawTable) -> RawTable:
    """The same rows go whichever columns are asked about, since the file's own first columns decide."""
    labelled = np.zeros(len(table.lines), bool)
    for column in table.columns:
        if column.codes is not None:
            labelled |= column.per_cell(_odd_labels(column), False)
    found = find_summaries(sorted(_measurements(table), key=lambda values: -len(np.unique(values[:_PROBE]))), labelled)
    said = "; ".join(f"{table.place(row)} holds each column's {what}" for row, what in islice(found.items(), 3))
    more = f"; so do {len(found) - 3:,} more" * (len(found) > 3)
    table = table.without(np.array([*found], int), f"rows that are no patient were left out: {said}{more}")
    return replace(table, warnings=[*table.warnings, *_strangers(table)])


def empty_rows(table: RawTable, read: Iterable[Values]) -> Positions:
    """Find the rows without a value in the columns that are read, if they are further forms of a patient or empty."""
    rows = np.arange(len(table.lines))
    for values in read:
        if not len(rows := rows[np.isnan(values if len(rows) == len(values) else values[rows])]):
            return rows
    is_empty = np.all([np.isnan(values[rows]) for values in _measurements(table)] or [rows < 0], axis=0)
    for column in islice((column for column in table.columns if _names_people(column.name)), 1):
        people = pd.Series(column.numbers(".") if column.codes is None else column.codes)
        is_empty |= people.duplicated(keep=False).to_numpy()[rows] & ~column.is_blank(rows)
    return np.asarray(rows[is_empty])


def _blank_in(columns: Sequence[RawColumn], rows: Positions) -> Positions:
    for column in columns:
        if len(rows):
            rows = rows[column.is_blank(rows)]
    return rows


def _has_number(table: RawTable, row: int) -> bool:
    return any(
        is_number(column.text_at(row)) or (column.stored is not None and not np.isnan(column.stored[row]))
        for column in table.columns
    )


def _is_closing(table: RawTable, row: int) -> bool:
    """Whether one of the last rows is a note or is called a total. A word that patients' rows have too is neither."""
    at = np.array([row])
    filled = [place for place, column in enumerate(table.columns) if not column.is_blank(at)[0]]
    first = table.columns[filled[0]]
    if (
        first.codes is None
        or (code := first.codes[row]) < 0
        or not first.is_word[code]
        or first.text_at(row)[0].isdigit()
    ):
        return False
    is_note = 2 * (filled[-1] + 1) <= len(table.columns) and not _has_number(table, row)
    is_total = bool(_SUMMARY.fullmatch(first.text_at(row)))
    return is_note or (is_total and (first.counts[code] == 1 or _odd_labels(first)[code]))


def _measurements(table: RawTable) -> list[Values]:
    found = []
    for column in table.columns:
        if column.name and (column.stored is not None or 2 * column.counts[column.is_word].sum() < column.counts.sum()):
            marks = ",." if table.delimiter == ";" else ".,"
            mark = max(marks, key=lambda mark: np.isfinite(column.spelled[mark]).sum()) if len(column.texts) else "."
            values = column.numbers(mark)
            # Judged away from the ends, where a summary would hide that the column only numbers the rows.
            middle = values[len(values) // 4 :][: min(len(values) // 2, _PROBE)]
            if not (label_kind(column.name, middle) or np.isnan(values).all()):
                found.append(values)
        if len(found) == _MOST_WITNESSES:
            break
    return found


def _odd_labels(column: RawColumn) -> Flags:
    """Mark the texts that do not belong: words among numbers, codes or dates, and a level that stands alone."""
    words, counts = column.is_word, column.counts
    numbers = counts[~words & ~column.among(MISSING)].sum() + (
        0 if column.stored is None else np.isfinite(column.stored).sum()
    )
    if counts[words].sum() < numbers:
        return words
    is_serial = len(counts) > counts.sum() / 2
    odd = words & (~column.matching("(?s).*[0-9].*") if is_serial else (counts == 1) & (counts.sum() >= _MANY))
    return np.asarray(odd & (2 * counts[odd].sum() < counts.sum()))


def _strangers(table: RawTable) -> list[str]:
    """Warn of a row that has a word in place of a patient's number, though its values summarise nothing."""
    for column in table.columns:
        if column.codes is not None and (_names_people(column.name) or not column.name):
            odd = column.is_word & ~column.matching("(?s).*[0-9].*")
            if 0 < column.counts[odd].sum() <= min(_FEW, column.size // _FEW):
                row = int(column.per_cell(odd, False).argmax())
                return [
                    f"{table.place(row)} is labelled {column.text_at(row)[:40]!r}, unlike the other rows, and was read "
                    "as a patient; delete it if it is none"
                ]
    return []


def _names_people(name: str) -> bool:
    return names_an_identifier(name) or (names_a_counter(name) and len(key(name).split()) <= 2)
