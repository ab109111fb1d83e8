"""Reads one site's file, DataFrame or array, as far as that can be done without the other sites' tables."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from securefed.array_types import Flags, Indices
from securefed.errors import InputError, quoted
from securefed.files import concerning
from securefed.names import key, tidy
from securefed.option_text import option
from securefed.tables import link_keys
from securefed.tables.cells import declared, measurements
from securefed.tables.cells.codes import code_warnings, without_codes
from securefed.tables.cells.columns import (
    MAKE_A_DURATION,
    MAX_LEVELS,
    Numbers,
    Words,
    code_with_leading_zero,
    level_key,
    read_column,
    read_words,
)
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.formats.grid import Grid, check_size
from securefed.tables.formats.header import below_header
from securefed.tables.formats.opening import read_grid
from securefed.tables.identifiers import names_an_identifier, non_measurement_kind
from securefed.tables.patient_column import find_identifier, keeping_identifiers_apart, patient_labels
from securefed.tables.patients import empty_rows, without_filler, without_summaries
from securefed.tables.reading import Reading


@dataclass(eq=False, repr=False)
class SiteColumns:
    """One table's columns, each as numbers or as words. `kinds.py` later turns the words into numbers, in place."""

    rows: int
    contents: dict[str, Values | Words] = field(default_factory=dict)
    scales: dict[str, str] = field(default_factory=dict)
    """The `Measurements.scale` of each column with percentages or durations. `scales.py` compares the sites'."""
    labelled_codes: dict[str, Sequence[float]] = field(default_factory=dict)
    """The `Measurements.labelled_codes` of each column that has some."""
    with_leading_zeros: set[str] = field(default_factory=set)
    """The keys of the columns that have codes such as 031. Such a column is a number at no site."""
    warnings: list[str] = field(default_factory=list)
    identifier: str | None = None
    patient_labels: Indices | None = None
    """As in `Table`."""
    link_keys: NDArray[np.object_] | None = None
    """As in `Table`."""

    def values(self, name: str) -> Values:
        """Return a column that holds numbers, or whose words have already been turned into numbers."""
        content = self.contents[name]
        assert not isinstance(content, Words)
        return content


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(
    source: Any, reading: Reading, split_by: str | None = None, needed: Collection[str] = (), is_private: bool = False
) -> RawTable:
    """Open a file, DataFrame or array. Return the patients' rows, with the columns' names tidied and renamed.

    Args:
        split_by: The column that names each row's site. Its cells stay text, so that "01" is not made 1.
        needed: The columns that the question is about, each spelled by `names.key`.
        is_private: For differential privacy. Return every row below the header, and keep each cell as it is.
            See `private_reader.py`.
    """
    table, header = open_all_rows(source, reading, split_by, needed, is_private)
    return table if is_private else only_patients(table, header)


def open_all_rows(
    source: Any, reading: Reading, split_by: str | None = None, needed: Collection[str] = (), is_private: bool = False
) -> tuple[RawTable, list[str] | None]:
    """Like `open_source`, but keep every row below the header. Also return the header of a text file or workbook."""
    named = {*map(key, [*reading.named, *reading.rename]), *needed}

    def is_named(name: str) -> bool:
        return key(name) in named

    if is_path(source):
        grid = read_grid(Path(source), reading.sheet, reading.encoding, is_named if is_private and named else None)
    else:
        grid = Grid(_as_frame(source, is_private))
    index_names = {name for name in grid.frame.index.names if name not in grid.frame.columns}
    is_text_or_workbook = grid.lengths is not None
    caption_rows: list[Any] = []
    if is_text_or_workbook:
        grid, caption_rows = below_header(grid, is_named, by_names=is_private)
    else:
        grid = replace(grid, frame=_with_named_index(grid.frame, count_rows=is_path(source)))
    check_size(*grid.frame.shape)

    header = grid.frame.columns.tolist()
    new_names = {key(old): tidy(new) for old, new in reading.rename.items()}
    names = [new_names.get(key(name), tidy(name)) for name in header]
    captions = {name: [row[at] for row in caption_rows if at < len(row)] for at, name in enumerate(names)}
    table = RawTable([], grid.frame.index, grid.unit, grid.delimiter, captions, grid.warnings, grid.assumed_encoding)

    # Only `unread` keeps the columns alive, so each column's text is freed as soon as it has been converted.
    unread = [cells for _, cells in grid.frame.items()][::-1]
    value_labels, nominal = grid.value_labels, grid.nominal
    del grid
    for name, heading in zip(names, header, strict=True):
        cells = unread.pop()
        names_sites = split_by is not None and key(name) == key(split_by)
        if is_private:
            column = RawColumn.for_private_study(name, cells, is_path(source))
        elif reading.link and key(name) == key(reading.link):
            column = link_keys.read_cells(name, cells, table)
        else:
            column = RawColumn.of(name, cells, keep_text=reading.has_levels(name) or names_sites)
        column = keeping_identifiers_apart(column, cells, reading)
        del cells
        labels = _labels_of_numbers(value_labels.get(heading, {}), [] if names_sites else reading.codes_for(name))
        column = replace(column, value_labels=labels, is_nominal=heading in nominal, is_index=heading in index_names)
        table.columns.append(column)
        if table.delimiter:
            pa.default_memory_pool().release_unused()

    return table, header if is_text_or_workbook else None


