"""What a file holds beyond a study's columns, by which a site can recognise its people again. It is never sent."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from securefed.names import key
from securefed.tables.columns import label_kind, names_an_identifier

_MOST_UNREAD, _TELLING_VALUES = 20, 10


@dataclass(frozen=True, repr=False)
class Traits:
    row_hashes: NDArray[np.uint64]
    identifier_hashes: NDArray[np.uint64]
    """Of each row's patient number or the like, or 0."""
    unread: dict[str, NDArray[np.float64]]
    """The first few other columns that hold many different numbers."""

    @classmethod
    def of(cls, frame: pd.DataFrame, read: Collection[str]) -> "Traits":
        return cls(row_hashes(frame), identifier_hashes(frame), dict(islice(_unread(frame, read), _MOST_UNREAD)))


def _unread(frame: pd.DataFrame, read: Collection[str]) -> Iterator[tuple[str, NDArray[np.float64]]]:
    keys = {"", *map(key, read)}
    for name, cells in frame.items():
        if key(name) not in keys:
            numbers = cells if cells.dtype.kind in "iuf" else pd.to_numeric(cells.astype(str), errors="coerce")
            values = numbers.where(numbers.abs() <= np.finfo(np.float32).max).to_numpy(float, na_value=np.nan)
            if numbers.nunique() >= _TELLING_VALUES and not label_kind(str(name), values):
                yield str(name), values


def row_hashes(frame: pd.DataFrame) -> NDArray[np.uint64]:
    """Hash each whole row. Other cells than numbers go as text, since a list or a dict has no hash."""
    plain = {k: cells.astype(str) if cells.dtype == object else cells for k, (_, cells) in enumerate(frame.items())}
    return np.asarray(pd.util.hash_pandas_object(pd.DataFrame(plain, copy=False), index=False))


def identifier_hashes(frame: pd.DataFrame) -> NDArray[np.uint64]:
    """Hash the first column that is named as an identifier, unless it only numbers the rows."""
    for name, cells in frame.items():
        if names_an_identifier(str(name)) and (text := cells.astype(str).str.strip()).is_unique:
            numbers = pd.to_numeric(text, errors="coerce")
            if not (numbers.notna().all() and numbers.max() - numbers.min() == len(numbers) - 1):
                return np.asarray(pd.util.hash_pandas_object(text, index=False))
    return np.zeros(len(frame), np.uint64)
