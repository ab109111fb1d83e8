"""Checks a column against what the schema declares: its levels, its bounds and its unit."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from securefed.errors import InputError, quoted
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells import garbling
from securefed.tables.cells.columns import NONE, Words, level_key, read_words
from securefed.tables.cells.durations import time_unit
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.cells.widths import is_among
from securefed.tables.schema import Column
from securefed.tables.spelling import TRUTH, as_written

# If no value reaches this share of the upper bound, the column may be in a larger unit. Weeks are only 7 times days,
# while other pairs of units, such as mmol/l and mg/dl, are further apart.
_LOW_SHARE_OF_TIME = 1 / 5
_LOW_SHARE = 1 / 10


def level_positions(column: RawColumn, declared: Column, codes: list[str], table: RawTable) -> Values:
    """Return each cell's position among the declared levels. A declared level such as "NA" is not a missing value."""
    levels = list(map(str, declared.levels))
    words = read_words(column, codes, levels)
    if not isinstance(words, Words):
        raise InputError(
            f"the column holds far more different values than its declared levels {quoted(levels)}; check that it is "
            "the right column"
        )
    positions = positions_by_key(declared)
    undeclared = [code for code, text in enumerate(words.texts) if level_key(text) not in positions]
    if undeclared:
        row = np.isin(words.codes, undeclared).argmax()
        first = words.codes[row]
        problem = f"{words.texts[first][:40]!r} on {table.place(row)} is none of the levels {quoted(levels)}"
        if others := [words.texts[code][:40] for code in undeclared if code != first]:
            problem += f", nor is {quoted(others, 5)}"
        if garbling.garbled_pair(levels, [words.texts[first]]) or garbling.LOST in words.texts[first]:
            raise InputError(f"{problem}; " + garbling.REMEDY)
        raise InputError(f"{problem}; correct it, or declare it as a missing value with " + option("missing"))
    return words.recoded([positions[level_key(text)] for text in words.texts])


def positions_by_key(declared: Column) -> dict[str, float]:
    """Map each accepted spelling to its level's position. Levels "no" and "yes" also accept N, Y, 0, 1 and so on."""
    positions = _positions_of_garbled_levels(declared)
    truths = [TRUTH.get(key(level), -1) for level in declared.levels]
    if sorted(truths) == [0, 1]:
        positions |= {word: truths.index(truth) for word, truth in (TRUTH | {"0": 0, "1": 1}).items()}
        positions[NONE] = np.nan
    return positions | {level_key(level): position for position, level in enumerate(declared.levels)}


def _positions_of_garbled_levels(declared: Column) -> dict[str, float]:
    """Map what a wrong encoding makes of each level to its position, if no other level can come out the same.

    A question mark may have been typed, and a text that has lost all its letters may have been any other.
    """
    garbled = [garbling.garblings(str(level)) for level in declared.levels]
    counts = Counter(form for forms in garbled for form in forms)
    return {
        form: position
        for position, forms in enumerate(garbled)
        for form in forms
        if counts[form] == 1 and "?" not in form and (garbling.LOST not in form or re.search("[a-z]{2}", form))
    }


def check_range(values: Values, declared: Column, table: RawTable, width: int) -> None:
    """Raise if a value lies outside the declared bounds, or if a binary column holds anything but 0 and 1."""
    if declared.kind == "binary":
        allowed = "0 or 1"
        wrong = ~np.isin(values, (0, 1)) & ~np.isnan(values)
    elif declared.bounds:
        allowed = f"a {declared}"
        wrong = (values < declared.bounds[0]) | (values > declared.bounds[1])
        wrong[wrong] = ~is_among(values[wrong], declared.bounds, width)
    else:
        return
    if not wrong.any():
        return
    problem = f"{values[wrong][0]:g} on {table.place(wrong.argmax())} is not {allowed}, as the schema says"
    if wrong.sum() > 1:
        problem += f", nor are {wrong.sum() - 1:,} more"
    may_be_another_unit = declared.unit and wrong.mean() > 0.1
    remedy = f"convert the column if its unit is not {declared.unit}" if may_be_another_unit else "correct it"
    raise InputError(f"{problem}; {remedy}, or declare it as a missing value with " + option("missing"))


def check_unit(declared: Column, captions: Sequence[object]) -> None:
    """Refuse a column whose row of units names another unit of time than the schema."""
    wanted = time_unit(declared.unit)
    for caption in map(as_written, captions):
        words = re.findall(r"\w+", key(caption))
        is_rate = "/" in caption  # such as mg/day
        stated = time_unit(words[-1]) if words and not is_rate else None
        if wanted and stated and stated != wanted:
            raise InputError(
                f"the table says {caption!r}, but the schema says {declared.unit}; convert the column to "
                f"{declared.unit}, and correct its row of units"
            )


def unit_warnings(name: str, values: Values, declared: Column) -> list[str]:
    """Warn if all values lie near the low end of the bounds, as months do when the schema expects days."""
    if not (declared.unit and declared.bounds and declared.bounds[0] >= 0):
        return []
    low_share = _LOW_SHARE_OF_TIME if time_unit(declared.unit) else _LOW_SHARE
    largest = np.nanmax(values)
    if largest >= low_share * declared.bounds[1]:
        return []
    return [
        f"{name!r} is at most {largest:g} here, though the schema has it in {declared.unit} up to "
        f"{declared.bounds[1]:g}; check that it was not recorded in a larger unit"
    ]
