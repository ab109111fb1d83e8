"""Recognises a file's format by its first bytes, whatever the file is called, and opens it with the right library."""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa

from securefed.errors import InputError
from securefed.files import MAX_FILE_BYTES, read_bytes
from securefed.tables.grid import Grid, check_size
from securefed.tables.text_files import read_text
from securefed.tables.workbooks import read_workbook

_STATISTICS_PACKAGES = {
    (b"<stata_dta>", *(bytes([release, order, 1, 0]) for release in range(104, 116) for order in (1, 2))): "dta",
    (b"$FL2", b"$FL3"): "sav",
    (bytes(12) + b"\xc2\xea\x81\x60",): "sas7bdat",
    (b"HEADER RECORD*******LIB",): "xport",
}
"""Maps the bytes with which a file may start to pyreadstat's name for its format."""


def read_grid(
    path: Path, sheet: str | None = None, encoding: str | None = None, is_named: Callable[[str], bool] | None = None
) -> Grid:
    """Return a file's cells. `is_named` is given only under differential privacy: see `read_text`."""
    data = read_bytes(path)
    package = _statistics_package(data)
    try:
        if data.startswith(b"\x1f\x8b"):
            data = pa.input_stream(pa.py_buffer(data), "gzip").read(MAX_FILE_BYTES + 1)
            if len(data) > MAX_FILE_BYTES:
                raise InputError(
                    f"the file unpacks to more than the limit of {MAX_FILE_BYTES >> 20:,} MiB; export fewer columns"
                )
        if data.startswith(b"PAR1") and b"\0" in data[:1000]:
            return _read_parquet(data)
    except (pa.ArrowException, OSError):
        kind = "Parquet" if data[:1] == b"P" else "gzip"
        raise InputError(f"this is a damaged {kind} file; export it again") from None
    if data[:1000].lstrip().lower().startswith((b"<!doctype", b"<html", b"<table", b"<?xml")):
        raise InputError(
            "the file is a web page or XML, whatever its name; open it in a spreadsheet program, and save it as .xlsx"
        )
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # .xlsx and .ods are ZIP archives; the other is .xls
        return read_workbook(data, sheet, is_named)
    if package:
        return _read_package(package, data, path, encoding)
    return read_text(data.rstrip(b"\x1a"), encoding, is_named)  # DOS ends a file with Ctrl-Z


def _statistics_package(data: bytes) -> str | None:
    if b"SPSS PORT FILE" in data[:100]:
        return "por"
    return next((name for starts, name in _STATISTICS_PACKAGES.items() if data.startswith(starts)), None)


def _read_parquet(data: bytes) -> Grid:
    import pyarrow.parquet as pq

    file = pq.ParquetFile(pa.BufferReader(data))
    check_size(file.metadata.num_rows, file.metadata.num_columns)
    return Grid(file.read().to_pandas())


def _read_package(package: str, data: bytes, path: Path, encoding: str | None) -> Grid:
    """Read a Stata, SPSS or SAS file, with its value labels."""
    import pyreadstat

    # SAS keeps its value labels in a catalogue beside the data.
    catalogues = [path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")] if package == "sas7bdat" else []
    read = getattr(pyreadstat, f"read_{package}")
    if encoding:
        read = partial(read, encoding=encoding)
    try:
        about = read(io.BytesIO(data), metadataonly=True)[1]
        check_size(about.number_rows or 1, about.number_columns)
        labels = about.value_labels
        for catalogue in filter(Path.exists, catalogues):
            labels = pyreadstat.read_sas7bcat(catalogue, encoding=encoding)[1].value_labels | labels
        frame = read(io.BytesIO(data))[0]
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"this cannot be read as a Stata, SPSS or SAS file ({error}); export it again") from None
    by_column = {name: labels.get(label_set, {}) for name, label_set in about.variable_to_label.items()}
    # In a column of text, the labels simply replace the codes.
    of_texts = {name: by_column.pop(name) for name in list(by_column) if frame[name].dtype.kind not in "iuf"}
    return Grid(frame.replace(of_texts), value_labels=by_column)
