"""Reads one column as numbers, or says what else it is."""

from __future__ import annotations

import datetime
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.advice import option
from securefed.errors import InputError
from securefed.tables.spelling import MISSING, SPACES, TRUTH, is_number, number_pattern

Values = NDArray[np.float64]

_LARGEST = 1e30
_DATE = r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{1,4}(?:[ T].*)?|[0-9]{1,2}:[0-9]{2}.*"
_WITH_SIGN = "[-+]?[$€£¥] ?[-+]?[0-9][0-9., ]*|[-+]?[0-9][0-9., \u00a0]*[-%$€£¥]|[(][0-9][0-9., ]*[)]"
_IDENTIFIERS = {"id", "identifier", "mrn", "uuid", "ssn"}
_COUNTERS = {"index", "row", "no", "nr", "pid", "key", "case", "record", "subject", "patient", "participant", "sample"}
_DATES = {"date", "dob", "birthdate", "timestamp", "datetime"}


@dataclass(frozen=True)
class Column:
    """`readings` holds the values, with NaN for missing ones, under each decimal mark that fits them all."""

    readings: dict[str, Values] = field(default_factory=dict)
    kind: str = "numbers"
    example: str = ""
    """Where the readings differ, a cell that shows it."""


def read_column(cells: pd.Series, codes: list[str], unit: str) -> Column:
    def usable(values: Values) -> Values:
        values = _without_codes(values, codes) if codes else values
        if (large := np.abs(values) > _LARGEST).any():
            raise InputError(
                f"{unit} {cells.index[large.argmax()]} is infinite or larger than {_LARGEST:g}; "
                "correct it, or declare it with " + option("missing")
            )
        return values

    if cells.dtype.kind in "mM" or isinstance(cells.dtype, pd.PeriodDtype):
        return Column(kind="dates")
    if cells.dtype.kind in "biuf":
        return Column(dict.fromkeys(".,", usable(cells.to_numpy(np.float64, na_value=np.nan))))
    column = _read_cells(cells, codes, unit)
    return replace(column, readings={mark: usable(values) for mark, values in column.readings.items()})


def label_kind(name: str, values: Values) -> str | None:
    """Say whether a column of numbers holds identifiers or dates."""
    words = _words(name)
    if _DATES.intersection(words):
        return "dates"
    if (np.floor(values) < values).any():
        return None
    present = values[~np.isnan(values)]
    is_counter = _COUNTERS.intersection(words) or "#" in words or name.startswith("Unnamed: ")
    steps = np.diff(np.sort(present) if is_counter else present)
    if names_an_identifier(name) or (is_counter and steps.all()) or (len(present) >= 10 and (steps == 1).all()):
        return "identifiers"
    return None


def names_an_identifier(name: str) -> bool:
    return bool(
        _IDENTIFIERS.intersection(_words(name)) or re.fullmatch(r"(patient|subject|record|case|study)id", name, re.I)
    )


def _words(name: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+|#", name)]


def _without_codes(values: Values, codes: list[str]) -> Values:
    numbers = pd.to_numeric(pd.Series([code.replace(",", ".") for code in codes], dtype=object), errors="coerce")
    return np.where(np.isin(values, numbers), np.nan, values)


def _read_cells(cells: pd.Series, codes: list[str], unit: str) -> Column:
    stored = np.full(len(cells), np.nan)
    if not isinstance(cells.dtype, pd.StringDtype):
        cells = cells.astype(object)
        if cells.map(lambda cell: isinstance(cell, datetime.date | datetime.time | datetime.timedelta)).mean() > 0.5:
            return Column(kind="dates")
        is_stored = cells.map(lambda cell: isinstance(cell, Real | Decimal | np.bool_)).to_numpy(bool)
        stored[is_stored] = cells[is_stored].map(
            lambda number: float(Decimal(number) if isinstance(number, int) else number)
        )
        cells = cells.mask(is_stored | cells.isna(), "").map(str)
    text = cells.astype("string[pyarrow]").fillna("").str.strip()
    lowered = text.str.lower()
    is_text = ~lowered.isin([*MISSING, *(code.strip().lower() for code in codes)]).to_numpy(bool)
    text, lowered = text[is_text], lowered[is_text]

    def filled(numbers: pd.Series) -> Values:
        values = stored.copy()
        values[is_text] = numbers.to_numpy(np.float64)
        return values

    # One letter alone, such as F for female, is no truth value.
    if lowered.isin([*TRUTH, "0", "1"]).all() and set(lowered.unique()) not in ({"f"}, {"n"}, {"t", "n"}):
        return Column(dict.fromkeys(".,", filled(lowered.map(TRUTH | {"0": 0.0, "1": 1.0}))))
    fits = {mark: text.str.fullmatch(number_pattern(mark)).to_numpy(bool) for mark in ".,"}
    if readings := {mark: filled(_numbers(text, mark)) for mark in fits if fits[mark].all()}:
        differs = len(readings) == 2 and (readings["."] != readings[","])[is_text]
        return Column(readings, example=text.iloc[np.argmax(differs)] if np.any(differs) else "")

    best = max(fits.values(), key=np.sum)
    is_truth = lowered.isin([word for word in TRUTH if len(word) > 1]).to_numpy(bool)
    numbers = best.sum() + np.isfinite(stored).sum() + is_truth.sum()
    if 2 * text.str.fullmatch(_DATE).sum() > len(text) + np.isfinite(stored).sum():
        return Column(kind="dates")
    if numbers < (~best).sum() / 4 and not text[~best].str.fullmatch(_WITH_SIGN).all():
        return Column(kind="text")
    odd = np.argmin(best | (is_truth & (2 * best.sum() < numbers)))
    problem = "has another decimal mark than the rest" if is_number(text.iloc[odd]) else "is not a number"
    raise InputError(
        f"{text.iloc[odd][:40]!r} on {unit} {text.index[odd]} {problem}; "
        "correct it, declare it with " + option("missing") + ", or leave the column out with " + option("exclude")
    )


def _numbers(text: pd.Series, decimal: str) -> pd.Series:
    plain = text.str.replace(f"[{SPACES}+{'.' if decimal == ',' else ','}]", "", regex=True).str.replace("−", "-")
    return plain.str.replace(",", ".").astype("float64[pyarrow]")
