"""Reads the sheets of an .xlsx workbook.

calamine is several times as fast as openpyxl, but it sets memory aside for every cell up to the farthest one, and
panics at an impossible date. So it gets only the sheets that `xlsx_survey` finds plain.
"""

import datetime
import io
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import PurePosixPath
from typing import Any, cast
from xml.etree import ElementTree
from zipfile import ZipFile

import python_calamine as calamine

from securefed.errors import InputError
from securefed.files import concerning
from securefed.forking import cached_property
from securefed.tables.formats import xlsx_survey
from securefed.tables.formats.grid import Percentage, check_size
from securefed.tables.formats.sheets import (
    IMPOSSIBLE_TIMES,
    MAX_SHEET_CELLS,
    NumberedRow,
    Sheet,
    is_percent_format,
    is_time_format,
)
from securefed.tables.formats.stored_times import LONGEST_DURATION

_LEAST_ROW_COST = 32
"""Passing an empty row takes openpyxl about as long as passing so many empty cells."""


def xlsx_sheets(data: bytes, archive: ZipFile, is_private: bool) -> list[Sheet]:
    """List the worksheets. With `is_private` all go to openpyxl, or one row could choose the library for the others."""
    book = _Workbook(data, archive, is_private)
    parts = {
        link.get("Id"): str(PurePosixPath("/xl", link.attrib["Target"]))[1:]
        for link in ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
        if link.get("Type", "").endswith("/worksheet")
    }
    sheets = []
    for entry in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet"):
        link = next((value for name, value in entry.items() if name.endswith("}id")), None)  # its namespace varies
        if link in parts:
            sheets.append(sheet := Sheet(entry.attrib["name"]))
            sheet.rows = book.rows(sheet, parts[link])
    return sheets


class _Workbook:
    def __init__(self, data: bytes, archive: ZipFile, is_private: bool) -> None:
        self.data, self.archive, self.is_private = data, archive, is_private

    def rows(self, sheet: Sheet, part: str) -> Iterator[NumberedRow]:
        xml = self._read(part)
        is_plain = False
        if not self.is_private:
            reach = xlsx_survey.extent(xml)
            sheet.width, sheet.widest_row = reach.columns, reach.widest_row
            is_plain = xlsx_survey.is_plain(xml, reach, self._styles, self._string_lengths)
        if is_plain:
            yield from enumerate(self._rows_by_calamine(sheet.name, xml), 1)
        else:
            yield from _rows_by_openpyxl(self._for_openpyxl[sheet.name], sheet)
        sheet.merges += xlsx_survey.merges(xml)
        sheet.problems |= xlsx_survey.problems(xml)

    def _rows_by_calamine(self, name: str, xml: bytes) -> list[list[Any]]:
        rows = self._for_calamine.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
        for row, column in xlsx_survey.percent_cells(xml, self._styles):
            # A formula without a saved value may lie beyond the cells that calamine returns.
            is_returned = row < len(rows) and column < len(rows[row])
            if is_returned and type(value := rows[row][column]) in (int, float):
                rows[row][column] = Percentage(cast(float, value))
        return rows

    def _read(self, part: str) -> bytes:
        """Return a part, or no bytes if it is missing. `ZipFile.read` would need twice the memory."""
        content = io.BytesIO()
        for name in self.archive.namelist():
            if name.lower().replace("\\", "/") == part.lower():
                with self.archive.open(name) as file:
                    shutil.copyfileobj(file, content)
        return content.getvalue()

    @cached_property
    def _styles(self) -> xlsx_survey.Styles:
        return xlsx_survey.styles(self._read("xl/styles.xml"))

    @cached_property
    def _string_lengths(self) -> list[int]:
        return xlsx_survey.string_lengths(self._read("xl/sharedStrings.xml"))

    @cached_property
    def _for_calamine(self) -> calamine.CalamineWorkbook:
        return calamine.CalamineWorkbook.from_filelike(io.BytesIO(self.data))

    @cached_property
    def _for_openpyxl(self) -> Any:
        import openpyxl

        if b"purl.oclc.org/ooxml" in self.archive.read("xl/workbook.xml"):
            raise InputError("the workbook is in the Strict Open XML format; save it as an ordinary Excel workbook")
        return openpyxl.load_workbook(io.BytesIO(self.data), read_only=True, data_only=True, keep_links=False)


def _rows_by_openpyxl(stored: Any, sheet: Sheet) -> Iterator[NumberedRow]:
    stored.reset_dimensions()  # the stated ones may be wrong, and would pad or cut every row
    is_percent = cache(is_percent_format)

    def value_of(cell: Any) -> object:
        value = cell.value
        if type(value) in (int, float):
            return Percentage(value) if is_percent(cell.number_format) else value
        is_too_long = isinstance(value, datetime.timedelta) and abs(value) > LONGEST_DURATION
        if is_too_long or (value == "#VALUE!" and is_time_format(cell.number_format)):  # openpyxl's word for it
            sheet.problems.add(IMPOSSIBLE_TIMES)
            return ""
        return "" if cell.data_type == "e" else value

    passed = 0
    for number, row in enumerate(stored.iter_rows(), 1):
        passed += max(len(row), _LEAST_ROW_COST)
        if passed > MAX_SHEET_CELLS:
            with concerning(f"the sheet {sheet.name!r}, with its formatted cells"):
                check_size(passed, 1, MAX_SHEET_CELLS)
        if filled := [cell for cell in row if cell.value is not None]:
            cells: list[object] = [""] * filled[-1].column
            for cell in filled:
                cells[cell.column - 1] = value_of(cell)
            yield number, cells
