"""Reads one column as numbers or as a few words, or says what else it is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.errors import InputError
from securefed.names import key
from securefed.option_text import option
from securefed.tables.raw import Flags, RawColumn, RawTable, Values
from securefed.tables.spelling import DATE, MISSING, TRUTH, as_written, is_number

MAX_LEVELS = 50
NONE = "none"
"""A gap among numbers or truth values, but a level among other words, such as "mild" and "severe"."""

_LARGEST = 1e30
_WITH_SIGN = "[-+]?[$€£¥] ?[-+]?[0-9][0-9., ]*|[-+]?[0-9][0-9., \u00a0]*[-$€£¥]|[(][0-9][0-9., ]*[)]"
_FLAGS = TRUTH | {"0": 0.0, "1": 1.0, NONE: np.nan}


@dataclass(frozen=True, eq=False, repr=False)
class Numbers:
    readings: dict[str, Values]
    """The values, with NaN for each gap, under each decimal mark that fits them all."""
    example: str = ""
    """Where the readings differ, a cell that shows it."""
    is_percent: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Words:
    codes: NDArray[np.signedinteger]
    """Each cell's place in `texts`, or -1 for a gap."""
    texts: Sequence[str]
    order: Sequence[str] | None = None
    """If the frame or file says that this is a category: any order that it gives the levels."""
    overrules_codes: bool = False
    """Whether value labels say yes and no of other codes than 1 and 0."""

    @classmethod
    def of(cls, values: Values) -> Words:
        codes, distinct = pd.factorize(values)
        return cls(codes, [as_written(float(value)) for value in distinct])

    @property
    def keys(self) -> set[str]:
        return set(map(level_key, self.texts))

    @property
    def are_flags(self) -> bool:
        return self.keys <= _FLAGS.keys()

    def as_flags(self) -> Values:
        return self.recoded([_FLAGS[level_key(text)] for text in self.texts])

    def recoded(self, per_text: Sequence[float]) -> Values:
        return np.take(np.array([*per_text, np.nan], float), self.codes)


def level_key(level: object) -> str:
    """Levels match as names do, and 2.0 matches 2."""
    text = key(level)
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdigit() else text


def read_column(column: RawColumn, codes: list[str], table: RawTable, as_number: bool = False) -> Numbers | Words | str:
    """Return the column's numbers or words; or else "dates" or "text".

    Args:
        codes: The user's own codes for a gap.
        as_number: A schema declares it without levels, which overrules a dtype or value labels.
    """
    if column.is_dates:
        return "dates"
    if not as_number and (column.categories is not None or _is_labelled(column, codes)):
        return read_words(column, codes)
    if column.codes is None:
        values = _usable(column.numbers("."), codes, table)
        return Numbers(dict.fromkeys("." if column.shows_point else ".,", values))
    is_gap = column.among([*MISSING, *map(key, codes)])
    fits = {mark: ~np.isnan(spelled) & ~is_gap for mark, spelled in column.spelled.items()}
    has_numbers = column.stored is not None or any(map(np.any, fits.values()))
    if has_numbers and (marks := [mark for mark in fits if (fits[mark] | is_gap).all()]):
        return _read_numbers(column, marks, is_gap, codes, table)

    words = read_words(column, codes) if len(column.texts) <= MAX_LEVELS + len(MISSING) + len(codes) else "text"
    if isinstance(words, Words) and words.are_flags:
        return words
    best = max(fits.values(), key=lambda marks: column.counts[marks].sum())
    stored, odd = 0 if column.stored is None else np.isfinite(column.stored).sum(), ~best & ~is_gap
    if 2 * column.counts[column.matching(DATE)].sum() > column.counts[~is_gap].sum() + stored:
        return "dates"
    if column.counts[best].sum() + stored < column.counts[odd].sum() / 4 and not column.matching(_WITH_SIGN)[odd].all():
        return words
    row = int(column.per_cell(odd, False).argmax())
    problem = "has another decimal mark than the rest" if is_number(column.text_at(row)) else "is not a number"
    raise InputError(
        f"{column.text_at(row)[:40]!r} on {table.place(row)} {problem}; correct it, declare it with "
        + option("missing")
        + ", or leave the column out with "
        + option("exclude")
        + (". If its values are levels, say so with " + option("categorical") if isinstance(words, Words) else "")
    )


