"""Picks the sheet that holds a workbook's table, and gathers its rows within the limits."""

import io
import warnings
from collections.abc import Callable, Iterator
from copy import copy
from itertools import chain, islice
from zipfile import ZipFile

import pandas as pd

from securefed.errors import InputError, quoted, unknown
from securefed.files import MAX_FILE_BYTES, concerning
from securefed.option_text import option
from securefed.tables.formats.grid import HEAD_ROWS, Grid, cell_name, check_padding, check_size, check_unpacked
from securefed.tables.formats.ods_sheets import ods_sheets
from securefed.tables.formats.sheets import MAX_SHEET_CELLS, NumberedRow, Sheet
from securefed.tables.formats.xlsx_sheets import xlsx_sheets
from securefed.tables.spelling import as_written, is_blank, is_number


def read_workbook(data: bytes, sheet: str | None, is_named: Callable[[str], bool] | None = None) -> Grid:
    """Return the filled rows of the named sheet, or else of the only sheet that holds a table.

    Args:
        is_named: Says whether a text is the name of a declared column. It is given under differential privacy. The
            header then decides the sheet and the table's width, and the rows decide nothing.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of features that it could not save again
            sheets, size = _open(data, is_private=is_named is not None)
            chosen = _choose_sheet(sheets, sheet, is_named)
            if is_named:
                chosen.rows = _within_header(chosen, _header(chosen, is_named), chosen.rows)
            frame = _as_frame(chosen, size)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl and xlrd raise all kinds of error for a damaged file
        raise InputError(f"the workbook is damaged ({str(error)[:100]}); save it again, or save it as CSV") from None
    problems = [f"the sheet {chosen.name!r} {problem}" for problem in sorted(chosen.problems)]
    return Grid(frame, lengths=[frame.shape[1]] * HEAD_ROWS, warnings=problems, merges=chosen.merges)


def _open(data: bytes, is_private: bool) -> tuple[list[Sheet], int]:
    """Return a workbook's sheets, and its size after unpacking."""
    if not data.startswith(b"PK"):
        from securefed.tables.formats.xls_sheets import xls_sheets

        return xls_sheets(data), len(data)
    archive = ZipFile(io.BytesIO(data))
    size = _unpacked_size(archive)
    parts = archive.namelist()
    if "xl/workbook.xml" in parts:
        return xlsx_sheets(data, archive, is_private), size
    if "content.xml" in parts:
        return ods_sheets(archive), size
    if "xl/workbook.bin" in parts:
        raise InputError("the workbook is in the binary format .xlsb; save it as .xlsx")
    raise InputError(f"the file is a ZIP archive of {quoted(parts, 3)}, and not a workbook; unpack the table first")


def _unpacked_size(archive: ZipFile) -> int:
    """Measure the parts by unpacking them, since the sizes that the archive states may be too small."""
    check_unpacked(sum(part.file_size for part in archive.infolist()), MAX_FILE_BYTES)
    size = 0
    for part in map(copy, archive.infolist()):
        part.file_size = 2 * MAX_FILE_BYTES  # or else `zipfile` would stop at the stated size
        with archive.open(part) as file:
            while block := file.read(2**18):
                size += len(block)
                check_unpacked(size, MAX_FILE_BYTES)
    return size


def _choose_sheet(sheets: list[Sheet], name: str | None, is_named: Callable[[str], bool] | None) -> Sheet:
    if not sheets:
        raise InputError("the file is a document without sheets; save its table as a workbook or as CSV")
    if len(sheets) == 1:
        return sheets[0]
    names = [sheet.name for sheet in sheets]
    if name is not None:
        if name not in names:
            raise InputError(unknown("sheet", name, names))
        return sheets[names.index(name)]
    if is_named:
        # One name may be a word in a codebook, or in a patient's row on another sheet.
        counts = [sum(map(is_named, _header(sheet, is_named))) for sheet in sheets]
        enough = 2 if max(counts) > 1 else 1
        tables = [sheet for sheet, count in zip(sheets, counts, strict=True) if count >= enough]
    else:
        # Numbers tell a table from notes or a codebook. Failing that, a table of categories is still a table.
        tables = [sheet for sheet in sheets if _rows_of_several(sheet, is_number) > 3]
        tables = tables or [sheet for sheet in sheets if _rows_of_several(sheet, lambda cell: not is_blank(cell)) > 9]
    if len(tables) > 1:
        titles = quoted(sheet.name for sheet in tables)
        raise InputError(f"the sheets {titles} all hold tables; choose with " + option("sheet"))
    return (tables or sheets)[0]


def _head(sheet: Sheet) -> list[list[object]]:
    """Return a sheet's first filled rows, and leave them to be read again."""
    head = list(islice(_filled(sheet.rows), HEAD_ROWS))
    sheet.rows = chain(head, sheet.rows)
    return [cells for _, cells in head]


def _filled(rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    return (row for row in rows if any(row[1]) or row[1].count("") < len(row[1]))


def _header(sheet: Sheet, is_named: Callable[[str], bool]) -> list[str]:
    """Return the first row that names a declared column, or no cells if there is none."""
    rows = (list(map(as_written, cells)) for cells in _head(sheet))
    return next((names for names in rows if any(map(is_named, filter(None, names)))), [])


def _rows_of_several(sheet: Sheet, is_wanted: Callable[[object], bool]) -> int:
    """Count how many of a sheet's first rows have at least two of the wanted cells."""
    return sum(sum(is_wanted(cell) for cell in cells if cell != "") > 1 for cells in _head(sheet))


def _within_header(sheet: Sheet, header: list[str], rows: Iterator[NumberedRow]) -> Iterator[NumberedRow]:
    """Cut the rows off after the header's last name."""
    width = max((count for count, name in enumerate(header, 1) if name.strip()), default=None)
    is_reported = False
    for number, cells in rows:
        if width and not is_reported and not all(map(is_blank, cells[width:])):
            sheet.problems.add(
                f"has cells beyond the header's last name, which were left out; the first is on row {number}"
            )
            is_reported = True
        yield number, cells[:width]


def _as_frame(sheet: Sheet, size: int) -> pd.DataFrame:
    """Gather the filled rows under their numbers. Raise as soon as they are past a limit."""
    numbers, rows = [], []
    characters = 0
    for number, cells in _filled(sheet.rows):
        while len(cells) > sheet.width and cells[-1] == "":  # formatted cells may reach far past the table
            cells.pop()
        if len(cells) > sheet.width:
            sheet.width, sheet.widest_row = len(cells), number
        numbers.append(number)
        rows.append(cells)
        characters += sum([len(cell) for cell in cells if type(cell) is str])
        check_unpacked(characters)
        _check_cells(sheet, len(rows), size)
    for cells in rows:
        cells += [""] * (sheet.width - len(cells))
    return pd.DataFrame(rows, numbers, dtype=object)


def _check_cells(sheet: Sheet, rows: int, size: int) -> None:
    try:
        check_size(rows, sheet.width, MAX_SHEET_CELLS)
        check_padding(rows * sheet.width, size)
    except InputError:
        with concerning(f"the sheet {sheet.name!r} reaches to the cell {cell_name(sheet.widest_row, sheet.width - 1)}"):
            raise
