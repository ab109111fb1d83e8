"""Holds a column to what a schema declares of it."""

import re
from collections.abc import Sequence

import numpy as np

from securefed.errors import InputError, quoted
from securefed.names import key
from securefed.option_text import option
from securefed.tables.columns import NONE, Words, level_key, read_words
from securefed.tables.raw import RawColumn, RawTable, Values
from securefed.tables.schema import Column
from securefed.tables.spelling import TRUTH, as_written

_TIMES = {
    "minutes": "min mins minute minutes",
    "hours": "h hr hrs hour hours",
    "days": "d day days",
    "weeks": "w wk wks week weeks",
    "months": "mo mos month months",
    "years": "y yr yrs year years",
}
_TIME_UNITS = {spelling: unit for unit, spellings in _TIMES.items() for spelling in spellings.split()}
# A week is seven days. Other pairs of units, such as mmol/l and mg/dl, are further apart.
_CORNER_OF_TIME, _CORNER = 1 / 5, 1 / 10


def level_positions(column: RawColumn, declared: Column, codes: list[str], table: RawTable) -> Values:
    """Return each cell's position among the levels. A level wins over a way of writing a gap."""
    levels = list(map(str, declared.levels))
    if not isinstance(words := read_words(column, codes, levels), Words):
        raise InputError(
            f"it holds far more values than its levels {quoted(levels)}; check that it is the right column"
        )
    positions = positions_by_key(declared)
    if strangers := [code for code, text in enumerate(words.texts) if level_key(text) not in positions]:
        row = np.isin(words.codes, strangers).argmax()
        others = [words.texts[code][:40] for code in strangers if code != words.codes[row]]
        raise InputError(
            f"{words.texts[words.codes[row]][:40]!r} on {table.place(row)} is none of the levels {quoted(levels)}"
            + f", nor is {quoted(others, 5)}" * bool(others)
            + "; correct it, or declare it with "
            + option("missing")
        )
    return words.recoded([positions[level_key(text)] for text in words.texts])


def positions_by_key(declared: Column) -> dict[str, float]:
    """Levels such as no and yes may be written in any of the ways that mean the same."""
    positions: dict[str, float] = {}
    if sorted(truths := [TRUTH.get(key(level), -1) for level in declared.levels]) == [0, 1]:
        positions |= {word: truths.index(truth) for word, truth in (TRUTH | {"0": 0, "1": 1}).items()}
        positions[NONE] = np.nan
    return positions | {level_key(level): position for position, level in enumerate(declared.levels)}


def check_range(values: Values, declared: Column, table: RawTable) -> None:
    if declared.kind == "binary":
        wrong, allowed = ~np.isin(values, (0, 1)) & ~np.isnan(values), "0 or 1"
    elif declared.bounds:
        wrong, allowed = (values < declared.bounds[0]) | (values > declared.bounds[1]), f"a {declared}"
    else:
        return
    if wrong.any():
        others = f", nor are {wrong.sum() - 1:,} more" if wrong.sum() > 1 else ""
        is_many = declared.unit and wrong.mean() > 0.1
        raise InputError(
            f"{values[wrong][0]:g} on {table.place(wrong.argmax())} is not {allowed}, as the schema says{others}; "
            + (f"convert the column if its unit is not {declared.unit}" if is_many else "correct it")
            + ", or declare it with "
            + option("missing")
        )


def check_unit(declared: Column, captions: Sequence[object]) -> None:
    """Refuse a column whose row of units names another unit of time than the schema."""
    wanted = _TIME_UNITS.get(key(declared.unit))
    for caption in map(as_written, captions):
        last = re.findall(r"\w+", key(caption))[-1:]
        stated = _TIME_UNITS.get(last[0]) if last and "/" not in caption else None
        if wanted and stated and stated != wanted:
            raise InputError(f"the table says {caption!r}, but the schema says {declared.unit}; convert the column")


def unit_warnings(name: str, values: Values, declared: Column) -> list[str]:
    """Months recorded for days stay within the bounds of days, but crowd at their low end."""
    if not (declared.unit and declared.bounds and declared.bounds[0] >= 0):
        return []
    corner = _CORNER_OF_TIME if key(declared.unit) in _TIME_UNITS else _CORNER
    if (largest := np.nanmax(values)) >= corner * declared.bounds[1]:
        return []
    return [
        f"{name!r} is at most {largest:g} here, though the schema has it in {declared.unit} up to "
        f"{declared.bounds[1]:g}; check that it was not recorded in a larger unit"
    ]
