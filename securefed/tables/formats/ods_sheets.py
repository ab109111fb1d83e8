"""Reads the sheets of an .ods workbook.

The format stores a run of equal rows or cells once, with a count. calamine unpacks every run of every sheet as it opens
the file, and tells nothing of merged cells or percentages. So the cells are taken from the XML, and runs stay runs.
"""

import datetime
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element, iterparse
from zipfile import ZipFile

import msgspec

from securefed.errors import InputError
from securefed.tables.formats.grid import Merge, Percentage
from securefed.tables.formats.sheets import ERRORS, HIDDEN_ROWS, IMPOSSIBLE_TIMES, UNSAVED_FORMULAS, NumberedRow, Sheet
from securefed.tables.formats.stored_times import LONGEST_DURATION

_OFFICE, _TABLE, _TEXT, _STYLE, _NUMBER = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "text", "style", "datastyle")
)
_ROW, _COLUMN, _SHEET, _PARAGRAPH = _TABLE + "table-row", _TABLE + "table-column", _TABLE + "table", _TEXT + "p"
_COLUMNS_REPEATED, _ROWS_REPEATED = _TABLE + "number-columns-repeated", _TABLE + "number-rows-repeated"
_COLUMNS_SPANNED, _ROWS_SPANNED = _TABLE + "number-columns-spanned", _TABLE + "number-rows-spanned"
_VALUE, _VALUE_TYPE, _STYLE_NAME = _OFFICE + "value", _OFFICE + "value-type", _TABLE + "style-name"
_LIBREOFFICE_TYPE = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}value-type"
_SPACES = {_TEXT + "s": " ", _TEXT + "tab": "\t", _TEXT + "line-break": "\n"}
_MOST_SPACES = 20
"""A run of spaces is stored with a count too. A longer one is shortened to this."""
_LAST_COLUMN = 16_384
"""No spreadsheet program has more columns, so a cell beyond is taken to be in this one."""


class _RowRun(NamedTuple):
    first: int
    rows: int
    cells: list[tuple[int, int, object]]
    """Each run of filled cells: its first column, its length and its value."""


def ods_sheets(archive: ZipFile) -> list[Sheet]:
    if b"encryption-data" in archive.read("META-INF/manifest.xml"):
        raise InputError("the workbook is protected by a password; save it without one")
    if b"spreadsheet" not in archive.read("mimetype"):
        return []
    sheets = []
    styles: dict[str, str] = {}
    builder = _SheetBuilder(styles)
    for part in sorted({"styles.xml", "content.xml"} & set(archive.namelist()), reverse=True):
        for _, element in iterparse(archive.open(part)):
            if element.tag == _ROW:
                builder.add_row(element)
                element.clear()
            elif element.tag == _COLUMN:
                builder.add_column(element)
            elif element.tag == _SHEET:
                sheets.append(builder.finished(element.get(_TABLE + "name", "")))
                builder = _SheetBuilder(styles)
                element.clear()
            elif element.tag in (_OFFICE + "styles", _OFFICE + "automatic-styles"):
                _add_styles(element, styles)
    return sheets


def _add_styles(styles: Element, found: dict[str, str]) -> None:
    """Note which number formats, and which cell styles, show a "percentage" or the "clock" time of day."""
    for shown in styles.iterfind(_NUMBER + "percentage-style"):
        found[shown.attrib[_STYLE + "name"]] = "percentage"
    for shown in styles.iterfind(_NUMBER + "time-style"):
        if shown.get(_NUMBER + "truncate-on-overflow") != "false":
            found[shown.attrib[_STYLE + "name"]] = "clock"
    for style in styles.iterfind(_STYLE + "style"):
        source = style.get(_STYLE + "data-style-name", style.get(_STYLE + "parent-style-name", ""))
        if source in found:
            found[style.attrib[_STYLE + "name"]] = found[source]


