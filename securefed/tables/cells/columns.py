"""Reads one column as numbers or as a few different words, or finds that it holds dates or free text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Flags
from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import option
from securefed.tables.cells import durations, labels
from securefed.tables.cells.codes import without_codes
from securefed.tables.cells.garbling import garblings
from securefed.tables.cells.raw import RawColumn, RawTable, Values
from securefed.tables.cells.widths import as_typed
from securefed.tables.spelling import DATE, MISSING, TRUTH, as_written, is_number

MAX_LEVELS = 50
NONE = "none"
"""This word is a missing value among numbers or truth values, but a level among words such as "mild" and "severe"."""
MAKE_A_DURATION = (
    "a time must be a duration, so subtract each patient's start date from the date, as in `end - start`, and give the "
    "result as it is or as a number of days"
)

_LARGEST = 1e30
_SAMPLED_TEXTS = 1000
"""About so many of a column's different texts are enough to tell whether it holds dates."""
_ACCOUNTING = "[-+]?[$€£¥] ?[-+]?[0-9][0-9., ]*|[-+]?[0-9][0-9., \u00a0]*[-$€£¥]|[(][0-9][0-9., ]*[)]"
"""Matches numbers such as $4, 1.5- and (1.5). A column of them is refused, and not left out as text."""
_FLAGS = TRUTH | {"0": 0.0, "1": 1.0, NONE: np.nan}
_LONG_DECIMAL = re.compile(r"(?=.{9})-?(0|[1-9][0-9]*)\.[0-9]+")


@dataclass(frozen=True, eq=False, repr=False)
class Numbers:
    """A column of numbers whose decimal mark may not be settled yet. The table's other columns may decide it."""

    readings: dict[str, Values]
    """The values under each decimal mark that fits every cell, with NaN for a missing value."""
    example: str = ""
    """If the two decimal marks give different values, a cell that shows the difference, such as "1,234"."""
    has_durations: bool = False
    """Whether some cells are durations. They are NaN in `readings`."""


@dataclass(frozen=True, eq=False, repr=False)
class Words:
    """A column of a few different words. The other sites' tables may decide whether it is a flag or a category."""

    codes: NDArray[np.signedinteger]
    """Each cell's place in `texts`, or -1 for a missing value."""
    texts: Sequence[str]
    order: Sequence[str] | None = None
    """The order that the frame or file gives the levels: empty if it gives none, None for plain text."""
    overrules_codes: bool = False
    """Whether value labels contradict the usual codes, as when 0 is labelled "yes"."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The file's value label for each code."""

    @classmethod
    def of(cls, values: Values) -> Words:
        """Treat a column of numbers as words, with one word for each distinct number."""
        codes, distinct = pd.factorize(values)
        return cls(codes, [as_written(float(value)) for value in distinct])

    @property
    def keys(self) -> set[str]:
        """The distinct words, in the form in which levels are compared."""
        return set(map(level_key, self.texts))

    @property
    def are_flags(self) -> bool:
        """Whether every word is a way to write yes or no."""
        return self.keys <= _FLAGS.keys()

    def as_flags(self) -> Values:
        return self.recoded([_FLAGS[level_key(text)] for text in self.texts])

    def recoded(self, per_text: Sequence[float]) -> Values:
        """Take one number for each of `texts`, and return each cell's number, or NaN for a missing value."""
        return np.take(np.array([*per_text, np.nan], float), self.codes)


