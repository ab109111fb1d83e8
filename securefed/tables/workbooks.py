"""Picks the sheet that holds a workbook's table, and warns of hidden rows, error cells and unsaved formulas."""

import io
import re
from collections.abc import Callable
from itertools import chain
from pathlib import PurePosixPath
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

import pandas as pd
import python_calamine as calamine

from securefed.errors import InputError, quoted, unknown
from securefed.files import MAX_FILE_BYTES
from securefed.option_text import option
from securefed.tables.grid import HEAD_ROWS, Grid, check_size
from securefed.tables.spelling import as_written, is_blank, is_number

# Each warning, with the XML by which .xlsx and .ods files show its cause. calamine reports only the cells' values.
_HIDDEN_PROBLEMS = {
    "has hidden or filtered rows, which were read like the others; delete them if they should not count": re.compile(
        rb'<(\w+:)?row [^>]*hidden="(1|true)"|<table:table-row [^>]*visibility="(collapse|filter)"'
    ),
    "has errors such as #DIV/0!, which count as missing": re.compile(
        rb't="e"[^>]*>(<f[^>]*/>|<f[^>]*>[^<]*</f>)?<v>#(?!N/A|NULL)'
    ),
    "has formulas with no saved value, which count as missing; open the workbook and save it again": re.compile(
        rb'<c (?![^>]*t="str")[^>]*><f[^>]*(/>|>[^<]*</f>)(<v ?/>|<v></v>)?</c>'
        rb"|<table:table-cell (?![^>]*value-type)[^>]*table:formula[^>]*/>"
    ),
}


def read_workbook(data: bytes, sheet: str | None, is_named: Callable[[str], bool] | None = None) -> Grid:
    """Return the cells of the named sheet, or else of the only sheet that holds a table.

    Args:
        is_named: Says whether a text is the name of a declared column. It is given under differential privacy, and the
            sheet is then chosen by those names and not by its rows.
    """
    try:
        archive = ZipFile(io.BytesIO(data)) if data.startswith(b"PK") else None
        if archive:
            _check_archive(archive)
        chosen = _choose_sheet(calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)), sheet, is_named)
        source = _xml_of(archive, chosen.name) if archive else b""
    except calamine.PasswordError:
        raise InputError("the workbook is protected by a password; save it without one") from None
    except (calamine.CalamineError, BadZipFile, ElementTree.ParseError, KeyError) as error:
        raise InputError(f"the workbook is damaged, or too large ({error}); save its table as CSV") from None
    check_size(chosen.height, chosen.width)
    frame = pd.DataFrame(chosen.to_python(skip_empty_area=False), dtype=object)
    warnings = [f"the sheet {chosen.name!r} {what}" for what, sign in _HIDDEN_PROBLEMS.items() if sign.search(source)]
    return Grid(frame.set_axis(frame.index + 1), lengths=[frame.shape[1]] * HEAD_ROWS, warnings=warnings)


def _check_archive(archive: ZipFile) -> None:
    if sum(part.file_size for part in archive.infolist()) > MAX_FILE_BYTES:
        raise InputError(f"the workbook unpacks to more than the limit of {MAX_FILE_BYTES >> 20:,} MiB; save it as CSV")
    if not any(name.startswith("xl/") or name == "content.xml" for name in archive.namelist()):
        raise InputError(
            f"the file is a ZIP archive of {quoted(archive.namelist(), 3)}, and not a workbook; unpack the table first"
        )


def _choose_sheet(
    book: calamine.CalamineWorkbook, name: str | None, is_named: Callable[[str], bool] | None
) -> calamine.CalamineSheet:
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == calamine.SheetTypeEnum.WorkSheet]
    if not names:
        raise InputError("the file is a document without sheets; save its table as a workbook or as CSV")
    if name is not None and len(names) > 1:
        if name not in names:
            raise InputError(unknown("sheet", name, names))
        names = [name]
    sheets = [book.get_sheet_by_name(title, load_merged_cells=False) for title in names]
    if is_named:
        tables = [sheet for sheet in sheets if _names_a_column(sheet, is_named)]
    else:
        # Numbers tell a table from notes or a codebook. Failing that, a table of categories is still a table.
        tables = [sheet for sheet in sheets if _rows_of_several(sheet, is_number) > 3]
        tables = tables or [sheet for sheet in sheets if _rows_of_several(sheet, lambda cell: not is_blank(cell)) > 9]
    if len(tables) > 1:
        titles = quoted(sheet.name for sheet in tables)
        raise InputError(f"the sheets {titles} all hold tables; choose with " + option("sheet"))
    return (tables or sheets)[0]


def _names_a_column(sheet: calamine.CalamineSheet, is_named: Callable[[str], bool]) -> bool:
    return any(is_named(as_written(cell)) for cell in chain(*sheet.to_python(nrows=HEAD_ROWS)))


def _rows_of_several(sheet: calamine.CalamineSheet, is_wanted: Callable[[object], bool]) -> int:
    """Count how many of a sheet's first rows have at least two of the wanted cells."""
    return sum(sum(map(is_wanted, cells)) > 1 for cells in sheet.to_python(nrows=HEAD_ROWS))


def _xml_of(archive: ZipFile, sheet: str) -> bytes:
    """Return the XML of one sheet, or no bytes if it cannot be found."""
    if "content.xml" in archive.namelist():
        tables = archive.read("content.xml").split(b"<table:table ")[1:]
        return next((table for table in tables if f'table:name="{sheet}"'.encode() in table[:1000]), b"")
    if "xl/workbook.xml" not in archive.namelist():
        return b""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind(".//{*}sheet")
    # The sheet's entry links to its file by an attribute whose namespace varies, so all its attributes are tried.
    link_ids = {value for entry in sheets if entry.get("name") == sheet for value in entry.attrib.values()} - {sheet}
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = [PurePosixPath("/xl", link.get("Target", "")) for link in links if link.get("Id") in link_ids]
    return archive.read(str(targets[0])[1:]) if targets else b""