def read_words(column: RawColumn, codes: list[str], levels: Sequence[str] = ()) -> Words | str:
    """Return the column's values as words, or "text" if they are too many. `levels` are never taken for gaps."""
    known = set(map(level_key, levels))
    stored = (
        Words(np.full(column.size, -1), []) if column.stored is None else Words.of(without_codes(column.stored, codes))
    )
    if len(stored.texts) + len(column.texts) > len(known) + 10 * MAX_LEVELS:
        return "text"
    labels = {as_written(float(code)): label for code, label in column.value_labels.items()}
    texts = [text if level_key(text) in known else labels.get(text, text) for text in stored.texts]
    places = stored.codes
    if column.codes is not None:
        places = np.where(column.codes < 0, places, column.codes.astype(np.intp) + len(texts))
        texts += column.texts.to_pylist()
    # Beside + and ++, a dash is a test's negative result.
    levels_too = {NONE, *"-–−" * any(set(text) <= set("+±") for text in texts)}
    gaps = ((MISSING - levels_too) | set(map(level_key, codes))) - known
    kept = [place for place, text in enumerate(texts) if level_key(text) not in gaps]
    renumbered = np.full(len(texts) + 1, -1, np.int16)
    renumbered[kept] = range(len(kept))
    order = [label for _, label in sorted(column.value_labels.items())] if labels else column.categories
    overrules = any(TRUTH.get(key(label), code) != code for code, label in column.value_labels.items())
    words = Words(renumbered[places], [texts[place].strip() for place in kept], order, overrules)
    return words if known or len(words.keys) <= MAX_LEVELS else "text"


def _is_labelled(column: RawColumn, codes: list[str]) -> bool:
    """A scale with labels only at its ends, or a code among measurements, is still a number."""
    if not column.value_labels or column.stored is None:
        return False
    values = without_codes(column.stored, codes)
    return bool((np.isin(values, list(column.value_labels)) | np.isnan(values)).all())


def _read_numbers(column: RawColumn, marks: list[str], is_gap: Flags, codes: list[str], table: RawTable) -> Numbers:
    differs = (column.spelled["."] != column.spelled[","]) & ~is_gap & (len(marks) == 2)
    gaps = column.per_cell(is_gap, False) if is_gap.any() else None

    def read(mark: str) -> Values:
        return _usable(
            column.numbers(mark) if gaps is None else np.where(gaps, np.nan, column.numbers(mark)), codes, table
        )

    readings = {mark: read(mark) for mark in marks} if differs.any() else dict.fromkeys(marks, read(marks[0]))
    numbers = Numbers(readings, str(column.texts[int(differs.argmax())]) if differs.any() else "")
    if not (is_percent := column.matching(".*%") & ~is_gap).any():
        return numbers
    if (is_plain := ~column.per_cell(is_percent, False) & (np.abs(readings[marks[0]]) > 0)).any():
        raise InputError(
            f"the value on {table.place(is_plain.argmax())} has no percent sign, though others have, so it could be a "
            "fraction; write them all alike"
        )
    return replace(numbers, is_percent=True)


def _usable(values: Values, codes: list[str], table: RawTable) -> Values:
    values = without_codes(values, codes)
    if len(values) and max(np.fmax.reduce(values), -np.fmin.reduce(values)) > _LARGEST:
        raise InputError(
            f"{table.place((np.abs(values) > _LARGEST).argmax())} is infinite or larger than {_LARGEST:g}; "
            "correct it, or declare it with " + option("missing")
        )
    return values


def without_codes(values: Values, codes: list[str]) -> Values:
    if not codes:
        return values
    numbers = pd.to_numeric(pd.Series([code.replace(",", ".") for code in codes], dtype=object), errors="coerce")
    return np.where(np.isin(values, numbers), np.nan, values)
