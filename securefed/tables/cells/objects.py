"""Turns cells that are Python objects of any type into floats and texts. No cell can raise, or affect another."""

import datetime
import math
from decimal import Decimal
from numbers import Complex, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from securefed.array_types import Flags
from securefed.tables.formats.grid import Percentage

_DATES = datetime.date | datetime.time | np.datetime64 | pd.Period
_DURATIONS = datetime.timedelta | np.timedelta64
_MIDNIGHT = " 00:00:00"


class PlainCells(NamedTuple):
    """A column's cells, each of which is a number, a text, or blank."""

    numbers: NDArray[np.float64]
    """NaN where the cell is no number."""
    texts: pa.ChunkedArray
    """Empty where the cell is a number or blank."""
    is_percentage: Flags
    is_date: Flags
    is_duration: Flags


def plain_cells(cells: pd.Series) -> PlainCells:
    """Take cells of mixed types, as a workbook or a column of objects gives them."""
    objects = cells.to_numpy(object)
    type_of_cell, types = pd.factorize(np.fromiter(map(type, objects), object, len(objects)))

    def is_of_type(wanted: Any) -> Flags:
        is_wanted = np.array([issubclass(kind, wanted) for kind in types], bool)
        return np.asarray(is_wanted[type_of_cell])

    numbers = np.full(len(objects), np.nan)
    texts = np.full(len(objects), "", object)
    is_float, is_text = is_of_type(float), is_of_type(str)
    numbers[is_float] = objects[is_float]
    texts[is_text] = objects[is_text]
    for row in np.flatnonzero(~is_float & ~is_text).tolist():
        plain = _plain_cell(objects[row])
        if isinstance(plain, str):
            texts[row] = plain
        else:
            numbers[row] = plain

    has_text = texts != ""
    encoded = np.full(len(objects), b"", object)
    encoded[has_text] = [text.encode(errors="replace") for text in texts[has_text]]  # Arrow refuses half a surrogate
    return PlainCells(
        numbers,
        pa.chunked_array([encoded], pa.string()),
        is_of_type(Percentage),
        is_of_type(_DATES) & has_text,
        is_of_type(_DURATIONS) & has_text,
    )


def _plain_cell(cell: Any) -> float | str:
    try:
        return _as_number_or_text(cell)
    except Exception:  # an object may be of any class, whose conversion may raise anything
        return f"<{type(cell).__name__}>"


def _as_number_or_text(cell: Any) -> float | str:
    if cell is None or cell is pd.NA or cell is pd.NaT:
        return math.nan
    if isinstance(cell, int):
        return float(Decimal(cell))  # an integer that no float can hold becomes infinite, and is refused as that
    # pandas changes the type of such cells if a column holds nothing else, so all the types get one spelling.
    if isinstance(cell, _DURATIONS):
        return math.nan if pd.isna(cell) else str(pd.Timedelta(cell)).removesuffix(_MIDNIGHT)
    if isinstance(cell, datetime.datetime | np.datetime64):
        return math.nan if pd.isna(cell) else str(pd.Timestamp(cell)).removesuffix(_MIDNIGHT)
    if isinstance(cell, Real | Decimal | np.bool_):
        return float(cell)
    # One complex number makes a whole column complex.
    if isinstance(cell, Complex) and not cell.imag:
        return float(cell.real)
    return str(cell)
