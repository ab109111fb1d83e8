"""The one reader: from a file, DataFrame or array to a site's `Table`."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from securefed.advice import option
from securefed.errors import InputError, quoted
from securefed.files import concerning
from securefed.names import key, tidy
from securefed.tables.columns import Column, Values, label_kind, read_column
from securefed.tables.declared import check_range, level_positions
from securefed.tables.formats import read_grid
from securefed.tables.grid import Grid, check_size
from securefed.tables.reading import Reading
from securefed.tables.table import Table


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def open_source(source: Any, reading: Reading) -> Grid:
    """Return the cells, with tidy and renamed column names."""
    grid = read_grid(Path(source), reading.sheet) if is_path(source) else Grid(_as_frame(source))
    check_size(*grid.frame.shape)
    renamed = {key(old): tidy(new) for old, new in reading.rename.items()}
    given = grid.frame.columns.tolist()
    names = [renamed.get(key(name), tidy(name)) for name in given]
    is_unchanged = all(isinstance(name, str) for name in given) and names == given
    return grid if is_unchanged else replace(grid, frame=grid.frame.set_axis(names, axis=1))


def to_table(grid: Grid, reading: Reading, needed: frozenset[str] = frozenset()) -> Table:
    """Read the chosen columns as numbers, with their gaps. Those whose keys are `needed` are never left out unasked."""
    warnings = list(grid.warnings)
    needed |= {key(name) for name in reading.columns or ()}
    columns = _read_columns(grid, reading, needed, warnings)
    held = {}
    for name, values in _settle_decimals(columns, grid.delimiter, reading.decimal).items():
        if np.isnan(values).all():
            warnings.append(f"{name!r} is empty, so this site does not hold it")
        elif key(name) not in needed and name not in reading.schema and (kind := label_kind(name, values)):
            warnings.append(f"{name!r} looks like {kind} and was left out; to use it, name it in " + option("columns"))
        else:
            with concerning(f"column {name!r}"):
                check_range(values, reading.schema.of(name), grid.frame.index, grid.unit)
            held[name] = values
    if not held and reading.columns is None:
        raise InputError(f"it has no column of numbers to use among {quoted(grid.frame.columns)}")
    matrix = np.empty((len(grid.frame), len(held)), order="F")
    for column, values in zip(matrix.T, held.values(), strict=True):
        column[:] = values
    return Table(tuple(held), matrix, tuple(warnings))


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


def _read_columns(grid: Grid, reading: Reading, needed: frozenset[str], warnings: list[str]) -> dict[str, Column]:
    excluded = {key(name) for name in reading.exclude}
    chosen = [
        (position, name, cells)
        for position, (name, cells) in enumerate(grid.frame.items())
        if key(name) not in excluded and (reading.columns is None or key(name) in needed)
    ]
    counts = Counter(key(name) for _, name, _ in chosen if name)
    if repeated := [name for _, name, _ in chosen if counts[key(name)] > 1]:
        raise InputError(f"the columns {quoted(repeated)} have the same name; rename one in the table, or exclude them")
    columns = {}
    for position, name, cells in chosen:
        if not name:
            if position and (cells.notna() & (cells != "")).any():
                raise InputError(
                    f"column {position + 1} has values but no name; name it, or choose with " + option("columns")
                )
            continue  # a saved index, or a trailing separator
        with concerning(f"column {name!r}"):
            if (declared := reading.schema.of(name)).levels:
                cells, codes = pd.Series(level_positions(cells, declared, reading.codes_for(name), grid.unit)), []
            else:
                codes = reading.codes_for(name)
            column = read_column(cells, codes, grid.unit)
            if column.readings:
                columns[name] = column
            elif key(name) in needed or name in reading.schema:
                raise InputError(
                    f"it holds {column.kind}, not numbers; code it as numbers, "
                    "declare its levels in a schema, or leave it out"
                )
            else:
                warnings.append(f"{name!r} holds {column.kind} and was left out")
    return columns


def _settle_decimals(columns: dict[str, Column], delimiter: str | None, decimal: str | None) -> dict[str, Values]:
    """Read a column such as 1,234 the way that the option, the other columns or the separator imply."""
    shown = {mark for column in columns.values() if len(column.readings) == 1 for mark in column.readings}
    settled = {}
    for name, column in columns.items():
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
        settled[name] = column.readings[min(marks)]
    return settled