class _SheetBuilder:
    def __init__(self, styles: dict[str, str]) -> None:
        self.styles = styles
        self.sheet = Sheet("")
        self.runs: list[_RowRun] = []
        self.next_row = 1
        self.column_starts = [0]
        self.column_styles: list[str | None] = []

    def add_column(self, column: Element) -> None:
        self.column_starts.append(self.column_starts[-1] + int(column.get(_COLUMNS_REPEATED, 1)))
        self.column_styles.append(column.get(_TABLE + "default-cell-style-name"))

    def add_row(self, row: Element) -> None:
        run = _RowRun(self.next_row, int(row.get(_ROWS_REPEATED, 1)), [])
        column = 0
        for cell in row:
            length = int(cell.get(_COLUMNS_REPEATED, 1))
            value = self._value(cell, column)
            if value != "":
                run.cells.append((column, length, value))
                if cell.get(_ROWS_SPANNED) or cell.get(_COLUMNS_SPANNED):
                    bottom = run.first + int(cell.get(_ROWS_SPANNED, 1)) - 1
                    right = column + int(cell.get(_COLUMNS_SPANNED, 1)) - 1
                    self.sheet.merges.append(Merge(run.first, column, bottom, right))
            column += length
        if run.cells:
            self.runs.append(run)
        if row.get(_TABLE + "visibility") in ("collapse", "filter"):
            self.sheet.problems.add(HIDDEN_ROWS)
        self.next_row += run.rows

    def finished(self, name: str) -> Sheet:
        return Sheet(name, _unpacked(self.runs), self.sheet.merges, self.sheet.problems)

    def _value(self, cell: Element, column: int) -> object:
        kind = cell.get(_VALUE_TYPE)
        if cell.get(_LIBREOFFICE_TYPE) == "error":
            if _text(cell) not in ("#N/A", "#NULL!"):
                self.sheet.problems.add(ERRORS)
            return ""
        if kind in ("float", "percentage", "currency"):
            try:
                number = float(cell.get(_VALUE, ""))
            except ValueError:
                return cell.get(_VALUE) or _text(cell)
            return Percentage(number) if "percentage" in (kind, self._shown_as(cell, column)) else number
        if kind == "boolean":
            return cell.get(_OFFICE + "boolean-value", "").lower() in ("true", "1")
        if kind in ("date", "time"):
            time = _time(kind, cell.get(f"{_OFFICE}{kind}-value", ""), self._shown_as(cell, column) == "clock")
            if time is None:
                self.sheet.problems.add(IMPOSSIBLE_TIMES)
            return "" if time is None else time
        text = cell.get(_OFFICE + "string-value") or _text(cell)
        if kind is None and not text and cell.get(_TABLE + "formula"):
            self.sheet.problems.add(UNSAVED_FORMULAS)
        return text

    def _shown_as(self, cell: Element, column: int) -> str | None:
        if not self.styles:
            return None
        style = cell.get(_STYLE_NAME)
        if style is None and column < self.column_starts[-1]:
            style = self.column_styles[bisect_right(self.column_starts, column) - 1]
        return self.styles.get(style or "")


def _text(cell: Element) -> str:
    return "\n".join(map(_words, cell.findall(_PARAGRAPH)))


def _words(element: Element) -> str:
    spaces = _SPACES.get(element.tag, "") * min(int(element.get(_TEXT + "c", 1)), _MOST_SPACES)
    return spaces + (element.text or "") + "".join(_words(child) + (child.tail or "") for child in element)


def _time(kind: str, written: str, is_clock: bool) -> object:
    """Return the date, time of day or duration that is written in ISO 8601, or None if it is impossible."""
    try:
        if kind == "date":
            return datetime.datetime.fromisoformat(written)
        duration = msgspec.convert(written, datetime.timedelta)
    except (ValueError, msgspec.ValidationError):
        return None
    if abs(duration) > LONGEST_DURATION:
        return None
    return (datetime.datetime.min + duration).time() if is_clock and duration.days == 0 else duration


def _unpacked(runs: list[_RowRun]) -> Iterator[NumberedRow]:
    for run in runs:
        cells: list[object] = []
        for column, length, value in run.cells:
            cells += [""] * (min(column, _LAST_COLUMN - 1) - len(cells))
            cells += [value] * min(length, _LAST_COLUMN - len(cells))
        for number in range(run.first, run.first + run.rows):
            yield number, cells
