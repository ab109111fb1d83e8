"""Cuts delimited text into cells."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

import chardet
import clevercsv
import pandas as pd
import pyarrow as pa

from securefed.errors import InputError
from securefed.files import concerning
from securefed.option_text import option
from securefed.tables.formats.grid import HEAD_ROWS, MAX_COLUMNS, Grid, check_padding, check_size

DELIMITERS = ",;\t|"
MAX_LINE = 2**24
"""The most characters that a line may have."""

_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_HEAD_BYTES = 2**21
_SAMPLE = 20_000
"""How many characters are examined to guess the separator."""
_BLOCK = 2**18
_END_OF_FILE = b"\x1a"
"""DOS ends a file with Ctrl-Z."""


def read_text(data: bytes, encoding: str | None = None) -> Grid:
    """Cut a CSV file or similar text into cells. The encoding and the separator are guessed."""
    # The start of the file is examined first, so that a file past a limit is refused before it is cut into cells.
    start = as_text(data[:_HEAD_BYTES].rstrip(_END_OF_FILE), encoding, errors="replace")
    head = start.read().lstrip("\ufeff")
    sample = head[: min(max(_SAMPLE, 3 * head.find("\n")), 8 * _SAMPLE)]
    delimiter = _sniffed_delimiter(sample)
    lengths = [len(cells) for _, cells in islice(records(io.StringIO(head), delimiter), HEAD_ROWS)]
    # If single spaces give every line the same number of cells, then two spaces in a row enclose an empty cell.
    is_padded = delimiter != " " or {line.count(" ") + 1 for line in sample.split("\n")[:-1]} != {max(lengths)}
    width = max(lengths, default=0)
    line_count = _count_lines(as_text(data, start.encoding, "replace"), delimiter, width)

    data = data.rstrip(_END_OF_FILE)
    text = as_text(data, encoding)
    try:
        # One spare column, so that a row with a cell too many is noticed.
        frame = cut_into_cells(text, delimiter, width + 1, is_padded)
    except UnicodeError:
        raise InputError(
            f"the file's text is not in {text.encoding}; name its encoding with " + option("encoding")
        ) from None
    except pd.errors.ParserError as error:
        # The slower reader usually fails too, and its error names the line.
        for _ in _rows(as_text(data, text.encoding, "replace"), delimiter, width + 1):
            pass
        raise InputError(f"the file cannot be cut into cells ({error}); export it again") from None

    quote_warnings: list[str] = []
    if len(frame) == line_count:
        frame.index = range(1, line_count + 1)
    else:
        frame.index, quote_warnings = _first_lines(as_text(data, text.encoding), delimiter, width)
    assumed = text.encoding if not encoding and "1252" in text.encoding else None
    return Grid(frame, "line", lengths, delimiter, assumed, warnings=quote_warnings[:1])


def cut_into_cells(text: TextIO, delimiter: str, width: int, is_padded: bool = True) -> pd.DataFrame:
    return pd.read_csv(
        text,
        sep=delimiter,
        skipinitialspace=is_padded,
        skip_blank_lines=False,
        names=range(width),
        dtype=pd.ArrowDtype(pa.string()),
        na_filter=False,
    )


def _count_lines(text: TextIO, delimiter: str, width: int) -> int:
    """Count the lines, whatever their encoding and line ends. Raise as soon as the text is past a limit."""
    size = TextSize(width)
    quotes, previous = 0, ""
    while block := text.read(_BLOCK):
        block += text.readline(MAX_LINE + 1)
        for start, line in _long_lines(block):
            _check_line(line, size.lines + block.count("\n", 0, start) + 1, delimiter)
        if '"' in block:
            quotes += block.count('"')
        elif quotes % 2 and '"' in previous:
            # If the last quote opened a cell, this raises. pandas would gather the rest of the file into that cell.
            opening = previous[previous.rfind("\n", 0, previous.rfind('"')) + 1 :]
            next(records(io.StringIO(opening + block), delimiter, first_line=size.lines + 1 - opening.count("\n")))
        size.add(block)
        previous = block
    if previous.rstrip(_END_OF_FILE.decode())[-1:] not in "\n":
        size.add("\n")
    return size.lines


@dataclass
class TextSize:
    """Counts a text's lines block by block, and raises as soon as they are too many for rows of this `width`."""

    width: int
    lines: int = 0
    characters: int = 0

    def add(self, block: str) -> None:
        ends = block.count("\n")
        self.lines += ends
        self.characters += 0 if block.isspace() else len(block) - ends
        # The characters count twice, since some programs put a blank line after each row.
        check_padding(self.lines * max(self.width, 1), 2 * self.characters)
        check_size(self.lines, self.width)