def only_patients(table: RawTable, header: Sequence[str] | None) -> RawTable:
    """Leave out the rows that are no patients, given what `open_all_rows` returned."""
    if header is not None:
        table = without_filler(table, header)
    return without_summaries(table)


def _labels_of_numbers(labels: Mapping[Any, str], codes: list[str]) -> dict[float, str]:
    """Return a column's value labels, except those of missing values, such as Stata's .a or the user's `codes`."""
    of_numbers = {float(code): label for code, label in labels.items() if not isinstance(code, str)}
    if not of_numbers:
        return {}
    kept = without_codes(np.array(list(of_numbers)), codes)
    return {code: of_numbers[code] for code in kept[~np.isnan(kept)].tolist()}


def read_columns(
    table: RawTable, reading: Reading, needed: frozenset[str] = frozenset(), keeps_empty_rows: bool = False
) -> SiteColumns:
    """Read the chosen columns as numbers or words. Columns of dates, identifiers or text are left out with a warning.

    Args:
        needed: The keys of the columns that the user named. Such a column is read or refused, but never left out.
    """
    contents: dict[RawColumn, Numbers | Words | Values | str] = {}
    identifier = find_identifier(table, reading)
    for column in chosen_columns(table, reading, needed):
        is_needed = key(column.name) in needed
        if reading.link and key(column.name) == key(reading.link):
            continue
        if identifier and column.name == identifier.name and not (is_needed or column.name in reading.schema):
            contents[column] = "identifiers"
            continue
        with concerning(f"column {column.name!r}"):
            contents[column] = _read_one(column, table, reading, is_needed)
    clear_marks = _clear_decimal_marks(contents.values())

    site = SiteColumns(len(table.lines), identifier=identifier.name if identifier else None)
    for column, content in contents.items():
        name = column.name
        is_needed = key(name) in needed
        if isinstance(content, str | Words) and code_with_leading_zero(column, reading.codes_for(name)):
            site.with_leading_zeros.add(key(name))
        if isinstance(content, str):
            site.warnings.append(f"{name!r} holds {content} and was left out")
        elif isinstance(content, Words):
            site.contents[name] = content
            if is_needed or reading.has_levels(name):
                site.warnings += _level_warnings(name, content, table)
        elif isinstance(content, Numbers):
            values = content.readings[_decimal_mark(name, content, clear_marks, table.delimiter, reading.decimal)]
            with concerning(f"column {name!r}"):
                measured = measurements.measured(column, values, content.has_durations, table, reading)
            site.warnings += measured.warnings
            _add_numbers(site, column, measured.values, table, reading, is_needed)
            if measured.labelled_codes:
                site.labelled_codes[name] = measured.labelled_codes
            if measured.scale and name in site.contents:
                site.scales[name] = measured.scale
        else:
            _add_numbers(site, column, content, table, reading, is_needed)
    if reading.link:
        site.link_keys = _link_keys(site, table, reading.link, needed)
        return site
    kept = np.ones(site.rows, bool) if keeps_empty_rows else _drop_empty_rows(site, table, needed)
    site.patient_labels = patient_labels(table, identifier, reading, kept)
    return site


