"""Reads a table for a private study: each cell by itself and the schema, and never by what other rows hold.

The usual reader guesses from a whole column and refuses a bad cell, so one row could change all the others or stop the
analysis. Here a bad cell is a gap, and only the site's operator is told.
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
from securefed.tables.patients import without_summaries
from securefed.tables.raw import RawColumn, RawTable, Values
from securefed.tables.reader import chosen_columns
from securefed.tables.reading import Reading
from securefed.tables.schema import Column
from securefed.tables.spelling import MISSING, as_written
from securefed.tables.table import Table

_FLAG = Column("binary", ("no", "yes"))
_NOTABLY_CLIPPED = 0.05


def read_for_private_study(label: str, table: RawTable, names: Sequence[str], reading: Reading) -> Table:
    """Return those of the named columns that the table has, and give its warnings. Values are not yet clipped."""
    spelling, everyone = {key(name): name for name in names}, np.arange(len(table.lines))
    table = table.take(~np.all([column.is_blank(everyone) for column in table.columns], axis=0))
    with concerning(label):
        columns = chosen_columns(table, Reading(columns=names), frozenset(spelling))
    matrix, warnings = np.empty((len(table.lines), len(columns)), order="F"), [*_summaries(table)]
    for values, column in zip(matrix.T, columns, strict=True):
        values[:] = _read(column, table, reading)
        warnings += _doubts(column, values, table, reading)
    for warning in warnings:
        warn(f"{label}: " + warning)
    return Table(tuple(spelling[key(column.name)] for column in columns), matrix, schema=reading.schema)


def _read(column: RawColumn, table: RawTable, reading: Reading) -> Values:
    schema, codes = reading.schema.of(column.name), reading.codes_for(column.name)
    if schema.bounds is None:
        return _levels(column, schema if schema.levels else _FLAG, codes)
    mark = reading.decimal or ("," if table.delimiter == ";" else ".")
    values = np.where(np.isnan(column.numbers(mark)), column.numbers(".,".replace(mark, "")), column.numbers(mark))
    values = without_codes(np.where(column.per_cell(column.among([*map(key, codes)]), False), np.nan, values), codes)
    if schema.bounds[1] <= 1:
        values = np.where(column.per_cell(column.matching(".*%"), False), values / 100, values)
    return np.where(np.isnan(values), _levels(column, _FLAG, codes), values) if schema.bounds == (0, 1) else values


def _levels(column: RawColumn, schema: Column, codes: list[str]) -> Values:
    positions = declared.positions_by_key(schema)
    positions |= dict.fromkeys({*map(level_key, codes)} - {*map(level_key, schema.levels)}, np.nan)
    values = column.per_cell([positions.get(level_key(text), np.nan) for text in column.texts.to_pylist()], np.nan)
    if column.stored is None:
        return values
    stored = Words.of(column.stored)
    labels = {as_written(float(code)): level_key(label) for code, label in column.value_labels.items()}
    found = [positions.get(labels.get(text, text), positions.get(text, np.nan)) for text in stored.texts]
    return np.asarray(np.fmax(values, stored.recoded(found)))


def _doubts(column: RawColumn, values: Values, table: RawTable, reading: Reading) -> Iterator[str]:
    name, schema, codes = column.name, reading.schema.of(column.name), reading.codes_for(column.name)
    is_written = column.per_cell(~column.among([*MISSING, *map(key, codes)]), False)
    if column.stored is not None:
        is_written |= ~np.isnan(without_codes(column.stored, codes))
    if (unread := is_written & np.isnan(values)).any():
        row = int(unread.argmax())
        shown = column.text_at(row)[:40] or as_written(float(column.numbers(".")[row]))
        garbled = "Name the file's encoding with " + option("encoding")
        yield (
            f"{unread.sum():,} of the {len(values):,} cells of {name!r} do not fit its kind, {schema}, and count as "
            f"gaps; the first is {shown!r} on {table.place(row)}. "
            + (garbled if "\ufffd" in shown else "Correct it, or declare it with " + option("missing"))
        )
    if schema.bounds is None or not len(present := values[~np.isnan(values)]):
        return
    if (clipped := np.mean((present < schema.bounds[0]) | (present > schema.bounds[1]))) > _NOTABLY_CLIPPED:
        yield f"{clipped:.0%} of {name!r} is past its bounds, and is clipped; check its unit and its codes for a gap"
    if not reading.decimal and table.delimiter != ";" and column.matching(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}").any():
        yield f"in {name!r}, a number such as 1,234 was read as 1234; if that is wrong, give " + option("decimal", ",")
    if not reading.decimal and table.delimiter == ";" and column.matching(r"[-+]?[1-9][0-9]{0,2}[.][0-9]{3}").any():
        yield f"in {name!r}, a number such as 1.234 was read as 1234; if that is wrong, give " + option("decimal", ".")
    if np.abs(present).max() < 1e30:
        yield from [*declared.unit_warnings(name, values, schema), *code_warnings(name, values, column.value_labels)]


def _summaries(table: RawTable) -> Iterator[str]:
    if len(table.lines) and len(lines := table.lines.difference(without_summaries(table).lines)):
        yield (
            f"{table.unit} {lines[0]} seems to hold totals or means. Under privacy every row counts as a patient, so "
            "delete such rows"
        )
