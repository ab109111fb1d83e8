"""Cuts delimited text into cells."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import chardet
import clevercsv
import pandas as pd
import pyarrow as pa

from securefed.errors import InputError
from securefed.option_text import option
from securefed.tables.grid import HEAD_ROWS, MAX_COLUMNS, Grid, check_size

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_HEAD_BYTES, _SAMPLE = 2**21, 20_000
_DELIMITERS = ",;\t|"


def read_text(data: bytes, encoding: str | None = None, is_named: Callable[[str], bool] | None = None) -> Grid:
    """With `is_named`, which knows the columns' names, no row has a say in how the others are decoded or cut."""
    if is_named and not encoding:
        first_line = re.split(rb"[\r\n]", data[:_HEAD_BYTES], maxsplit=1)[0]
        encoding = _as_text(first_line, None).encoding.replace("ascii", "utf-8")
    # The head comes first, so that too many columns are refused at once.
    head = _as_text(data[:_HEAD_BYTES], encoding, errors="replace").read().lstrip("\ufeff")
    sample = head[: min(max(_SAMPLE, 3 * head.find("\n")), 8 * _SAMPLE)].replace("\0", "")
    delimiter = _delimiter_of_names(sample, is_named) if is_named else _sniffed_delimiter(sample)
    lengths = [len(cells) for _, cells in islice(_records(io.StringIO(head), delimiter), HEAD_ROWS)]
    # Where single spaces make every row as long, two in a row are a gap and no padding.
    is_padded = delimiter != " " or {line.count(" ") + 1 for line in sample.split("\n")[:-1]} != {max(lengths)}
    check_size(1, width := max(lengths, default=0))
    check_size(count := data.count(b"\n") + (not data.endswith(b"\n")), width)
    text = _as_text(data, encoding, errors := "replace" if is_named else "strict")
    try:
        # One spare column, so that a cell too many is seen.
        as_written = {"names": range(width + 1), "dtype": pd.ArrowDtype(pa.string()), "na_filter": False}
        frame = pd.read_csv(text, sep=delimiter, skipinitialspace=is_padded, skip_blank_lines=False, **as_written)
    except UnicodeError:
        raise InputError(f"its text is not in {text.encoding}; name its encoding with " + option("encoding")) from None
    except pd.errors.ParserError as error:
        list(_rows(_as_text(data, encoding, "replace"), delimiter, width + 1))  # names the line
        raise InputError(f"it cannot be cut into cells ({error}); export it again") from None
    doubts: list[str] = []
    if len(frame) == count and not (is_named and b'"' in data):
        frame.index = range(1, count + 1)
    else:
        frame.index, doubts = _first_lines(_as_text(data, encoding, errors), delimiter, width)
    if doubts and is_named:
        raise InputError(doubts[0] + "; if it is right, save the table as .xlsx or Parquet")
    assumed = text.encoding if not encoding and "1252" in text.encoding else None
    return Grid(frame, "line", lengths, delimiter, assumed, warnings=doubts[:1])


def _sniffed_delimiter(sample: str) -> str:
    # Spaces also stand in names and after other separators, so they are a choice only where most lines have one.
    is_spaced = "\t" not in sample and 2 * len(re.findall(r"(?m)^ *\S*[^\s,;|] +\S", sample)) > sample.count("\n")
    dialect = clevercsv.Sniffer().sniff(sample, _DELIMITERS + " " * is_spaced)
    return (dialect and dialect.delimiter) or ","


def _delimiter_of_names(sample: str, is_named: Callable[[str], bool]) -> str:
    """Return the one that cuts the most names out of the first line that has any."""
    for line in sample.split("\n")[:HEAD_ROWS]:
        names = {mark: sum(map(is_named, next(_records([line], mark))[1])) for mark in _DELIMITERS}
        if any(names.values()):
            return max(names, key=names.__getitem__)
    raise InputError(
        "no line names a column that the schema declares; under privacy, save it with a header, and with commas, "
        "semicolons or tabs between the cells"
    )


def _as_text(data: bytes, encoding: str | None, errors: str = "strict") -> io.TextIOWrapper:
    examined = _SAMPLE if data.isascii() else len(data)
    found = encoding or chardet.detect(data, max_bytes=examined, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise InputError("it is no kind of table that can be read; export it as CSV, Excel or Parquet")
    return io.TextIOWrapper(io.BytesIO(data), found, errors)


def _records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(f"line {line} has an unmatched quote, or a cell of over 131,072 characters") from None


def _first_lines(lines: Iterable[str], delimiter: str, width: int) -> tuple[list[int], list[str]]:
    """Say where each row starts, and where a stray quote may have been closed by a later one, such as an inch mark."""
    firsts, doubts = [], []
    for line, cells in _rows(lines, delimiter):
        firsts.append(line)
        if any("\n" in cell and cell.count(delimiter) >= width - 1 for cell in cells):
            doubts.append(
                f"a quote on line {line} makes one cell of what looks like several rows; remove it if it is a slip"
            )
    return firsts, doubts


def _rows(lines: Iterable[str], delimiter: str, most: int = MAX_COLUMNS + 1) -> Iterator[tuple[int, list[str]]]:
    """Cut strictly, or a stray quote would swallow the rows after it without a word."""
    for line, cells in _records((re.sub('" +(?=[,;|\t\n])', '"', line) for line in lines), delimiter, strict=True):
        if len(cells) > most:
            raise InputError(f"line {line} has {len(cells)} cells; put quotes round values that hold the separator")
        yield line, cells
