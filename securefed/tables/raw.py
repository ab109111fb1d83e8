"""A table's cells before they are interpreted: plain numbers as floats, and each distinct text stored once."""

from __future__ import annotations

import datetime
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from securefed.array_types import Flags, Indices
from securefed.tables.spelling import MISSING, SPACES, as_written, number_pattern

Values = NDArray[np.float64]

_PROBE = 100
_WITH_TIME = (datetime.datetime, datetime.timedelta)
_COMMON_MISSING = pa.array(["", "NA", "NaN", "N/A", "."])


@dataclass(frozen=True, eq=False, repr=False)
class RawColumn:
    """One column's cells, each of which is a stored number, a text, or blank.

    Each distinct text is stored and examined only once, which is what makes large files fast. So `matching`, `among`,
    `counts`, `spelled` and `is_word` have one entry for each of `texts`, and `per_cell` spreads those over the cells.
    """

    name: str
    size: int
    stored: Values | None = None
    """Each cell's number, or NaN if it holds text or nothing. None if no cell is a stored number."""
    codes: NDArray[np.signedinteger] | None = None
    """Each cell's place in `texts`, or -1 if it holds no text. None if no cell holds text."""
    texts: pa.Array = field(default_factory=lambda: pa.array([], pa.string()))
    shows_point: bool = False
    """Whether the stored numbers were written with what can only be a decimal point."""
    is_dates: bool = False
    is_index: bool = False
    categories: Sequence[str] | None = None
    """The levels of a pandas Categorical in their order, or empty if it has no order. None for any other column."""
    value_labels: Mapping[float, str] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, cells: pd.Series, keep_text: bool = False) -> RawColumn:
        """Take a column of a frame. With `keep_text`, a text such as "01" stays text, and is not made a number."""
        column = cls(name, len(cells))
        if cells.dtype.kind in "mM" or isinstance(cells.dtype, pd.PeriodDtype):
            return replace(cls.of(name, cells.astype("string"), keep_text=True), is_dates=True)
        if cells.dtype.kind in "biuf":
            return replace(column, stored=cells.to_numpy(np.float64, na_value=np.nan))
        if isinstance(cells.dtype, pd.CategoricalDtype):
            levels = [as_written(level).strip() for level in cells.cat.categories]
            # pandas sorts the categories if it is given no order, and then the order says nothing.
            has_order = cells.cat.ordered or not cells.cat.categories.is_monotonic_increasing
            return replace(cls.of(name, cells.astype(object), keep_text=True), categories=levels if has_order else [])
        if cells.dtype != object and pd.api.types.is_string_dtype(cells.dtype):
            return column._with_text(pa.chunked_array(pa.array(cells)), keep_text)
        return column._with_objects(cells.astype(object))

    @classmethod
    def for_private_study(cls, name: str, cells: pd.Series) -> RawColumn:
        """Like `of` with `keep_text`, but so that no cell affects how another is spelled.

        If one date in a column has a time of day, pandas would print a time for all of them.
        """
        if cells.dtype.kind in "mMO" and not isinstance(cells.dtype, pd.StringDtype):
            spelled = [
                str(cell).removesuffix(" 00:00:00") if isinstance(cell, _WITH_TIME) and cell is not pd.NaT else cell
                for cell in cells
            ]
            cells = pd.Series(spelled, dtype=object)
        return cls.of(name, cells, keep_text=True)

    def per_cell(self, per_text: ArrayLike, otherwise: object) -> NDArray[Any]:
        """Take one value for each of `texts`, and return each cell's value. A cell without text gets `otherwise`."""
        if self.codes is None:
            return np.full(self.size, otherwise)
        return np.take(np.append(per_text, np.asarray(otherwise)), self.codes)

    def matching(self, pattern: str) -> Flags:
        """Mark the texts that match a regular expression from start to end."""
        return _flags(pc.match_substring_regex(self.texts, f"^(?:{pattern})$"))

    def among(self, words: Sequence[str] | frozenset[str]) -> Flags:
        """Mark the texts that, in lower case, are among these words."""
        return _flags(pc.is_in(pc.utf8_lower(self.texts), pa.array([*words], self.texts.type)))

    @cached_property
    def counts(self) -> Indices:
        """For each of `texts`, how many cells hold it."""
        return np.zeros(0, np.intp) if self.codes is None else np.bincount(self.codes + 1, minlength=1)[1:]

    @cached_property
    def spelled(self) -> dict[str, Values]:
        """For each decimal mark, "." and ",", the number that each text spells under that mark, or NaN."""
        return {mark: self._numbers(mark) for mark in ".,"}

    @cached_property
    def is_word(self) -> Flags:
        """Marks the texts that are neither a number nor a way of writing a missing value."""
        return np.asarray(np.isnan(self.spelled["."]) & np.isnan(self.spelled[","]) & ~self.among(MISSING))

    def numbers(self, mark: str) -> Values:
        """Return each cell's number under this decimal mark, or NaN if the cell is not a number."""
        if self.stored is not None and self.codes is None:
            return self.stored
        values = self.per_cell(self.spelled[mark] if self.codes is not None else [], np.nan)
        return values if self.stored is None else np.fmax(values, self.stored)

    @property
    def label_of_text(self) -> dict[str, str]:
        """`value_labels`, with each code spelled as a cell would be, as in {"1": "male"}."""
        return {as_written(float(code)): label for code, label in self.value_labels.items()}

    def is_blank(self, rows: Indices) -> Flags:
        blank = np.ones(len(rows), bool) if self.stored is None else np.isnan(self.stored[rows])
        return blank if self.codes is None else blank & (self.codes[rows] < 0)

    def text_at(self, row: int) -> str:
        return "" if self.codes is None or self.codes[row] < 0 else str(self.texts[int(self.codes[row])])

    def take(self, rows: Flags) -> RawColumn:
        column = replace(self, size=int(rows.sum()), stored=None if self.stored is None else self.stored[rows])
        return column if self.codes is None else column._coded(self.codes[rows], self.texts)

    def _with_text(self, text: pa.ChunkedArray, keep_text: bool) -> RawColumn:
        text = text.fill_null("") if text.null_count else text
        with suppress(pa.ArrowInvalid):
            if not keep_text and (plain := self._as_plain_numbers(text)):
                return plain
        encoded = text.dictionary_encode().combine_chunks()
        texts = pc.utf8_trim_whitespace(encoded.dictionary)
        # East Asian keyboards type letters and digits at full width.
        if not pc.all(pc.string_is_ascii(texts)).as_py():
            is_wide = pc.match_substring_regex(texts, "^[ -~\uff01-\uff5e]*$")
            texts = pc.if_else(is_wide, pc.utf8_normalize(texts, "NFKC"), texts)
        return self._coded(encoded.indices.to_numpy(), texts)

    def _as_plain_numbers(self, text: pa.ChunkedArray) -> RawColumn | None:
        """Read a column of plain numbers the fast way. Raise `ArrowInvalid` if it holds anything else.

        Return None if its points might separate thousands, as in 1.234. Such a column stays text for now.
        """
        probe = text.slice(0, _PROBE)
        _as_floats(probe)  # raises at once for most columns of words
        fits_comma = pc.match_substring_regex(probe, f"^(?:{number_pattern(',')}|[^.]*|[.])$")
        shows_point = pc.all(fits_comma).as_py() is False
        if not shows_point and pc.any(pc.match_substring(text, ".")).as_py():
            return None
        return replace(self, stored=_as_floats(text), shows_point=shows_point)

    def _with_objects(self, cells: pd.Series) -> RawColumn:
        """Take cells of mixed Python types, as a workbook gives them."""
        type_of_cell, types = pd.factorize(cells.map(type))

        def is_of_type(wanted: Any) -> Flags:
            is_wanted = np.array([issubclass(kind, wanted) for kind in types], bool)
            return np.asarray(is_wanted[type_of_cell])

        is_stored = is_of_type(Real | Decimal | np.bool_)
        is_time = is_of_type(datetime.date | datetime.time | datetime.timedelta)
        is_blank = (cells.isna() | cells.isin([""])).to_numpy() if not is_stored.all() else ~is_stored
        is_dates = bool(2 * (is_time & ~is_blank).sum() > (~is_blank).sum())
        stored = np.full(len(cells), np.nan)
        # By way of Decimal, an integer that no float can hold becomes infinite, and is refused as that.
        stored[is_stored] = [float(Decimal(cell) if isinstance(cell, int) else cell) for cell in cells[is_stored]]
        text = pa.chunked_array([cells.mask(is_stored | is_blank, "").map(str).tolist()], pa.string())
        column = self._with_text(text, keep_text=True)
        return replace(column, stored=None if np.isnan(stored).all() else stored, is_dates=is_dates)

    def _coded(self, codes: NDArray[np.signedinteger], texts: pa.Array) -> RawColumn:
        """Return the column with these codes and texts, without any text that is blank or that no cell holds."""
        is_kept = (np.bincount(codes + 1, minlength=len(texts) + 1)[1:] > 0) & _flags(pc.not_equal(texts, ""))
        places = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1).astype(np.min_scalar_type(-len(texts) - 2))
        return replace(self, codes=places[codes] if is_kept.any() else None, texts=texts.filter(is_kept))

    def _numbers(self, mark: str) -> Values:
        fits = self.matching(number_pattern(mark))
        thousands = "." if mark == "," else ","
        plain = pc.replace_substring_regex(self.texts.filter(fits), f"[{SPACES}+%{thousands}]", "")
        values = np.full(len(self.texts), np.nan)
        values[fits] = pc.replace_substring(pc.replace_substring(plain, "−", "-"), ",", ".").cast("float64").to_numpy()
        return values