def level_key(level: object) -> str:
    """Return the form in which levels are compared. Case and surrounding spaces do not count.

    "2.0" is "2", and "0.10000000149", which a narrow float makes of 0.1, is "0.1".
    """
    text = key(level)
    if _LONG_DECIMAL.fullmatch(text) and (typed := as_typed(float(text))) != float(text):
        return as_written(typed)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def read_column(column: RawColumn, codes: list[str], table: RawTable, as_number: bool = False) -> Numbers | Words | str:
    """Read a column as numbers or as a few different words. If it is neither, return "dates" or "text".

    A column of numbers with a few other cells in it is an error, since dropping those cells would hide a mistake.

    Args:
        codes: The user's codes for a missing value.
        as_number: The user declares the column to be a number. That overrules a categorical dtype, value labels and
            leading zeros.
    """
    if column.is_dates:
        return "dates"
    is_categorical = column.categories is not None and not column.is_durations
    if not as_number and (is_categorical or _is_labelled(column, codes) or code_with_leading_zero(column, codes)):
        return "dates" if _is_mostly_dates(column) else read_words(column, codes)
    if column.codes is None:  # no cell holds text
        values = _usable(column, column.numbers("."), codes, table)
        return Numbers(dict.fromkeys("." if column.shows_point else ".,", values))

    # These masks have one entry for each distinct text, and not for each cell.
    is_missing = column.among([*MISSING, *map(key, codes)])
    is_duration = ~np.isnan(durations.in_unit(column, durations.DAYS)) & ~is_missing
    if is_duration.any() and not as_number and durations.are_levels(column):
        is_duration[:] = False
    is_number_under = {
        mark: (~np.isnan(spelled) & ~is_missing) | is_duration for mark, spelled in column.spelled.items()
    }
    has_numbers = column.stored is not None or any(map(np.any, is_number_under.values()))
    marks = [mark for mark, fits in is_number_under.items() if (fits | is_missing).all()]
    if has_numbers and marks:
        numbers = _read_numbers(column, marks, is_missing | is_duration, codes, table)
        return replace(numbers, has_durations=bool(is_duration.any()))

    words = read_words(column, codes) if len(column.texts) <= MAX_LEVELS + len(MISSING) + len(codes) else "text"
    if isinstance(words, Words) and words.are_flags:
        return words
    if _is_mostly_dates(column):
        return "dates"
    stored_numbers = 0 if column.stored is None else np.isfinite(column.stored).sum()
    best_fit = max(is_number_under.values(), key=lambda fits: column.counts[fits].sum())
    is_other = ~best_fit & ~is_missing
    is_mostly_words = column.counts[best_fit].sum() + stored_numbers < column.counts[is_other].sum() / 4
    if is_mostly_words and not column.matching(_ACCOUNTING)[is_other].all():
        return words
    row = int(column.per_cell(is_other, False).argmax())
    if column.per_cell(column.matching(DATE), False)[row]:
        raise InputError(
            f"{column.text_at(row)[:40]!r} on {table.place(row)} is not a number, but a date among numbers; correct "
            "it, or declare it as a missing value with " + option("missing")
        )
    raise _not_a_number(column.text_at(row), table.place(row), may_be_category=isinstance(words, Words))


def code_with_leading_zero(column: RawColumn, codes: list[str]) -> str:
    """Return one of the column's texts such as "031", unless it has none besides the codes for a missing value."""
    if column.codes is None:
        return ""
    is_code = column.has_leading_zero
    if is_code.any():
        is_code = is_code & ~column.among([key(code) for code in codes])
    return str(column.texts[int(is_code.argmax())]) if is_code.any() else ""


