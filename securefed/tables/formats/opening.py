"""Recognises a file's format by its first bytes, whatever the file is called, and opens it with the right library."""

import re
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa

from securefed.errors import InputError
from securefed.files import MAX_FILE_BYTES, read_bytes
from securefed.tables.formats.grid import Grid, check_unpacked
from securefed.tables.formats.package_files import read_package
from securefed.tables.formats.parquet_files import read_parquet
from securefed.tables.formats.private_text import read_private_text
from securefed.tables.formats.text_files import read_text
from securefed.tables.formats.workbooks import read_workbook

# No pattern looks past a text's first line that is not blank, so no row can make a text pass for another format.
_PARQUET = rb"PAR1[\0-\x08\x0e-\x1f]"
_MARKUP = rb"(?i)\s{0,1000}<(!doctype|html|table|\?xml)"
_WORKBOOK = rb"PK\x03\x04|\xd0\xcf\x11\xe0"  # .xlsx and .ods are ZIP archives; the other is .xls
_STATISTICS_PACKAGES = {
    "dta": rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01\0",
    "sav": rb"\$FL[23]",
    "por": rb"[^\r\n]{0,86}SPSS PORT FILE",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
}
"""Maps pyreadstat's name for each format to the bytes with which such a file starts."""


def read_grid(
    path: Path, sheet: str | None = None, encoding: str | None = None, is_named: Callable[[str], bool] | None = None
) -> Grid:
    """Return a file's cells.

    Args:
        is_named: Says whether a text is the name of a declared column. It is given only under differential privacy,
            where no row may cause an error, or affect how other rows are read.
    """
    data = read_bytes(path)
    if data.startswith(b"\x1f\x8b"):
        data = _without_gzip(data)
    if re.match(_PARQUET, data):
        return read_parquet(data)
    if re.match(_MARKUP, data):
        raise InputError(
            "the file is a web page or XML, whatever its name; open it in a spreadsheet program, and save it as .xlsx"
        )
    if re.match(_WORKBOOK, data):
        return read_workbook(data, sheet, is_named)
    for package, start in _STATISTICS_PACKAGES.items():
        if re.match(start, data):
            return read_package(package, data, path, encoding, is_private=is_named is not None)
    if is_named:
        return read_private_text(data, encoding, is_named)
    return read_text(data, encoding)


def _without_gzip(data: bytes) -> bytes:
    try:
        unpacked: bytes = pa.input_stream(pa.py_buffer(data), "gzip").read(MAX_FILE_BYTES + 1)
    except (pa.ArrowException, OSError):
        raise InputError("this is a damaged gzip file; export it again") from None
    check_unpacked(len(unpacked), MAX_FILE_BYTES)
    return unpacked