@dataclass(frozen=True, eq=False, repr=False)
class RawTable:
    """A table's named columns, whose cells are not yet interpreted. It has the same `unit` and so on as its `Grid`."""

    columns: list[RawColumn]
    lines: pd.Index
    """Each row's place in the file or frame, for messages."""
    unit: str = "row"
    delimiter: str | None = None
    captions: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each column, its cells in any rows of units or labels below the header."""
    warnings: Sequence[str] = ()
    assumed_encoding: str | None = None

    def place(self, row: int | np.integer) -> str:
        """Name a row for a message, as in "line 12"."""
        return f"{self.unit} {self.lines[int(row)]}"

    def take(self, rows: Flags) -> RawTable:
        if rows.all():
            return self
        return replace(self, columns=[column.take(rows) for column in self.columns], lines=self.lines[rows])

    def without(self, rows: Indices, warning: str) -> RawTable:
        """Return the table without these rows. If there are any, add the warning."""
        kept = np.ones(len(self.lines), bool)
        kept[rows] = False
        warnings = [*self.warnings, warning] if len(rows) else self.warnings
        return replace(self.take(kept), warnings=warnings)


def _as_floats(text: pa.ChunkedArray) -> Values:
    try:
        # Looking for a word costs as much as reading a number, and most missing values are blank.
        return _cast(text, lambda piece: pc.binary_length(piece).to_numpy() > 0)
    except pa.ArrowInvalid:
        return _cast(text, lambda piece: ~_flags(pc.is_in(piece, _COMMON_MISSING.cast(text.type))))


def _cast(text: pa.ChunkedArray, mark_numbers: Callable[[pa.Array], Flags]) -> Values:
    values = np.full(len(text), np.nan)
    start = 0
    for piece in text.chunks:
        own_values = values[start : start + len(piece)]
        is_number = mark_numbers(piece)
        if is_number.all():
            own_values[:] = piece.cast("float64").to_numpy()
        else:
            own_values[is_number] = piece.filter(is_number).cast("float64").to_numpy()
        start += len(piece)
    return values


def _flags(marks: pa.Array) -> Flags:
    return np.asarray(marks.to_numpy(zero_copy_only=False), bool)
