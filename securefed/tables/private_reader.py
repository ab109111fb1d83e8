"""Reads a table for a study with differential privacy: each cell by itself, guided only by the schema.

Differential privacy needs one row to have a bounded effect on the answer. The usual reader guesses from a whole column
and refuses a bad cell, so one row could change how all the others are read, or stop the analysis. Here a bad cell
counts as a missing value, and only the site's operator is warned.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from securefed.array_types import Flags
from securefed.errors import warn
from securefed.files import concerning
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells import declared, durations, garbling, labels, percentages
from securefed.tables.cells.codes import code_warnings, without_codes
from securefed.tables.cells.columns import MAKE_A_DURATION, Words, level_key
from securefed.tables.cells.measurements import may_have_labelled_codes, without_shown_codes
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.cells.widths import is_among
from securefed.tables.patient_column import blank_identifier_warnings, find_identifier_by_name, with_own_labels
from securefed.tables.patients import without_summaries
from securefed.tables.reader import chosen_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Column
from securefed.tables.spelling import DATE, LEADING_ZERO, MISSING, as_written
from securefed.tables.table import Table

_YES_OR_NO = Column("binary", ("no", "yes"))
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?(e[-+]?[0-9]+)?")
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
        identifier = find_identifier_by_name(table, reading)
    matrix = np.empty((len(table.lines), len(columns)), order="F")
    for values, column in zip(matrix.T, columns, strict=True):
        values[:] = _read_column(column, table, reading)
    read = Table(tuple(spelling[key(column.name)] for column in columns), matrix, reading.schema)
    warnings = _warnings(table, columns, matrix, reading)
    if identifier:
        read = replace(read, identifier=identifier.name, patient_labels=with_own_labels(identifier.labels))
        warnings += blank_identifier_warnings(table, identifier)
    for warning in warnings:
        warn(f"{label}: " + warning)
    return read


def _read_column(column: RawColumn, table: RawTable, reading: Reading) -> Values:
    schema = reading.schema.of(column.name)
    codes = reading.codes_for(column.name)
    if schema.bounds is None:
        return _read_levels(column, schema if schema.levels else _YES_OR_NO, codes)

    values = _spelled_numbers(column, table, reading)
    values = without_shown_codes(column, values, codes)
    values[np.isinf(values) | _is_declared_code(column, values, codes)] = np.nan
    values[is_among(values, _labelled_codes(column, reading))] = np.nan
    if scale := percentages.declared_scale(column.name, reading):
        values = percentages.on_scale(column, values, scale)
    else:
        values[percentages.percent_cells(column)] = np.nan
    if schema.bounds == (0, 1):
        is_word = column.per_cell(column.is_word, False) & np.isnan(values)
        values[is_word] = _read_levels(column.take(is_word), _YES_OR_NO, codes)
    return values


def _spelled_numbers(column: RawColumn, table: RawTable, reading: Reading) -> Values:
    """Return each cell's number: under the expected decimal mark, or else under the other, or else as a duration.

    One word makes text of the truth values in a frame's column, so their text counts as the stored ones do.
    """
    mark = reading.decimal or ("," if table.delimiter == ";" else ".")
    other_readings = [
        column.spelled["." if mark == "," else ","],
        np.select([column.among(["false"]), column.among(["true"])], [0.0, 1.0], np.nan),
    ]
    if unit := durations.unit_for(reading.schema.of(column.name)):
        other_readings.append(durations.in_unit(column, unit))
    values = column.numbers(mark)
    return np.where(np.isnan(values), column.per_cell(np.fmax.reduce(other_readings), np.nan), values)


def _is_declared_code(column: RawColumn, values: Values, codes: list[str]) -> Flags:
    is_written_code = column.per_cell(column.among([key(code) for code in codes]), False)
    return np.asarray(is_written_code | (np.isnan(without_codes(values, codes, column.width)) & ~np.isnan(values)))


def _labelled_codes(column: RawColumn, reading: Reading) -> list[float]:
    if not may_have_labelled_codes(column, reading):
        return []
    return labels.missing_codes_by_bounds(column.value_labels, reading.schema.of(column.name))


def _read_levels(column: RawColumn, schema: Column, codes: list[str]) -> Values:
    """Return each cell's position among the declared levels, or NaN if it is none of them."""
    positions = declared.positions_by_key(schema)
    for code in set(map(level_key, codes)) - set(map(level_key, schema.levels)):
        positions[code] = np.nan
    positions = {_as_stored(text): position for text, position in positions.items()} | positions

    def position_of(text: str) -> float:
        text = level_key(text)
        return positions.get(text, positions.get(_as_stored(text), np.nan))

    from_text = column.per_cell(list(map(position_of, column.texts.to_pylist())), np.nan)
    if column.stored is None:
        return from_text
    # A stored number matches a level by its value label, or else by the number itself.
    stored = Words.of(column.stored)
    label_keys = {text: level_key(label) for text, label in column.label_of_text.items()}
    found = [positions.get(label_keys.get(text, text), position_of(text)) for text in stored.texts]
    return np.asarray(np.fmax(from_text, stored.recoded(found)))


