"""What a file holds beyond a study's columns, by which a site can recognise its people again. It is never sent."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.names import key
from securefed.tables.identifiers import label_kind, names_an_identifier
from securefed.tables.raw import RawColumn, RawTable, Values

Hashes = NDArray[np.uint64]

_MOST_UNREAD, _TELLING_VALUES = 20, 10


@dataclass(frozen=True, repr=False)
class Traits:
    row_hashes: Hashes
    identifier_hashes: Hashes
    """Of each row's patient number or the like, or 0."""
    unread: dict[str, Values]
    """The first few other columns that hold many different numbers."""

    @classmethod
    def of(cls, table: RawTable, read: Collection[str]) -> "Traits":
        rows = np.zeros(len(table.lines), np.uint64)
        for column in table.columns:
            rows = rows * np.uint64(0x9E3779B97F4A7C15) + _hashes(column)
        return cls(rows, _identifier_hashes(table), dict(islice(_unread(table, read), _MOST_UNREAD)))


def _unread(table: RawTable, read: Collection[str]) -> Iterator[tuple[str, Values]]:
    keys = {"", *map(key, read)}
    for column in table.columns:
        if key(column.name) not in keys and not column.is_dates:
            values = np.where(np.abs(values := column.numbers(".")) <= np.finfo(np.float32).max, values, np.nan)
            if pd.Series(values).nunique() >= _TELLING_VALUES and not label_kind(column.name, values):
                yield column.name, values


def _hashes(column: RawColumn) -> Hashes:
    """A number hashes alike whether it is stored or spelled, so that a text in one cell changes no other's hash."""
    numbers = column.numbers(".")
    hashes = pd.util.hash_array(np.where(np.isnan(numbers), np.inf, numbers))
    if column.codes is None:
        return np.asarray(hashes)
    texts = pd.util.hash_array(column.texts.to_numpy(zero_copy_only=False), categorize=False)
    is_text = np.isnan(column.spelled["."]) & (column.is_word | ~np.isnan(column.spelled[","]))
    return np.where(column.per_cell(is_text, False), column.per_cell(texts, np.uint64(0)), hashes)


def _identifier_hashes(table: RawTable) -> Hashes:
    """Hash the first column that is named as an identifier, unless it only numbers the rows."""
    for column in table.columns:
        is_identifier = names_an_identifier(column.name) and np.ptp(column.numbers(".")) != column.size - 1
        if is_identifier and pd.Index(hashes := _hashes(column)).is_unique:
            return hashes
    return np.zeros(len(table.lines), np.uint64)
