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
_HEAD_BYTES = 2**21
_SAMPLE = 20_000
"""How many characters are examined to guess the separator."""
_DELIMITERS = ",;\t|"


def read_text(data: bytes, encoding: str | None = None, is_named: Callable[[str], bool] | None = None) -> Grid:
    """Cut a CSV file or similar text into cells. The encoding and the separator are guessed.

    Args:
        is_named: Says whether a text is the name of a declared column. It is given under differential privacy, where
            no row may affect how other rows are read. The guesses then rest on the header alone.
    """
    if is_named and not encoding:
        first_line = re.split(rb"[\r\n]", data[:_HEAD_BYTES], maxsplit=1)[0]
        encoding = _as_text(first_line, None).encoding.replace("ascii", "utf-8")

    # The start of the file is examined first, so that too many columns are refused at once.
    head = _as_text(data[:_HEAD_BYTES], encoding, errors="replace").read().lstrip("\ufeff")
    sample = head[: min(max(_SAMPLE, 3 * head.find("\n")), 8 * _SAMPLE)]
    delimiter = _delimiter_of_names(sample, is_named) if is_named else _sniffed_delimiter(sample)
    lengths = [len(cells) for _, cells in islice(_records(io.StringIO(head), delimiter), HEAD_ROWS)]
    # If single spaces give every line the same number of cells, then two spaces in a row enclose an empty cell.
    is_padded = delimiter != " " or {line.count(" ") + 1 for line in sample.split("\n")[:-1]} != {max(lengths)}
    width = max(lengths, default=0)
    line_count = data.count(b"\n") + (0 if data.endswith(b"\n") else 1)
    check_size(line_count, width)

    errors = "replace" if is_named else "strict"
    text = _as_text(data, encoding, errors)
    try:
        frame = pd.read_csv(
            text,
            sep=delimiter,
            skipinitialspace=is_padded,
            skip_blank_lines=False,
            names=range(width + 1),  # one spare column, so that a row with a cell too many is noticed
            dtype=pd.ArrowDtype(pa.string()),
            na_filter=False,
        )
    except UnicodeError:
        raise InputError(
            f"the file's text is not in {text.encoding}; name its encoding with " + option("encoding")
        ) from None
    except pd.errors.ParserError as error:
        # The slower reader usually fails too, and its error names the line.
        list(_rows(_as_text(data, encoding, "replace"), delimiter, width + 1))
        raise InputError(f"the file cannot be cut into cells ({error}); export it again") from None

    quote_warnings: list[str] = []
    if len(frame) == line_count and not (is_named and b'"' in data):
        frame.index = range(1, line_count + 1)
    else:
        frame.index, quote_warnings = _first_lines(_as_text(data, encoding, errors), delimiter, width)
    if quote_warnings and is_named:
        raise InputError(quote_warnings[0] + "; if the quote is right, save the table as .xlsx or Parquet")
    assumed = text.encoding if not encoding and "1252" in text.encoding else None
    return Grid(frame, "line", lengths, delimiter, assumed, warnings=quote_warnings[:1])


def _sniffed_delimiter(sample: str) -> str:
    # Spaces also stand in names and after other separators, so they are a choice only where most lines have one.
    spaced_lines = len(re.findall(r"(?m)^ *\S*[^\s,;|] +\S", sample))
    choices = _DELIMITERS
    if "\t" not in sample and 2 * spaced_lines > sample.count("\n"):
        choices += " "
    dialect = clevercsv.Sniffer().sniff(sample, choices)
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _delimiter_of_names(sample: str, is_named: Callable[[str], bool]) -> str:
    """Find the first line that holds a declared column's name. Return the separator that yields most such names."""
    for line in sample.split("\n")[:HEAD_ROWS]:
        names = {mark: sum(map(is_named, next(_records([line], mark))[1])) for mark in _DELIMITERS}
        if any(names.values()):
            return max(names, key=names.__getitem__)
    raise InputError(
        "no line names a column that the schema declares, so the header cannot be found; under privacy, save the "
        "table with a header, and with commas, semicolons or tabs between the cells"
    )


def _as_text(data: bytes, encoding: str | None, errors: str = "strict") -> io.TextIOWrapper:
    """Decode the bytes as they are read. Without an `encoding`, it is guessed among Unicode and Windows-1252."""
    examined = _SAMPLE if data.isascii() else len(data)
    found = encoding or chardet.detect(data, max_bytes=examined, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise InputError("the file is not a table in any format that can be read; export it as CSV, Excel or Parquet")
    return _VisibleNuls(io.BytesIO(data), found, errors)


class _VisibleNuls(io.TextIOWrapper):
    """Hands pandas the symbol ␀ for each NUL. Before version 3.1, pandas would silently end the cell at the NUL."""

    def read(self, size: int | None = -1) -> str:
        return super().read(size).replace("\0", "␀")


def _records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the line on which each row starts, and the row's cells. A quoted cell may span several lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f"line {line} has an unmatched quote, or a cell of over 131,072 characters; close or remove the quote, or "
            "shorten the cell"
        ) from None


def _first_lines(lines: Iterable[str], delimiter: str, width: int) -> tuple[list[int], list[str]]:
    """Return the line on which each row starts, and warnings of quotes that may have swallowed rows.

    That happens if a quote is opened by mistake, and closed much later by another, such as an inch mark.
    """
    starts, warnings = [], []
    for line, cells in _rows(lines, delimiter):
        starts.append(line)
        if any("\n" in cell and cell.count(delimiter) >= width - 1 for cell in cells):
            warnings.append(
                f"a quote on line {line} makes one cell of what looks like several rows; remove it if it is a mistake"
            )
    return starts, warnings


def _rows(lines: Iterable[str], delimiter: str, most: int = MAX_COLUMNS + 1) -> Iterator[tuple[int, list[str]]]:
    """Like `_records`, but raise at an unmatched quote, which would otherwise silently swallow the rows after it."""
    unpadded = (re.sub('" +(?=[,;|\t\n])', '"', line) for line in lines)  # spaces after a closing quote are no error
    for line, cells in _records(unpadded, delimiter, strict=True):
        if len(cells) > most:
            raise InputError(
                f"line {line} has {len(cells)} cells, more than the first lines have; put quotes round values that "
                "hold the separator"
            )
        yield line, cells