def _as_stored(text: str) -> str:
    """Spell a text such as "1.50" or "true" as it would be if its column were one of numbers or truth values."""
    if _PLAIN_NUMBER.fullmatch(text) and not re.fullmatch(LEADING_ZERO, text):
        return level_key(as_written(float(text)))
    return {"false": "0", "true": "1"}.get(text, text)


def _warnings(table: RawTable, columns: Sequence[RawColumn], matrix: Values, reading: Reading) -> list[str]:
    """Collect what the operator should know. These checks judge whole columns, so a failure in one must stay here."""
    checks = [_summary_row_warnings(table)]
    for values, column in zip(matrix.T, columns, strict=True):
        checks.append(_unreadable_cell_warnings(column, values, table, reading))
        checks.append(_number_warnings(column, values, table, reading))
    warnings: list[str] = []
    for check in checks:
        with suppress(Exception), np.errstate(all="ignore"):
            warnings += check
    return warnings


def _unreadable_cell_warnings(column: RawColumn, values: Values, table: RawTable, reading: Reading) -> Iterator[str]:
    schema, codes = reading.schema.of(column.name), reading.codes_for(column.name)
    numbers = _spelled_numbers(column, table, reading)
    is_filled = column.per_cell(~column.among(MISSING), False) | ~np.isnan(without_shown_codes(column, numbers, codes))
    unread = is_filled & np.isnan(values) & ~_is_declared_code(column, numbers, codes)
    if schema.bounds and (labelled := _labelled_codes(column, reading)):
        yield from labels.dropped_code_warnings(column, numbers[unread], labelled)
        unread &= ~is_among(numbers, labelled)
    if not unread.any():
        return
    row = int(unread.argmax())
    cell = column.text_at(row)[:40] or as_written(float(numbers[row]))
    yield (
        f"{unread.sum():,} of the {len(values):,} cells of {column.name!r} do not fit its kind, {schema}, and count as "
        f"missing values; the first is {cell!r} on {table.place(row)}. To use it, " + _remedy(column, row, reading)
    )


def _remedy(column: RawColumn, row: int, reading: Reading) -> str:
    schema, cell = reading.schema.of(column.name), column.text_at(row)
    if garbling.LOST in cell or garbling.garbled_pair(map(str, schema.levels), [cell]):
        return garbling.REMEDY
    if schema.bounds and column.per_cell(column.matching(DATE), False)[row]:
        return f"replace the dates: {MAKE_A_DURATION}"
    if schema.bounds and not np.isnan(column.per_cell(durations.in_unit(column, durations.DAYS), np.nan)[row]):
        return durations.DECLARE_THE_UNIT
    if (
        schema.bounds
        and percentages.percent_cells(column)[row]
        and not percentages.declared_scale(column.name, reading)
    ):
        return percentages.DECLARE_THE_SCALE
    return "correct it; or declare it as a missing value with " + option("missing")


def _number_warnings(column: RawColumn, values: Values, table: RawTable, reading: Reading) -> Iterator[str]:
    name = column.name
    schema = reading.schema.of(name)
    present = values[~np.isnan(values)]
    if schema.bounds is None or not len(present):
        return
    clipped = np.mean((present < schema.bounds[0]) | (present > schema.bounds[1]))
    if clipped > _NOTABLY_CLIPPED:
        yield (
            f"{clipped:.0%} of {name!r} is past its bounds, so those rows are clipped or left out; check the column's "
            "unit, and whether it has a code for a missing value"
        )
    thousands = "." if table.delimiter == ";" else ","
    if not reading.decimal and column.matching(rf"[-+]?[1-9][0-9]{{0,2}}[{thousands}][0-9]{{3}}").any():
        yield (
            f"in {name!r}, a number such as 1{thousands}234 was read as 1234; if that is wrong, give "
            + option("decimal", thousands)
        )
    if np.abs(present).max() < 1e30:
        yield from declared.unit_warnings(name, values, schema)
        yield from code_warnings(name, values)


def _summary_row_warnings(table: RawTable) -> Iterator[str]:
    if not len(table.lines):
        return
    summary_lines = table.lines.difference(without_summaries(table).lines)
    if len(summary_lines):
        yield (
            f"{table.unit} {summary_lines[0]} seems to hold totals or means. Under privacy every row counts as a "
            "patient, so delete such rows"
        )
