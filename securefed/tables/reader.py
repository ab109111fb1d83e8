"""The one reader: from a file, DataFrame or array to the columns that a site holds."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from securefed.errors import InputError, quoted
from securefed.files import concerning
from securefed.names import key, tidy
from securefed.option_text import option
from securefed.tables import declared
from securefed.tables.codes import code_warnings
from securefed.tables.columns import MAX_LEVELS, Numbers, Words, level_key, read_column, read_words
from securefed.tables.formats import read_grid
from securefed.tables.grid import Grid, check_size
from securefed.tables.header import below_header
from securefed.tables.identifiers import label_kind, names_an_identifier
from securefed.tables.patients import empty_rows, without_filler, without_summaries
from securefed.tables.raw import RawColumn, RawTable, Values
from securefed.tables.reading import Reading


@dataclass(eq=False, repr=False)
class SiteColumns:
    """What one table's columns hold. What its words mean may depend on the other sites' tables."""

    rows: int
    contents: dict[str, Values | Words] = field(default_factory=dict)
    percentages: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    def values(self, name: str) -> Values:
        """Return a column that holds no words, or no longer."""
        content = self.contents[name]
        assert not isinstance(content, Words)
        return content


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(
    source: Any, reading: Reading, split_by: str | None = None, needed: Collection[str] = (), is_private: bool = False
) -> RawTable:
    """Return the patients' rows, with tidy and renamed column names. `needed` has the keys of the named columns.

    With `is_private`, return every row below the header, and decide nothing about a column's text.
    """
    named = {*map(key, [*reading.named, *reading.rename]), *needed}

    def is_named(name: str) -> bool:
        return key(name) in named

    if is_path(source):
        grid = read_grid(Path(source), reading.sheet, reading.encoding, is_named if is_private and named else None)
    else:
        grid = Grid(_as_frame(source))
    has_filler, captions = grid.lengths is not None, list[Any]()
    indexed = {name for name in grid.frame.index.names if name not in grid.frame.columns}
    if has_filler:
        grid, captions = below_header(grid, is_named, by_names=is_private)
    else:
        grid = replace(grid, frame=_with_named_index(grid.frame, count_rows=is_path(source)))
    check_size(*grid.frame.shape)
    written, renamed = grid.frame.columns.tolist(), {key(old): tidy(new) for old, new in reading.rename.items()}
    names = [renamed.get(key(name), tidy(name)) for name in written]
    above = {name: [row[at] for row in captions if at < len(row)] for at, name in enumerate(names) if captions}
    table = RawTable([], grid.frame.index, grid.unit, grid.delimiter, above, grid.warnings, grid.assumed_encoding)
    waiting, labels = [cells for _, cells in grid.frame.items()][::-1], grid.value_labels
    del grid  # so that each column's text is freed once it has been read
    for name, as_written in zip(names, written, strict=True):
        keep_text = reading.has_levels(name) or (split_by is not None and key(name) == key(split_by))
        column = RawColumn.of_each(name, waiting.pop()) if is_private else RawColumn.of(name, waiting.pop(), keep_text)
        of_numbers = {code: label for code, label in labels.get(as_written, {}).items() if not isinstance(code, str)}
        table.columns.append(replace(column, value_labels=of_numbers, is_index=as_written in indexed))
        if table.delimiter:
            pa.default_memory_pool().release_unused()
    if is_private:
        return table
    return without_summaries(without_filler(table, written) if has_filler else table)


def read_columns(table: RawTable, reading: Reading, needed: frozenset[str] = frozenset()) -> SiteColumns:
    """Read the chosen columns, with their gaps. Those whose keys are `needed` are never left out unasked."""
    site, read = SiteColumns(len(table.lines)), dict[RawColumn, Any]()
    for column in chosen_columns(table, reading, needed):
        with concerning(f"column {column.name!r}"):
            read[column] = _read(column, table, reading, key(column.name) in needed)
    shown = {
        mark for one in read.values() if isinstance(one, Numbers) and len(one.readings) == 1 for mark in one.readings
    }
    for column, content in read.items():
        name, schema = column.name, reading.schema.of(column.name)
        if isinstance(content, Numbers):
            site.percentages |= {name} if content.is_percent else set()
            content = content.readings[_decimal_mark(name, content, shown, table.delimiter, reading.decimal)]
            if name in site.percentages and schema.bounds and schema.bounds[1] <= 1:
                content, site.percentages = content / 100, site.percentages - {name}
        if isinstance(content, str):
            site.warnings.append(f"{name!r} holds {content} and was left out")
        elif isinstance(content, Words):
            site.contents[name] = content
            site.warnings += _doubts(name, content, table) if key(name) in needed or reading.has_levels(name) else []
        elif np.isnan(content).all():
            site.contents[name] = content
        elif (
            key(name) not in needed
            and name not in reading.schema
            and (kind := label_kind(name, content, column.is_index))
        ):
            site.warnings.append(
                f"{name!r} looks like {kind} and was left out; to use it, name it in " + option("columns")
            )
        else:
            with concerning(f"column {name!r}"):
                declared.check_unit(schema, table.captions.get(name, ()))
                declared.check_range(content, schema, table)
            site.warnings += declared.unit_warnings(name, content, schema)
            site.warnings += code_warnings(name, content, column.value_labels) if schema.kind == "number" else []
            site.contents[name] = content
    _drop_empty_rows(site, table, needed)
    return site


def _as_frame(source: Any) -> pd.DataFrame:
    if isinstance(source, pd.DataFrame):
        return source
    try:
        if hasattr(source, "to_pandas"):
            return pd.DataFrame(source.to_pandas())
        if isinstance(source, Mapping) or getattr(getattr(source, "dtype", None), "names", None):
            return pd.DataFrame(source)
        if np.ndim(source) == 2:
            return pd.DataFrame(source, columns=[f"x{k}" for k in range(np.shape(source)[1])], copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"expected a DataFrame, a two-dimensional array or a file's path, not this {type(source).__name__}"
    )


def _with_named_index(frame: pd.DataFrame, count_rows: bool) -> pd.DataFrame:
    """Make each named level of the index a column, unless there is one of that name."""
    lines = pd.RangeIndex(1, len(frame) + 1) if count_rows else frame.index
    named = [name for name in frame.index.names if name is not None and key(name) not in map(key, frame.columns)]
    if named:
        frame = frame.reset_index(named)
    return frame if frame.index is lines else frame.set_axis(lines)


def chosen_columns(table: RawTable, reading: Reading, needed: frozenset[str]) -> list[RawColumn]:
    excluded = {key(name) for name in reading.exclude}
    chosen = [
        column
        for column in table.columns
        if key(column.name) not in excluded and (reading.columns is None or key(column.name) in needed)
    ]
    counts = Counter(key(column.name) for column in chosen if column.name)
    if repeated := [column.name for column in chosen if counts[key(column.name)] > 1]:
        raise InputError(f"the columns {quoted(repeated)} have the same name; rename one in the table, or exclude them")
    # Without a name, the first column is a saved index, and an empty one comes of a trailing separator.
    for position, column in enumerate(table.columns):
        if position and not column.name and column in chosen and not column.is_blank(np.arange(column.size)).all():
            raise InputError(
                f"column {position + 1} has values but no name; name it, or choose with " + option("columns")
            )
    return [column for column in chosen if column.name]


def _read(column: RawColumn, table: RawTable, reading: Reading, is_needed: bool) -> Numbers | Words | Values | str:
    name, codes = column.name, reading.codes_for(column.name)
    if (schema := reading.schema.of(name)).levels:
        return declared.level_positions(column, schema, codes, table)
    is_named = is_needed or name in reading.schema or reading.has_levels(name)
    if not is_named and names_an_identifier(name) and len(column.texts) > MAX_LEVELS / 5 and column.is_word.any():
        return "identifiers"
    if not is_named and name.endswith("_complete") and any(other.name.startswith("redcap_") for other in table.columns):
        return "the status of a form"
    if reading.has_levels(name) and not column.is_dates:
        content: Numbers | Words | str = read_words(column, codes)
    else:
        content = read_column(column, codes, table, as_number=name in reading.schema)
    if isinstance(content, Words) and name in reading.schema:
        if content.are_flags:
            return content.as_flags()
        raise InputError(f"it holds text, but the schema has it as a {schema}; declare its levels there")
    if isinstance(content, str) and is_named:
        what = "dates" if content == "dates" else f"text, or a category with more than the limit of {MAX_LEVELS} levels"
        raise InputError(f"it holds {what}; code it as numbers or fewer levels, or leave it out")
    return content


def _doubts(name: str, words: Words, table: RawTable) -> list[str]:
    doubts: list[str] = []
    if table.assumed_encoding and (foreign := [text for text in words.texts if not text.isascii()]):
        doubts.append(
            f"the encoding was taken to be {table.assumed_encoding}, which gives {name!r} the levels "
            f"{quoted(foreign, 3)}; if those are garbled, name the right one with " + option("encoding")
        )
    keys = set(map(key, words.texts))
    if merged := [text for text in words.texts if key(text) != level_key(text) and level_key(text) in keys]:
        doubts.append(
            f"in {name!r}, {merged[0]!r} was read as the level {level_key(merged[0])!r}; recode it if they differ"
        )
    return doubts


def _decimal_mark(name: str, column: Numbers, shown: set[str], delimiter: str | None, decimal: str | None) -> str:
    """Read a column such as 1,234 the way that the option, the other columns or the separator imply."""
    marks = set(column.readings)
    if decimal and decimal not in marks:
        raise InputError(
            f"column {name!r} is not written with the decimal mark {decimal!r}; leave " + option("decimal") + " out"
        )
    if column.example:
        usual = {"."} if "." in column.example and delimiter != ";" else marks
        marks = {decimal} if decimal else shown or usual
        if len(marks) > 1:
            raise InputError(
                f"in column {name!r}, {column.example!r} could have a decimal mark or a separator of thousands; "
                "say which with " + option("decimal", ".") + " or " + option("decimal", ",")
            )
    return min(marks)


def _drop_empty_rows(site: SiteColumns, table: RawTable, needed: frozenset[str]) -> None:
    """Such rows are no patients with gaps, so they do not count towards `max_dropped`."""
    read = [
        content.recoded([0] * len(content.texts)) if isinstance(content, Words) else content
        for name, content in site.contents.items()
        if key(name) in needed or not isinstance(content, Words)
    ]
    if not read or not 0 < len(empty := empty_rows(table, read)) < site.rows:
        return
    site.warnings.append(
        f"{len(empty):,} of {site.rows:,} rows have no value in any column that is read, and were left out; the first "
        f"is {table.place(empty[0])}"
    )
    site.rows -= len(empty)
    for name, content in site.contents.items():
        if isinstance(content, Words):
            site.contents[name] = replace(content, codes=np.delete(content.codes, empty))
        else:
            site.contents[name] = np.delete(content, empty)