def _link_keys(site: SiteColumns, table: RawTable, link: str, needed: frozenset[str]) -> NDArray[np.object_]:
    """Drop the empty rows, and return the others' keys. An empty row with a key of its own is a patient, and stays."""
    keys = link_keys.keys_of(table, link)
    kept = _drop_empty_rows(site, table, needed, is_patient=link_keys.is_unique(keys))
    link_keys.check_one_row_each(keys, kept, table, link)
    return keys[kept]


def _add_numbers(
    site: SiteColumns, column: RawColumn, values: Values, table: RawTable, reading: Reading, is_needed: bool
) -> None:
    """Check a column of numbers against the schema, and add it to the site's, unless it is identifiers or dates."""
    name = column.name
    if np.isnan(values).all():
        site.contents[name] = values
        return
    is_named = is_needed or name in reading.schema
    kind = None if is_named else non_measurement_kind(name, values, column.is_index)
    if kind:
        site.warnings.append(f"{name!r} looks like {kind} and was left out; to use it, name it in " + option("columns"))
        return
    schema = reading.schema.of(name)
    with concerning(f"column {name!r}"):
        declared.check_unit(schema, table.captions.get(name, ()))
        declared.check_range(values, schema, table, column.width)
    site.warnings += declared.unit_warnings(name, values, schema)
    if schema.kind == "number":
        site.warnings += code_warnings(name, values)
    site.contents[name] = values


def _as_frame(source: Any, is_private: bool) -> pd.DataFrame:
    """Under differential privacy, a list's cells keep their types, since one cell can make a conversion fail."""
    if isinstance(source, pd.DataFrame):
        return source
    try:
        if hasattr(source, "to_pandas"):
            return pd.DataFrame(source.to_pandas())
        is_typed = getattr(source, "dtype", np.dtype(object)).kind != "O"
        dtype = object if is_private and not is_typed else None
        if isinstance(source, Mapping) or getattr(getattr(source, "dtype", None), "names", None):
            return pd.DataFrame(source, dtype=dtype)
        if len(shape := np.asarray(source, dtype).shape) == 2:
            return pd.DataFrame(source, columns=[f"x{k}" for k in range(shape[1])], dtype=dtype, copy=False)
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"expected a DataFrame, a two-dimensional array or a file's path, not this {type(source).__name__}"
    )


def _with_named_index(frame: pd.DataFrame, count_rows: bool) -> pd.DataFrame:
    """Make each named level of the index a column, unless a column has that name already.

    With `count_rows`, messages will number the rows from 1. Otherwise they will use the frame's own index.
    """
    lines = pd.RangeIndex(1, len(frame) + 1) if count_rows else frame.index
    named = [name for name in frame.index.names if name is not None and key(name) not in map(key, frame.columns)]
    if named:
        frame = frame.reset_index(named)
    return frame if frame.index is lines else frame.set_axis(lines)


def chosen_columns(table: RawTable, reading: Reading, needed: frozenset[str]) -> list[RawColumn]:
    """Apply the options `columns` and `exclude`. Raise if a chosen column has no name, or shares its name."""
    excluded = {key(name) for name in reading.exclude}
    chosen = [
        column
        for column in table.columns
        if key(column.name) not in excluded and (reading.columns is None or key(column.name) in needed)
    ]
    counts = Counter(key(column.name) for column in chosen if column.name)
    if repeated := [column.name for column in chosen if counts[key(column.name)] > 1]:
        raise InputError(f"the columns {quoted(repeated)} have the same name; rename one in the table, or exclude them")
    # Two kinds of unnamed column are harmless: a saved index in first place, and an empty one after a last separator.
    for position, column in enumerate(table.columns):
        if not position or column.name or column not in chosen:
            continue
        is_filled = ~column.is_blank(np.arange(column.size))
        if is_filled.any():
            raise InputError(
                f"column {position + 1} has values but no name, the first on {table.place(is_filled.argmax())}; name "
                "it in the header, delete those values, or choose other columns with " + option("columns")
            )
    return [column for column in chosen if column.name]


