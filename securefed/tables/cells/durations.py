"""Reads durations, such as "5 days 12:00:00" or "P5D", as numbers of days or of the schema's unit of time."""

import re

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.schema import Column

DAYS = "days"
DECLARE_THE_UNIT = (
    "give the column a unit of time (seconds, minutes, hours, days, weeks, months or years) in " + option("schema")
)

_DAY = 86_400
_UNITS = {
    "seconds": (1, "sec secs second"),
    "minutes": (60, "min mins minute"),
    "hours": (3600, "h hr hrs hour"),
    DAYS: (_DAY, "d day"),
    "weeks": (7 * _DAY, "w wk wks week"),
    "months": (365.25 * _DAY / 12, "mo mos month"),
    "years": (365.25 * _DAY, "y yr yrs year"),
}
"""Each unit's length in seconds, and its other spellings."""
_UNIT_OF_SPELLING = {spelling: unit for unit, (_, others) in _UNITS.items() for spelling in [unit, *others.split()]}

_WHOLE_DAYS = "-?[0-9]{1,5} days?"
_AS_PANDAS_WRITES = rf"{_WHOLE_DAYS}(?:,? [+]?[0-9]{{1,2}}:[0-9]{{2}}:[0-9]{{2}}(?:[.][0-9]{{1,9}})?)?"
_ISO_CLOCK = "T(?:[0-9]{1,2}H)?(?:[0-9]{1,2}M)?(?:[0-9]{1,4}(?:[.][0-9]{1,9})?S)?"
_ISO = f"-?P(?:[0-9]{{1,4}}W|-?[0-9]{{1,5}}D(?:{_ISO_CLOCK})?|{_ISO_CLOCK})"
"""Only the forms that pandas reads rightly. It would take P1M for a minute, and P1.5D for five days."""
_FEW_LEVELS = 5
_CELLS_OF_A_LEVEL = 4


def time_unit(spelling: str) -> str | None:
    """Return the unit of time that a word such as "hrs" stands for, if any."""
    return _UNIT_OF_SPELLING.get(key(spelling))


def unit_in_name(name: str) -> str | None:
    """Return the unit of time that a column's name, such as "stay_hours", ends or starts with."""
    words = [word for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name) if len(word) > 3]
    return next(filter(None, map(time_unit, words[-1:] + words[:1])), None)


def in_unit(column: RawColumn, unit: str) -> Values:
    """Return the duration that each of the column's texts spells, or NaN. `unit` is as `time_unit` returns it."""
    values = np.full(len(column.texts), np.nan)
    if not (column.containing("day").any() or column.containing("P").any()):
        return values
    fits = column.matching(f"{_AS_PANDAS_WRITES}|{_ISO}")
    if fits.any():
        spans = pd.to_timedelta(column.texts.filter(fits).to_pylist(), errors="coerce")
        # A fixed resolution, since pandas would choose one for all the texts by the finest among them.
        values[fits] = spans.as_unit("us").to_numpy() / np.timedelta64(int(_UNITS[unit][0]), "s")
    return values


def are_levels(column: RawColumn) -> bool:
    """Say whether texts such as "7 days" and "14 days" are so few, and recur so often, that they name groups."""
    counts = column.counts[column.matching(_WHOLE_DAYS)]
    are_few = 0 < len(counts) <= _FEW_LEVELS and counts.sum() >= _CELLS_OF_A_LEVEL * len(counts)
    has_clock_times = column.matching(f"{_WHOLE_DAYS}[, ].+").any()
    return bool(are_few and not has_clock_times and not column.is_durations)


def unit_for(declared: Column) -> str | None:
    """Return the unit in which a column's durations are read, or None if its declared unit is not one of time."""
    return time_unit(declared.unit or DAYS)


def with_durations(column: RawColumn, plain: Values, declared: Column, table: RawTable) -> Values:
    """Fill in the column's durations beside its plain numbers. Raise unless the two are known to have one unit."""
    unit = unit_for(declared)
    if unit is None:
        raise InputError(f"the column holds durations, but its unit is {declared.unit!r}; " + DECLARE_THE_UNIT)
    lacks_unit = np.abs(plain) > 0
    if lacks_unit.any() and not declared.unit:
        raise InputError(
            f"the value on {table.place(lacks_unit.argmax())} is a plain number among durations, so its unit is "
            "unknown; write it as a duration, or " + DECLARE_THE_UNIT
        )
    return np.asarray(np.fmax(plain, column.per_cell(in_unit(column, unit), np.nan)))
