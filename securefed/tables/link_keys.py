"""Reads the identifiers by which tables are linked, and spells them so that every site arrives at the same *key*.

Letter case and spaces do not count. Nor does it matter whether a file holds a number or a text: 7, 7.0, "7" and "007"
are one key, since a spreadsheet drops leading zeros. So are 1234 and "1,234". Any other character counts, so "A-7" is
not "A7".
"""

import re
import unicodedata

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.array_types import Flags
from securefed.errors import InputError
from securefed.names import key
from securefed.tables.cells.raw import RawColumn, RawTable
from securefed.tables.patient_column import PLACEHOLDERS
from securefed.tables.questions import BAD_LINK
from securefed.tables.spelling import as_written

_SPACE = re.compile(r"[\s\u200b-\u200d\u2060\ufeff]")
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:\.0+)?")
_IN_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}(?:[,.'\u2019][0-9]{3})+")
_ROUNDED_NUMBER = re.compile(r"[0-9](?:[.,][0-9]+)?e\+[0-9]+")
"""How a spreadsheet writes a long number, such as 1.23457E+15."""


def read_cells(name: str, cells: pd.Series, table: RawTable) -> RawColumn:
    """Take the identifiers' column from a frame. Raise if a number in it is too long for its type to be exact."""
    if pd.api.types.infer_dtype(cells) == "bytes":  # as pandas reads a SAS file
        cells = cells.str.decode("utf-8", "replace")
    column = RawColumn.of(name, cells, keep_text=True)
    if column.stored is not None:
        for row in np.flatnonzero(np.abs(column.stored) >= (2**53 if column.width == 8 else 2**24)).tolist():
            if isinstance(cells.iloc[row], float | np.floating):
                raise _has_lost_digits(table, row, name)
    return column


def spelled(identifier: str) -> str:
    """Return an identifier's key, or "" if it only stands for a missing identifier."""
    text = _SPACE.sub("", unicodedata.normalize("NFKC", identifier).casefold())
    if text in PLACEHOLDERS:
        return ""
    number = _WHOLE_NUMBER.fullmatch(text)
    return number[1] if number else text


def keys_of(table: RawTable, link: str) -> NDArray[np.object_]:
    """Return each row's key, which is "" if the row has no identifier."""
    column, *others = (column for column in table.columns if key(column.name) == key(link))
    if others:
        raise InputError(f"several columns are called {link!r}; rename all but the one that links the tables", BAD_LINK)
    texts = _without_separators(column.texts.to_pylist())
    keys = column.per_cell(np.array(list(map(spelled, texts)), object), "").astype(object)
    if column.stored is not None:
        is_number = ~np.isnan(column.stored)
        keys[is_number] = [spelled(as_written(number)) for number in column.stored[is_number].tolist()]
    for row, own_key in enumerate(keys):
        if "+" in own_key and _ROUNDED_NUMBER.fullmatch(own_key):
            raise _has_lost_digits(table, row, link)
    return keys


def _without_separators(texts: list[str]) -> list[str]:
    """Take the separators of thousands out of numbers. "7.000" is 7, unless the column also has one such as "7.001"."""
    grouped = set(filter(_IN_THOUSANDS.fullmatch, texts))
    if all(text.endswith(".000") for text in grouped):
        return texts
    return [re.sub("[^0-9]", "", text) if text in grouped else text for text in texts]


def is_unique(keys: NDArray[np.object_]) -> Flags:
    """Mark the rows that have a key which no other row has."""
    return np.asarray((keys != "") & ~pd.Series(keys, dtype=object).duplicated(keep=False).to_numpy())


def check_one_row_each(keys: NDArray[np.object_], kept: Flags, table: RawTable, link: str) -> None:
    """Raise unless each kept row has a key of its own. The messages name rows, and never an identifier."""
    rows = np.flatnonzero(kept)
    missing = rows[keys[rows] == ""]
    if len(missing):
        raise InputError(
            f"{link!r} is missing on {table.place(missing[0])}{_and_more(len(missing) - 1)}, and a row cannot be "
            "linked without it; fill it in, or delete the row",
            BAD_LINK,
        )
    repeats = rows[pd.Series(keys[rows], dtype=object).duplicated().to_numpy()]
    if len(repeats):
        first = rows[keys[rows] == keys[repeats[0]]][0]
        raise InputError(
            f"{link!r} of {table.place(first)} is repeated on {table.place(repeats[0])}{_and_more(len(repeats) - 1)}, "
            "but linking needs one row for each patient; keep one, such as the first visit. Letter case, spaces and "
            "leading zeros do not make identifiers differ",
            BAD_LINK,
        )


def _and_more(count: int) -> str:
    return f" (and so for {count:,} more)" if count else ""


def _has_lost_digits(table: RawTable, row: int, link: str) -> InputError:
    return InputError(
        f"{link!r} on {table.place(row)} is a number so long that it may have lost its last digits, and could match "
        "the wrong patient; export the identifiers as text",
        BAD_LINK,
    )