def _read_one(column: RawColumn, table: RawTable, reading: Reading, is_needed: bool) -> Numbers | Words | Values | str:
    """Read one column. If it cannot be used and the user did not name it, say what it holds, such as "dates"."""
    name = column.name
    codes = reading.codes_for(name)
    schema = reading.schema.of(name)
    if schema.levels:
        return declared.level_positions(column, schema, codes, table)
    is_named = is_needed or name in reading.schema or reading.has_levels(name)
    if not is_named and names_an_identifier(name) and len(column.texts) > MAX_LEVELS / 5 and column.is_word.any():
        return "identifiers"
    if not is_named and name.endswith("_complete") and any(other.name.startswith("redcap_") for other in table.columns):
        return "the status of a form"  # REDCap adds such a column for each form
    if reading.has_levels(name) and not column.is_dates:
        content: Numbers | Words | str = read_words(column, codes)
    else:
        as_number = name in reading.schema or key(name) in map(key, reading.keep_labelled)
        content = read_column(column, codes, table, as_number)
    if content == "dates" and is_named:
        raise InputError(
            f"the column holds dates or times of day; {MAKE_A_DURATION}. If they are levels, list them in "
            + option("categorical")
        )
    is_undeclared = column.categories is None and not reading.has_levels(name) and name not in reading.schema
    if is_named and is_undeclared and (example := code_with_leading_zero(column, codes)):
        raise InputError(
            f"{example[:40]!r} has a leading zero, so it may be a code and no number; name the column in "
            + option("categorical")
            + ", or declare it as a number in "
            + option("schema")
        )
    if isinstance(content, Words) and name in reading.schema:
        if content.are_flags:
            return content.as_flags()
        raise InputError(f"the column holds text, but the schema has it as a {schema}; declare its levels there")
    if isinstance(content, str) and is_named:
        raise InputError(
            f"the column holds text, or a category with more than the limit of {MAX_LEVELS} levels; code it as numbers "
            "or as fewer levels, or leave it out"
        )
    return content


def _level_warnings(name: str, words: Words, table: RawTable) -> list[str]:
    warnings: list[str] = []
    non_ascii = [text for text in words.texts if not text.isascii()]
    if table.assumed_encoding and non_ascii:
        warnings.append(
            f"the encoding was taken to be {table.assumed_encoding}, which gives {name!r} the levels "
            f"{quoted(non_ascii, 3)}; if those are garbled, name the right encoding with " + option("encoding")
        )
    keys = set(map(key, words.texts))
    merged = [text for text in words.texts if key(text) != level_key(text) and level_key(text) in keys]
    if merged:
        warnings.append(
            f"in {name!r}, {merged[0]!r} was read as the level {level_key(merged[0])!r}; if they are different levels, "
            "rename one"
        )
    return warnings


def _clear_decimal_marks(contents: Iterable[object]) -> set[str]:
    """Collect the decimal marks of the columns that can be read in only one way."""
    marks: set[str] = set()
    for content in contents:
        if isinstance(content, Numbers) and len(content.readings) == 1:
            marks.update(content.readings)
    return marks


def _decimal_mark(name: str, column: Numbers, clear_marks: set[str], delimiter: str | None, decimal: str | None) -> str:
    """Choose a column's decimal mark. For a cell such as 1,234, the option decides, or else the other columns do."""
    if decimal and decimal not in column.readings:
        raise InputError(
            f"column {name!r} is not written with the decimal mark {decimal!r}; leave " + option("decimal") + " out"
        )
    if not column.example:
        return min(column.readings)  # the marks that fit all give the same values
    if decimal:
        return decimal
    if len(clear_marks) == 1:
        return min(clear_marks)
    if not clear_marks and "." in column.example and delimiter != ";":
        return "."
    raise InputError(
        f"in column {name!r}, {column.example!r} could have a decimal mark or a separator of thousands; "
        "give the file's decimal mark with " + option("decimal", ".") + " or " + option("decimal", ",")
    )


def _drop_empty_rows(
    site: SiteColumns, table: RawTable, needed: frozenset[str], is_patient: Flags | None = None
) -> Flags:
    """Leave out the rows that `empty_rows` finds, and return a mark for each row that is kept.

    The empty rows are not patients, so they do not count towards `max_dropped`. The rows in `is_patient` always stay.
    """
    kept = np.ones(site.rows, bool)
    read = [
        content.recoded([0] * len(content.texts)) if isinstance(content, Words) else content
        for name, content in site.contents.items()
        if key(name) in needed or not isinstance(content, Words)
    ]
    if not read:
        return kept
    empty = empty_rows(table, read)
    if is_patient is not None:
        empty = empty[~is_patient[empty]]
    if not 0 < len(empty) < site.rows:
        return kept
    kept[empty] = False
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
    return kept
