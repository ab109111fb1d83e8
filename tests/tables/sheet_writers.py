"""Writes the same sheets as .xlsx, .xls or .ods, with number formats and merged cells."""

import datetime
from typing import NamedTuple

import openpyxl
import xlwt
from odf import number, opendocument, style, table, text
from openpyxl.utils import range_boundaries

ENDINGS = ["xlsx", "xls", "ods"]


class Shown(NamedTuple):
    """A stored number with one of Excel's formats."""

    value: float
    code: str


def write_workbook(path, *sheets, merged=()):
    """Write sheets that are lists of rows, or maps from a row's number to its cells. `merged` is for the first."""
    numbered = [rows if isinstance(rows, dict) else dict(enumerate(rows, 1)) for rows in sheets]
    {".xlsx": _xlsx, ".xls": _xls, ".ods": _ods}[path.suffix](path, numbered, merged)
    return path


def _cells(rows):
    for row, cells in rows.items():
        for column, cell in enumerate(cells, 1):
            if cell is not None:
                yield row, column, cell if isinstance(cell, Shown) else Shown(cell, "General")


def _xlsx(path, sheets, merged):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for position, rows in enumerate(sheets):
        sheet = book.create_sheet(f"sheet{position}")
        for row, column, cell in _cells(rows):
            sheet.cell(row, column, cell.value).number_format = cell.code
    for cells in merged:
        book.worksheets[0].merged_cells.add(cells)
    book.save(path)


def _xls(path, sheets, merged):
    book = xlwt.Workbook(style_compression=2)
    for position, rows in enumerate(sheets):
        sheet = book.add_sheet(f"sheet{position}")
        for row, column, cell in _cells(rows):
            sheet.write(row - 1, column - 1, cell.value, xlwt.easyxf(num_format_str=cell.code))
    for left, top, right, bottom in map(range_boundaries, merged):
        book.get_sheet(0).merged_ranges.append((top - 1, bottom - 1, left - 1, right - 1))
    book.save(path)


def _ods(path, sheets, merged):
    book = opendocument.OpenDocumentSpreadsheet()
    book.automaticstyles.addElement(number.PercentageStyle(name="N1"))
    book.automaticstyles.addElement(style.Style(name="percent", family="table-cell", datastylename="N1"))
    spans = {
        (top, left): {"numberrowsspanned": bottom - top + 1, "numbercolumnsspanned": right - left + 1}
        for left, top, right, bottom in map(range_boundaries, merged)
    }
    for position, rows in enumerate(sheets):
        book.spreadsheet.addElement(sheet := table.Table(name=f"sheet{position}"))
        last_row = last_column = 0
        for row, column, cell in _cells(rows):
            if row > last_row + 1:
                sheet.addElement(table.TableRow(numberrowsrepeated=row - last_row - 1))
            if row > last_row:
                sheet.addElement(cells := table.TableRow())
                last_row, last_column = row, 0
            if column > last_column + 1:
                cells.addElement(table.TableCell(numbercolumnsrepeated=column - last_column - 1))
            cells.addElement(stored := table.TableCell(**_ods_value(*cell), **spans.get((row, column), {})))
            stored.addElement(text.P(text=str(cell.value)))
            last_column = column
    book.save(path)


def _ods_value(value, code):
    if isinstance(value, str):
        return {"valuetype": "string"}
    if code == "[h]:mm":
        return {"valuetype": "time", "timevalue": f"{'-' * (value < 0)}PT{abs(value) * 24:.0f}H00M00S"}
    if code == "yyyy-mm-dd":
        day = datetime.date(1899, 12, 30) + datetime.timedelta(value) if 0 < value < 1e6 else "99999-99-99"
        return {"valuetype": "date", "datevalue": str(day)}
    if code == "0%":
        return {"valuetype": "percentage", "value": value}
    return {"valuetype": "float", "value": value} | ({"stylename": "percent"} if code.startswith("0.0%") else {})
