"""Opens CSV, TSV, Excel and Parquet files, by what they hold and not by what they are called."""

import codecs
import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from securefed.advice import option
from securefed.errors import InputError, quoted, unknown
from securefed.files import MAX_FILE_BYTES, read_bytes
from securefed.tables.grid import HEAD_ROWS, Grid, Row, check_size, find_table
from securefed.tables.spelling import is_number

MAX_CELL_CHARACTERS = 100_000
_MAX_LINE_CHARACTERS = 2_000_000
_DELIMITERS = "\t;|,"  # in this order on a tie, since commas also stand inside numbers


def read_grid(path: Path, sheet: str | None = None) -> Grid:
    data = read_bytes(path)
    if data.startswith(b"PAR1") and b"\0" in data[:1000]:
        return _read_parquet(data)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(data, sheet)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError("it is an old or password-protected Excel file; save it as .xlsx or CSV without a password")
    delimiter, rows = text_rows(data)
    return find_table(rows, delimiter)


def text_rows(data: bytes) -> tuple[str, Iterator[Row]]:
    """Return a delimited text's separator and rows."""
    encoding = _encoding(data)
    head = list(islice(_lines(data, encoding), HEAD_ROWS))
    delimiter = max(_DELIMITERS, key=lambda candidate: _regularity(head, candidate))
    if not _regularity(head, delimiter) and _regularity(head, " ") > 0.6:
        delimiter = " "
    return delimiter, _split(_lines(data, encoding), delimiter)


def _encoding(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = data[:4000]
    if b"\0" in sample:
        even, odd = sample[0::2].count(0), sample[1::2].count(0)
        if max(even, odd) > 0.4 * len(sample) and min(even, odd) < 0.05 * len(sample):
            return "utf-16-be" if even > odd else "utf-16-le"
        raise InputError("it is not a CSV, TSV, Excel or Parquet file; unpack it, or export it as one of these")
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8-sig"


def _lines(data: bytes, encoding: str) -> Iterator[str]:
    text = io.TextIOWrapper(io.BytesIO(data), encoding, newline="")
    try:
        while line := text.readline(_MAX_LINE_CHARACTERS):
            if len(line) == _MAX_LINE_CHARACTERS:
                raise InputError(f"a line is longer than the limit of {_MAX_LINE_CHARACTERS:,} characters")
            yield line.rstrip("\x1a")  # the end-of-file mark of DOS
    except UnicodeError:
        raise InputError("its text is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8") from None


def _regularity(lines: list[str], delimiter: str) -> float:
    """Return the share of lines that this delimiter cuts into the same number of cells, two or more."""
    try:
        widths = [len(cells) for cells in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if cells]
    except csv.Error:
        return 0
    return max((count / len(widths) for width, count in Counter(widths).items() if width > 1), default=0)


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    # Strict, or a stray quote would swallow the rows after it without a word.
    reader = csv.reader(_unpadded(lines, delimiter), delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            if cells and len(max(cells, key=len)) > MAX_CELL_CHARACTERS:
                raise csv.Error
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"line {start} has an unmatched quote, or a cell past the limit of {MAX_CELL_CHARACTERS:,} characters"
        ) from None


def _unpadded(lines: Iterable[str], delimiter: str) -> Iterator[str]:
    """Drop spaces after a closing quote, which strict parsing would refuse."""
    padding = re.compile(rf'" +(?={re.escape(delimiter)}|\r|$)')
    for line in lines:
        yield padding.sub('"', line) if '" ' in line and delimiter != " " else line


def _read_parquet(data: bytes) -> Grid:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, file.metadata.num_columns)
        frame = file.read().to_pandas()
    except (pa.ArrowException, OSError):
        raise InputError("it is a damaged Parquet file; export it again") from None
    return Grid(frame.set_axis(range(1, len(frame) + 1)))


def _read_workbook(data: bytes, sheet: str | None) -> Grid:
    import openpyxl

    try:
        if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).infolist()) > MAX_FILE_BYTES:
            raise InputError(f"it unpacks to more than the limit of {MAX_FILE_BYTES >> 20:,} MiB; save it as CSV")
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # on styles, which do not matter here
            workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            return find_table(_sheet_rows(_choose_sheet(workbook.worksheets, sheet)))
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError("it is damaged, or no Excel workbook; save it as .xlsx or CSV") from error


def _choose_sheet(sheets: list[Any], name: str | None) -> Any:
    titled = {sheet.title: sheet for sheet in sheets}
    if name is not None and len(sheets) > 1:
        if name not in titled:
            raise InputError(unknown("sheet", name, titled))
        return titled[name]
    tables = [
        sheet
        for sheet in sheets
        if sum(sum(map(is_number, cells)) > 1 for _, cells in islice(_sheet_rows(sheet), HEAD_ROWS)) > 3
    ]
    if len(tables) > 1:
        raise InputError(
            f"the sheets {quoted(sheet.title for sheet in tables)} all hold tables; choose with " + option("sheet")
        )
    return (tables or sheets)[0]


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # programs other than Excel often record them wrongly
    return enumerate(sheet.iter_rows(values_only=True), start=1)
