"""A table's cells before they are interpreted: plain numbers as floats, and each distinct text stored once."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from securefed.array_types import Flags, Indices
from securefed.forking import cached_property
from securefed.tables.cells.objects import plain_cells
from securefed.tables.spelling import LEADING_ZERO, MISSING, SPACES, as_written, number_pattern

Values = NDArray[np.float64]

_PROBE = 100
_NO_TEXTS = pa.array([], pa.string())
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
    texts: pa.Array = field(default_factory=lambda: _NO_TEXTS)
    shows_point: bool = False
    """Whether the stored numbers were written with what can only be a decimal point."""
    width: int = 8
    """How many bytes each stored number had, if the column's type tells."""
    has_percent_format: Flags | None = None
    """Marks the stored numbers that a workbook shows as percentages. None if it shows none that way."""
    is_dates: bool = False
    is_durations: bool = False
    """Whether any cell has the type of a duration. Such a cell is kept as its text, as a date is."""
    is_index: bool = False
    categories: Sequence[str] | None = None
    """The levels of a pandas Categorical in their order, or empty if it has no order. None for any other column."""
    value_labels: Mapping[float, str] = field(default_factory=dict)
    is_nominal: bool = False
    """Whether the file marks the column as having no order."""

    @classmethod
    def of(cls, name: str, cells: pd.Series, keep_text: bool = False) -> RawColumn:
        """Take a column of a frame. With `keep_text`, a text such as "01" stays text, and is not made a number."""
        column = cls(name, len(cells))
        if cells.dtype.kind == "M" or isinstance(cells.dtype, pd.PeriodDtype):
            return replace(cls.of(name, cells.astype("string"), keep_text=True), is_dates=True)
        if cells.dtype.kind == "m":
            # By way of NumPy's type, since pandas 2 prints Arrow's durations as counts of their resolution.
            spans = pd.Series(pa.array(cells).to_numpy(zero_copy_only=False))
            return replace(cls.of(name, spans.astype("string"), keep_text=True), is_durations=True)
        if cells.dtype.kind in "biuf":
            width = min(np.asarray(cells.array[:0]).itemsize, 8) if cells.dtype.kind == "f" else 8
            return replace(column, stored=cells.to_numpy(np.float64, na_value=np.nan), width=width)
        if isinstance(cells.dtype, pd.CategoricalDtype):
            levels = [as_written(level).strip() for level in cells.cat.categories]
            # pandas sorts the categories if it is given no order, and then the order says nothing.
            has_order = cells.cat.ordered or not cells.cat.categories.is_monotonic_increasing
            return replace(column._with_objects(cells.astype(object)), categories=levels if has_order else [])
        if _is_arrow_text(cells.dtype):
            return column._with_text(pa.chunked_array(pa.array(cells)), keep_text)
        return column._with_objects(cells.astype(object))

    @classmethod
    def for_private_study(cls, name: str, cells: pd.Series, is_file: bool) -> RawColumn:
        """Like `of` with `keep_text`, but so that no cell affects how another is read.

        If one date in a column has a time of day, pandas would print a time for all of them. And one odd cell changes
        the type of a frame's column, so only a file can say how wide its floats are.
        """
        if cells.dtype.kind not in "biuf" and not _is_arrow_text(cells.dtype):
            return cls(name, len(cells))._with_objects(cells.astype(object))
        column = cls.of(name, cells, keep_text=True)
        return column if is_file else replace(column, width=8)

    def per_cell(self, per_text: ArrayLike, otherwise: object) -> NDArray[Any]:
        """Take one value for each of `texts`, and return each cell's value. A cell without text gets `otherwise`."""
        if self.codes is None:
            return np.full(self.size, otherwise)
        return np.take(np.append(per_text, np.asarray(otherwise)), self.codes)

    def matching(self, pattern: str) -> Flags:
        """Mark the texts that match a regular expression from start to end."""
        return _flags(pc.match_substring_regex(self.texts, f"^(?:{pattern})$"))

    def containing(self, part: str) -> Flags:
        """Mark the texts that have this part. It is several times faster than `matching`."""
        return _flags(pc.match_substring(self.texts, part))

    def among(self, words: Sequence[str] | frozenset[str]) -> Flags:
        """Mark the texts that, in lower case, are among these words."""
        return _flags(pc.is_in(self.lowered, pa.array([*words], self.texts.type)))

    @cached_property
    def lowered(self) -> pa.Array:
        """`texts` in lower case."""
        return pc.utf8_lower(self.texts)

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

    @cached_property
    def has_leading_zero(self) -> Flags:
        """Marks the texts such as 031, which spell a number but may be codes."""
        marks = _flags(pc.starts_with(self.texts, "0"))
        marks[marks] = _flags(pc.match_substring_regex(self.texts.filter(marks), f"^{LEADING_ZERO}$"))
        return marks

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
        column = replace(
            self,
            size=int(rows.sum()),
            stored=None if self.stored is None else self.stored[rows],
            has_percent_format=None if self.has_percent_format is None else self.has_percent_format[rows],
        )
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

        Return None if its points might separate thousands, as in 1.234, or if a cell has a leading zero, as in
        031. Such a column stays text for now.
        """
        probe = text.slice(0, _PROBE)
        _as_floats(probe)  # raises at once for most columns of words
        fits_comma = pc.match_substring_regex(probe, f"^(?:{number_pattern(',')}|[^.]*|[.])$")
        shows_point = pc.all(fits_comma).as_py() is False
        if not shows_point and pc.any(pc.match_substring(text, ".")).as_py():
            return None
        if any(map(_any_leading_zero, text.chunks)):
            return None
        return replace(self, stored=_as_floats(text), shows_point=shows_point)

    def _with_objects(self, cells: pd.Series) -> RawColumn:
        plain = plain_cells(cells)
        column = self._with_text(plain.texts, keep_text=True)
        is_number = ~np.isnan(plain.numbers)
        return replace(
            column,
            stored=plain.numbers if is_number.any() else None,
            has_percent_format=plain.is_percentage if plain.is_percentage.any() else None,
            is_dates=bool(2 * plain.is_date.sum() > is_number.sum() + column.counts.sum()),
            is_durations=bool(plain.is_duration.any()),
        )

    def _coded(self, codes: NDArray[np.signedinteger], texts: pa.Array) -> RawColumn:
        """Return the column with these codes and texts, without any text that is blank or that no cell holds."""
        is_kept = (np.bincount(codes + 1, minlength=len(texts) + 1)[1:] > 0) & _flags(pc.not_equal(texts, ""))
        places = np.append(np.where(is_kept, is_kept.cumsum() - 1, -1), -1).astype(np.min_scalar_type(-len(texts) - 2))
        return replace(self, codes=places[codes] if is_kept.any() else None, texts=texts.filter(is_kept))

    def _numbers(self, mark: str) -> Values:
        if pc.all(pc.ascii_is_decimal(self.texts)).as_py():  # as in a long column of identifiers padded with zeros
            return np.asarray(self.texts.cast("float64").to_numpy())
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


def _is_arrow_text(dtype: Any) -> bool:
    """Say whether Arrow holds a column's text. Python's own strings may have characters that Arrow refuses."""
    return pd.api.types.is_string_dtype(dtype) and getattr(dtype, "storage", "").startswith("pyarrow")


def _any_leading_zero(piece: pa.Array) -> bool:
    """Say whether a text starts with a zero and another digit. It reads Arrow's bytes, as every number passes here."""
    _, offsets, data = piece.buffers()
    if not (len(piece) and data):
        return False
    offset_type = "i8" if pa.types.is_large_string(piece.type) else "i4"
    starts = np.frombuffer(offsets, offset_type, piece.offset + len(piece) + 1)[piece.offset :]
    characters = np.frombuffer(data, np.uint8)
    rows = np.flatnonzero(characters.take(starts[:-1], mode="clip") == ord("0"))
    seconds = starts[rows] + 1
    following = characters[seconds[seconds < starts[rows + 1]]]
    return bool(((following >= ord("0")) & (following <= ord("9"))).any())


def _as_floats(text: pa.ChunkedArray) -> Values:
    try:
        # Looking for a word costs as much as reading a number, and most missing values are blank.
        return _cast(text, lambda piece: pc.binary_length(piece).to_numpy() > 0)
    except pa.ArrowInvalid:
        return _cast(text, lambda piece: ~_flags(pc.is_in(piece, _COMMON_MISSING.cast(text.type))))


def _cast(text: pa.ChunkedArray, mark_numbers: Callable[[pa.Array], Flags]) -> Values:
    values = np.empty(len(text))
    start = 0
    for piece in text.chunks:
        own_values = values[start : start + len(piece)]
        is_number = mark_numbers(piece)
        if is_number.all():
            own_values[:] = piece.cast("float64").to_numpy()
        else:
            own_values[:] = np.nan
            own_values[is_number] = piece.filter(is_number).cast("float64").to_numpy()
        start += len(piece)
    return values


def _flags(marks: pa.Array) -> Flags:
    return np.asarray(marks.to_numpy(zero_copy_only=False), bool)
