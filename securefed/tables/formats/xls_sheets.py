"""Reads the sheets of an .xls workbook."""

import datetime
import io
from collections.abc import Iterator
from typing import Any

import xlrd

from securefed.errors import InputError
from securefed.tables.formats.grid import Merge, Percentage
from securefed.tables.formats.sheets import (
    ERRORS,
    HIDDEN_ROWS,
    IMPOSSIBLE_TIMES,
    NumberedRow,
    Sheet,
    is_duration_format,
    is_percent_format,
)
from securefed.tables.formats.stored_times import LONGEST_DURATION

_ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
"""A protected .xlsx file is wrapped in the container of .xls files, as a stream of this name."""


def xls_sheets(data: bytes) -> list[Sheet]:
    try:
        book = xlrd.open_workbook(
            file_contents=data,
            logfile=io.StringIO(),
            formatting_info=True,
            on_demand=True,
            ragged_rows=True,
            ignore_workbook_corruption=True,
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error) or _ENCRYPTED in data:
            raise InputError("the workbook is protected by a password; save it without one") from None
        raise
    sheets = [Sheet(name) for name in book.sheet_names()]
    for sheet in sheets:
        sheet.rows = _rows(book, sheet)
    return sheets


def _rows(book: Any, sheet: Sheet) -> Iterator[NumberedRow]:
    stored = book.sheet_by_name(sheet.name)
    sheet.merges += [Merge(top + 1, left, bottom, right - 1) for top, bottom, left, right in stored.merged_cells]
    if any(row.hidden for row in stored.rowinfo_map.values()):
        sheet.problems.add(HIDDEN_ROWS)
    codes = {number: shown.format_str or "" for number, shown in book.format_map.items()}
    formats = [codes.get(style.format_key, "") for style in book.xf_list]
    percent_styles = {style for style, code in enumerate(formats) if is_percent_format(code)}
    duration_styles = {style for style, code in enumerate(formats) if is_duration_format(code)}

    def value_of(kind: int, value: Any, style: int) -> object:
        if kind == xlrd.XL_CELL_BOOLEAN:
            return bool(value)
        if kind == xlrd.XL_CELL_ERROR:
            if xlrd.error_text_from_code.get(value) not in ("#N/A", "#NULL!"):
                sheet.problems.add(ERRORS)
            return ""
        if style in percent_styles:
            return Percentage(value)
        if kind == xlrd.XL_CELL_NUMBER and style not in duration_styles:
            return value
        time = _time(value, book.datemode, style in duration_styles)
        if time is None:
            sheet.problems.add(IMPOSSIBLE_TIMES)
        return "" if time is None else time

    as_stored = {xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK, xlrd.XL_CELL_TEXT}
    if not percent_styles | duration_styles:
        as_stored.add(xlrd.XL_CELL_NUMBER)
    for row in range(stored.nrows):
        cells = stored.row_values(row)
        for column, kind in enumerate(stored.row_types(row)):
            if kind not in as_stored:
                cells[column] = value_of(kind, cells[column], stored.cell_xf_index(row, column))
        yield row + 1, cells


def _time(days: float, date_mode: int, is_duration: bool) -> object:
    """Return a duration, a time of day or a date, or None if the number of days is impossible."""
    try:
        if is_duration:
            return datetime.timedelta(days) if abs(days) <= LONGEST_DURATION.days else None
        date = xlrd.xldate_as_datetime(days, date_mode)
    except (OverflowError, ValueError):
        return None
    return date.time() if 0 <= days < 1 else date
