"""Reads a column as a schema declares it."""

from contextlib import suppress

import numpy as np
import pandas as pd

from securefed.advice import option
from securefed.errors import InputError, quoted
from securefed.federation.schema import Column
from securefed.names import key
from securefed.tables.columns import Values
from securefed.tables.spelling import MISSING


def level_positions(cells: pd.Series, declared: Column, codes: list[str], unit: str) -> Values:
    """Return each cell's position among the levels. A level wins over a way of writing a gap, such as "none"."""
    gaps = dict.fromkeys(map(_plain, [*MISSING, *codes]), np.nan)
    positions = gaps | {_plain(level): position for position, level in enumerate(declared.levels)}
    numbers, distinct = pd.factorize(cells)
    for number, cell in enumerate(distinct):
        if _plain(cell) not in positions:
            raise InputError(
                f"{str(cell)[:40]!r} on {unit} {cells.index[np.argmax(numbers == number)]} is none of the levels "
                f"{quoted(declared.levels)}; correct it, or declare it with " + option("missing")
            )
    return np.take(np.array([*(positions[_plain(cell)] for cell in distinct), np.nan], float), np.asarray(numbers, int))


def check_range(values: Values, declared: Column, lines: pd.Index, unit: str) -> None:
    if declared.kind == "binary":
        wrong, allowed = ~np.isin(values, (0, 1)) & ~np.isnan(values), "0 or 1"
    elif declared.bounds:
        wrong, allowed = (values < declared.bounds[0]) | (values > declared.bounds[1]), f"a {declared}"
    else:
        return
    if wrong.any():
        others = f", nor are {wrong.sum() - 1:,} more" if wrong.sum() > 1 else ""
        raise InputError(
            f"{values[wrong][0]:g} on {unit} {lines[wrong.argmax()]} is not {allowed}, as the schema says{others}; "
            "correct it, or declare it with " + option("missing")
        )


def _plain(cell: object) -> str:
    """A gap in a column of whole numbers makes many programs write 2.0 for 2."""
    text = key(cell)
    with suppress(ValueError):
        if "." in text and float(text).is_integer():
            return str(int(float(text)))
    return text
