"""Reads a Stata, SPSS or SAS file, with its value labels."""

import codecs
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.files import MAX_FILE_BYTES
from securefed.option_text import option
from securefed.tables.formats.grid import MAX_CELLS, Grid, check_size, check_unpacked
from securefed.tables.formats.package_times import as_times
from securefed.tables.formats.stored_times import impossible_time_warning

Reader = Callable[..., tuple[pd.DataFrame, Any]]

_STRL_START = rb"(?s)GSO.{8,12}[\x81\x82]"
_BATCH_BYTES = 2**28


def read_package(package: str, data: bytes, path: Path, encoding: str | None, is_private: bool) -> Grid:
    """Read a file in the format that pyreadstat calls `package`.

    Args:
        is_private: For differential privacy. Bytes that are not in the encoding then spoil only their own cell.
    """
    import pyreadstat

    def read(**options: Any) -> Any:
        return getattr(pyreadstat, f"read_{package}")(io.BytesIO(data), disable_datetime_conversion=True, **options)

    try:
        if package == "por":  # such a file has its own table of characters
            encoding = None
        elif is_private and not encoding:
            encoding = read(metadataonly=True)[1].file_encoding or _usual_encoding(package, data)
        # ReadStat knows encodings by other names than Python does. So it passes the bytes on, and Python decodes them.
        as_bytes: dict[str, Any] = {"encoding": "ISO-8859-1"} if encoding else {}
        about = read(metadataonly=True, **as_bytes)[1]
        rows = _count_rows(package, partial(read, **as_bytes), about, data)
        check_size(rows, about.number_columns)
        check_unpacked(rows * _row_bytes(about))
        if package == "dta":
            _check_long_strings(partial(read, **as_bytes), about, data)
        label_sets = about.value_labels
        for catalogue in _catalogues(path) if package == "sas7bdat" else []:
            label_sets = pyreadstat.read_sas7bcat(catalogue, **as_bytes)[1].value_labels | label_sets
        errors = "replace" if is_private else "strict"
        decode = partial(_decoded, encoding=encoding, errors=errors) if encoding else None
        return _as_grid(read(**as_bytes)[0], about, label_sets, package, decode)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError, LookupError) as error:
        is_encoding = isinstance(error, UnicodeError) or "encoding" in str(error)
        remedy = "name its encoding with " + option("encoding") if is_encoding else "export it again"
        raise InputError(f"this cannot be read as a Stata, SPSS or SAS file ({error}); " + remedy) from None


def _usual_encoding(package: str, data: bytes) -> str:
    is_before_unicode = package == "dta" and (not data.startswith(b"<") or b"<release>117" in data[:40])
    return "cp1252" if is_before_unicode else "utf-8"


def _catalogues(path: Path) -> list[Path]:
    """SAS keeps its value labels in a catalogue beside the data."""
    table = path.with_name(path.name.removesuffix(".gz"))
    return list(filter(Path.exists, [table.with_suffix(".sas7bcat"), table.with_name("formats.sas7bcat")]))


def _count_rows(package: str, read: Reader, about: Any, data: bytes) -> int:
    """Return roughly how many rows a file has, without reading them. It may be 0 if they are not too many."""
    columns: int = max(about.number_columns, 1)
    if about.number_rows:
        return int(about.number_rows)
    if package == "xport":
        return len(data) // _row_bytes(about)
    if package == "por":  # each value has a /, or is the missing value *.
        return (data.count(b"/") + data.count(b"*.")) // columns
    most: int = min(MAX_CELLS // columns, MAX_FILE_BYTES // _row_bytes(about))
    return most + 1 if len(read(row_offset=most, row_limit=1)[0]) else 0


def _row_bytes(about: Any) -> int:
    return int(sum(about.variable_storage_width.values())) or 1


def _check_long_strings(read: Reader, about: Any, data: bytes) -> None:
    """Stata stores a strL once, however many rows have it. If the copies could pass the limit, measure them."""
    names = [name for name, width in about.variable_storage_width.items() if not width]
    if not names:
        return
    starts = [found.start() for found in re.finditer(_STRL_START, data)]
    longest_row = len(names) * int(np.diff([*starts, len(data)]).max(initial=1))
    if about.number_rows * longest_row <= MAX_FILE_BYTES:
        return
    size, step = 0, max(_BATCH_BYTES // longest_row, 1)
    for offset in range(0, about.number_rows, step):
        texts = read(usecols=names, row_offset=offset, row_limit=step, output_format="dict")[0]
        size += sum(len(text or "") for column in texts.values() for text in column)
        check_unpacked(size)


def _decoded(cell: Any, encoding: str, errors: str) -> Any:
    if not isinstance(cell, str) or cell.isascii():
        return cell
    # This decoder overlooks half a character at the end, as where a text was cut to its column's width.
    return codecs.getincrementaldecoder(encoding)(errors).decode(cell.encode("latin-1"))


def _as_grid(
    frame: pd.DataFrame, about: Any, label_sets: dict[str, Any], package: str, decode: Callable[[Any], Any] | None
) -> Grid:
    columns, value_labels, nominal, warnings = {}, {}, [], []
    for stored_name, stored in frame.items():
        name, labels = stored_name, label_sets.get(about.variable_to_label.get(stored_name), {})
        kind = about.readstat_variable_types[stored_name]
        if decode:
            name, labels = decode(name), {decode(code): decode(label) for code, label in labels.items()}
        if kind == "string":
            # In a column of text, the labels simply replace the codes.
            texts = stored.map(decode) if decode else stored
            columns[name] = texts.replace(labels) if labels else texts
            continue
        numbers = stored.astype(np.float32) if kind == "float" else pd.to_numeric(stored)
        columns[name] = as_times(numbers, package, about.original_variable_types[stored_name] or "")
        if labels:
            value_labels[name] = labels
        if about.variable_measure.get(stored_name) == "nominal":
            nominal.append(name)
        if columns[name] is not numbers and (is_impossible := columns[name].isna() & numbers.notna()).any():
            warnings.append(impossible_time_warning(name, int(is_impossible.argmax()) + 1))
    return Grid(pd.DataFrame(columns, copy=False), value_labels=value_labels, nominal=nominal, warnings=warnings)