def _is_mostly_dates(column: RawColumn) -> bool:
    """Say whether most cells are dates, or most of many different texts are, as beside "still alive"."""
    if len(column.texts) > _SAMPLED_TEXTS:
        column = column.take(np.arange(column.size) % (len(column.texts) // _SAMPLED_TEXTS) == 0)
    is_date, is_filled = column.matching(DATE), ~column.among(MISSING)
    stored_numbers = 0 if column.stored is None else np.isfinite(column.stored).sum()
    has_many_dates = 2 * is_date.sum() > max(is_filled.sum() + stored_numbers, MAX_LEVELS / 5)
    return bool(has_many_dates or 2 * column.counts[is_date].sum() > column.counts[is_filled].sum() + stored_numbers)


def _not_a_number(cell: str, place: str, may_be_category: bool) -> InputError:
    problem = "has another decimal mark than the rest" if is_number(cell) else "is not a number"
    message = (
        f"{cell[:40]!r} on {place} {problem}; correct it, declare it as a missing value with "
        + option("missing")
        + ", or leave the column out with "
        + option("exclude")
    )
    if may_be_category:
        message += ". If the column is a category, say so with " + option("categorical")
    return InputError(message)


def read_words(column: RawColumn, codes: list[str], levels: Sequence[str] = ()) -> Words | str:
    """Read a column's cells as words, or return "text" if there are too many different ones for a category.

    Args:
        codes: The user's codes for a missing value.
        levels: The declared levels. One of these, such as "NA", is never taken for a missing value.
    """
    declared = set(map(level_key, levels))
    if column.stored is None:
        stored = Words(np.full(column.size, -1), [])
    else:
        stored = Words.of(without_codes(column.stored, codes, column.width))
    if len(stored.texts) + len(column.texts) > len(declared) + 10 * MAX_LEVELS:
        return "text"

    # The stored numbers come first, each under its value label if it has one. The texts follow.
    label_of_code = column.label_of_text
    texts = [text if level_key(text) in declared else label_of_code.get(level_key(text), text) for text in stored.texts]
    places = stored.codes
    if column.codes is not None:
        places = np.where(column.codes < 0, places, column.codes.astype(np.intp) + len(texts))
        texts += column.texts.to_pylist()

    missing = set(MISSING) - {NONE}
    if any(set(text) <= set("+±") for text in texts):
        missing -= set("-–−")  # beside + and ++, a dash is a test's negative result
    missing = (missing | set(map(level_key, codes)).union(*map(garblings, codes))) - declared
    kept = [place for place, text in enumerate(texts) if level_key(text) not in missing]
    renumbered = np.full(len(texts) + 1, -1, np.int16)
    renumbered[kept] = range(len(kept))

    order = column.categories
    if label_of_code:
        order = [label_of_code.get(code, code) for code in sorted({*label_of_code, *stored.keys}, key=float)]
    overrules = any(TRUTH.get(key(label), code) != code for code, label in column.value_labels.items())
    words = Words(renumbered[places], [texts[place].strip() for place in kept], order, overrules, label_of_code)
    return words if declared or len(words.keys) <= MAX_LEVELS else "text"


def _is_labelled(column: RawColumn, codes: list[str]) -> bool:
    if not column.value_labels or column.stored is None:
        return False
    return labels.is_category(column.value_labels, without_codes(column.stored, codes, column.width), column.is_nominal)


def _read_numbers(column: RawColumn, marks: list[str], is_missing: Flags, codes: list[str], table: RawTable) -> Numbers:
    """Read a column whose texts are all numbers or missing values, under each decimal mark that fits them."""
    missing_cells = column.per_cell(is_missing, False) if is_missing.any() else None

    def read(mark: str) -> Values:
        values = column.numbers(mark)
        if missing_cells is not None:
            values = np.where(missing_cells, np.nan, values)
        return _usable(column, values, codes, table)

    is_ambiguous = (column.spelled["."] != column.spelled[","]) & ~is_missing
    if len(marks) == 2 and is_ambiguous.any():
        return Numbers({mark: read(mark) for mark in marks}, example=str(column.texts[int(is_ambiguous.argmax())]))
    return Numbers(dict.fromkeys(marks, read(marks[0])))


def _usable(column: RawColumn, values: Values, codes: list[str], table: RawTable) -> Values:
    """Turn the codes for a missing value into NaN, and refuse any value that is too large to sum."""
    values = without_codes(values, codes, column.width)
    if len(values) and max(np.fmax.reduce(values), -np.fmin.reduce(values)) > _LARGEST:
        raise InputError(
            f"the value on {table.place((np.abs(values) > _LARGEST).argmax())} is infinite or larger than "
            f"{_LARGEST:g}; correct it, or declare it as a missing value with " + option("missing")
        )
    return values