def _long_lines(block: str) -> Iterator[tuple[int, str]]:
    """Yield each line that is long enough to have too many cells, after the position at which it starts."""
    start = 0
    while start + MAX_COLUMNS <= len(block):
        end = block.rfind("\n", start, start + MAX_COLUMNS)
        if end < 0:
            end = block.find("\n", start)
            end = len(block) if end < 0 else end
            yield start, block[start:end]
        start = end + 1


def _check_line(line: str, number: int, delimiter: str) -> None:
    if len(line) > MAX_LINE:
        raise InputError(f"line {number} is longer than the limit of {MAX_LINE:,} characters; shorten or remove it")
    if line.count(delimiter) >= MAX_COLUMNS:
        _, cells = next(records([line.rstrip(delimiter)], delimiter, first_line=number))
        with concerning(f"line {number}"):
            check_size(1, len(cells))


def _sniffed_delimiter(sample: str) -> str:
    # Spaces also stand in names and after other separators, so they are a choice only where most lines have one.
    spaced_lines = len(re.findall(r"(?m)^ *\S*[^\s,;|] +\S", sample))
    choices = DELIMITERS
    if "\t" not in sample and 2 * spaced_lines > sample.count("\n"):
        choices += " "
    if not any(choice in sample for choice in choices.replace(",", "")):
        return ","  # there is nothing to choose, and CleverCSV is slow
    # CleverCSV takes quadratic time over a long word.
    dialect = clevercsv.Sniffer().sniff(re.sub(r"(\w{200})\w+", r"\1", sample), choices)
    return dialect.delimiter if dialect and dialect.delimiter else ","


def as_text(data: bytes, encoding: str | None, errors: str = "strict") -> io.TextIOWrapper:
    """Decode the bytes as they are read. Without an `encoding`, it is guessed among Unicode and Windows-1252."""
    if not encoding:
        examined = _SAMPLE if data.isascii() else len(data)
        encoding = chardet.detect(data, max_bytes=examined, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None:
        raise InputError("the file is not a table in any format that can be read; export it as CSV, Excel or Parquet")
    return _VisibleNuls(io.BytesIO(data), encoding, errors)


class _VisibleNuls(io.TextIOWrapper):
    """Hands pandas the symbol ␀ for each NUL. Before version 3.1, pandas would silently end the cell at the NUL."""

    def read(self, size: int | None = -1) -> str:
        return super().read(size).replace("\0", "␀")


def records(
    lines: Iterable[str], delimiter: str, strict: bool = False, first_line: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """Yield the line on which each row starts, and the row's cells. A quoted cell may span several lines."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + first_line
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
    """Like `records`, but raise at an unmatched quote, which would otherwise silently swallow the rows after it."""
    unpadded = (re.sub('" +(?=[,;|\t\n])', '"', line) for line in lines)  # spaces after a closing quote are no error
    for line, cells in records(unpadded, delimiter, strict=True):
        if len(cells) > most:
            raise InputError(
                f"line {line} has {len(cells)} cells, more than the first lines have; put quotes round values that "
                "hold the separator"
            )
        yield line, cells
