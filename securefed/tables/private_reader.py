"""Reads a table for a study with differential privacy: each cell by itself, guided only by the schema.

Differential privacy needs one row to have a bounded effect on the answer. The usual reader guesses from a whole column
and refuses a bad cell, so one row could change how all the others are read, or stop the analysis. Here a bad cell
counts as a missing value, and only the site's operator is warned.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from securefed.errors import warn
from securefed.files import concerning
from securefed.names import key
from securefed.option_text import option
from securefed.tables import declared
from securefed.tables.codes import code_warnings
from securefed.tables.columns import Words, level_key, without_codes
from securefed.tables.patient_column import find_identifier_by_name
from securefed.tables.patients import without_summaries
from securefed.tables.raw import RawColumn, RawTable, Values
from securefed.tables.reader import chosen_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Column
from securefed.tables.spelling import MISSING, as_written
from securefed.tables.table import Table

_YES_OR_NO = Column("binary", ("no", "yes"))
_NOTABLY_CLIPPED = 0.05
"""Warn if more than this share of a column lies outside its bounds."""


def read_for_private_study(label: str, table: RawTable, names: Sequence[str], reading: Reading) -> Table:
    """Read those of the named columns that the table has, and warn of doubtful cells. Values are not yet clipped."""
    spelling = {key(name): name for name in names}
    all_rows = np.arange(len(table.lines))
    is_blank_row = np.all([column.is_blank(all_rows) for column in table.columns], axis=0)
    table = table.take(~is_blank_row)
    with concerning(label):
        columns = chosen_columns(table, Reading(columns=names), frozenset(spelling))
        identifier, patient_labels = find_identifier_by_name(table, reading) or (None, None)
    matrix = np.empty((len(table.lines), len(columns)), order="F")
    warnings = list(_summary_row_warnings(table))
    for values, column in zip(matrix.T, columns, strict=True):
        values[:] = _read_column(column, table, reading)
        warnings += _unreadable_cell_warnings(column, values, table, reading)
        warnings += _number_warnings(column, values, table, reading)
    for warning in warnings:
        warn(f"{label}: " + warning)
    return Table(
        tuple(spelling[key(column.name)] for column in columns), matrix, reading.schema, identifier, patient_labels
    )


def _read_column(column: RawColumn, table: RawTable, reading: Reading) -> Values:
    schema = reading.schema.of(column.name)
    codes = reading.codes_for(column.name)
    if schema.bounds is None:
        return _read_levels(column, schema if schema.levels else _YES_OR_NO, codes)

    # A cell that is no number under the expected decimal mark is tried under the other mark.
    mark = reading.decimal or ("," if table.delimiter == ";" else ".")
    other_mark = "." if mark == "," else ","
    values = column.numbers(mark)
    values = np.where(np.isnan(values), column.numbers(other_mark), values)

    is_code = column.per_cell(column.among([key(code) for code in codes]), False)
    values = without_codes(np.where(is_code, np.nan, values), codes)
    if schema.bounds[1] <= 1:
        values = np.where(column.per_cell(column.matching(".*%"), False), values / 100, values)
    if schema.bounds == (0, 1):
        values = np.where(np.isnan(values), _read_levels(column, _YES_OR_NO, codes), values)
    return values


def _read_levels(column: RawColumn, schema: Column, codes: list[str]) -> Values:
    """Return each cell's position among the declared levels, or NaN if it is none of them."""
    positions = declared.positions_by_key(schema)
    for code in set(map(level_key, codes)) - set(map(level_key, schema.levels)):
        positions[code] = np.nan
    from_text = column.per_cell([positions.get(level_key(text), np.nan) for text in column.texts.to_pylist()], np.nan)
    if column.stored is None:
        return from_text
    # A stored number matches a level by its value label, or else by the number itself.
    stored = Words.of(column.stored)
    labels = {text: level_key(label) for text, label in column.label_of_text.items()}
    found = [positions.get(labels.get(text, text), positions.get(text, np.nan)) for text in stored.texts]
    return np.asarray(np.fmax(from_text, stored.recoded(found)))


def _unreadable_cell_warnings(column: RawColumn, values: Values, table: RawTable, reading: Reading) -> Iterator[str]:
    codes = reading.codes_for(column.name)
    is_filled = column.per_cell(~column.among([*MISSING, *map(key, codes)]), False)
    if column.stored is not None:
        is_filled |= ~np.isnan(without_codes(column.stored, codes))
    unread = is_filled & np.isnan(values)
    if not unread.any():
        return
    row = int(unread.argmax())
    cell = column.text_at(row)[:40] or as_written(float(column.numbers(".")[row]))
    if "\ufffd" in cell:
        remedy = "Name the file's encoding with " + option("encoding")
    else:
        remedy = "Correct it, or declare it as a missing value with " + option("missing")
    yield (
        f"{unread.sum():,} of the {len(values):,} cells of {column.name!r} do not fit its kind, "
        f"{reading.schema.of(column.name)}, and count as missing values; the first is {cell!r} on {table.place(row)}. "
        + remedy
    )


def _number_warnings(column: RawColumn, values: Values, table: RawTable, reading: Reading) -> Iterator[str]:
    name = column.name
    schema = reading.schema.of(name)
    present = values[~np.isnan(values)]
    if schema.bounds is None or not len(present):
        return
    clipped = np.mean((present < schema.bounds[0]) | (present > schema.bounds[1]))
    if clipped > _NOTABLY_CLIPPED:
        yield (
            f"{clipped:.0%} of {name!r} is past its bounds, and is clipped to them; check the column's unit, and "
            "whether it has a code for a missing value"
        )
    thousands = "." if table.delimiter == ";" else ","
    if not reading.decimal and column.matching(rf"[-+]?[1-9][0-9]{{0,2}}[{thousands}][0-9]{{3}}").any():
        yield (
            f"in {name!r}, a number such as 1{thousands}234 was read as 1234; if that is wrong, give "
            + option("decimal", thousands)
        )
    if np.abs(present).max() < 1e30:
        yield from declared.unit_warnings(name, values, schema)
        yield from code_warnings(name, values, column.value_labels)


def _summary_row_warnings(table: RawTable) -> Iterator[str]:
    if not len(table.lines):
        return
    summary_lines = table.lines.difference(without_summaries(table).lines)
    if len(summary_lines):
        yield (
            f"{table.unit} {summary_lines[0]} seems to hold totals or means. Under privacy every row counts as a "
            "patient, so delete such rows"
        )
