"""Cuts delimited text into cells under differential privacy, where no line may affect how another is read.

The first line decides the encoding, and the header decides the separator and the number of cells. Each line below is
then judged by itself. A quote therefore never reaches past the end of its line, and so that a note of several lines
does not count as several patients, a line is a row only if it has most of a row's cells or opens such a
note.
"""

import io
import re
from array import array
from collections.abc import Callable, Iterator
from itertools import repeat
from typing import TextIO

import numpy as np

from securefed.errors import InputError
from securefed.tables.formats.grid import HEAD_ROWS, Grid
from securefed.tables.formats.text_files import DELIMITERS, MAX_LINE, TextSize, as_text, cut_into_cells, records

_BLOCK = 2**18
_LONGEST_HEADER = 2**21


def read_private_text(data: bytes, encoding: str | None, is_named: Callable[[str], bool]) -> Grid:
    """Return the header, and each line below it that is a row. `is_named` knows the declared columns' names."""
    if not encoding:
        first_line = re.split(rb"[\r\n]", data[:_LONGEST_HEADER], maxsplit=1)[0]
        encoding = as_text(first_line, None).encoding.replace("ascii", "utf-8")
    text = as_text(data, encoding, "replace")
    rows = _Rows(*_header(text, is_named))
    _check_limits(as_text(data, encoding, "replace"), rows.width)
    for block in _blocks(text):
        rows.add(block)
    frame = cut_into_cells(as_text(rows.text.getvalue(), "utf-8"), rows.delimiter, rows.width)
    frame.index = np.asarray(rows.kept)
    return Grid(frame, "line", [rows.width] * HEAD_ROWS, rows.delimiter, warnings=list(rows.warnings()))


class _Rows:
    """Gathers the lines that are rows, each with exactly one cell for each column up to the header's last name."""

    def __init__(self, header_line: int, delimiter: str, names: list[str]) -> None:
        self.delimiter = delimiter
        self.width = max(count for count, name in enumerate(names, 1) if name.strip())
        self.next_line = header_line + 1
        self.kept, self.cut_short, self.left_out = array("q", [header_line]), array("q"), array("q")
        self.text = io.BytesIO()
        self._write(delimiter.join('"' + name.replace('"', '""') + '"' for name in names[: self.width]))

        mark = re.escape(delimiter)
        plain = f'[^"{mark}]*+'
        within_quotes = '[^"]*+(?:""[^"]*+)*'
        cell = f' *+(?>"{within_quotes}" *|(?!"){plain}(?:"{plain}"{plain})*)'  # any quotes within come in pairs
        self.closed_cell = re.compile(cell + mark)
        # After the named cells may come those of unnamed columns, and then only empty ones.
        unnamed = f"(?:{mark}{cell}){{0,{len(names) - self.width}}}[ {mark}]*+"
        self.whole_row = re.compile(f"((?:{cell}{mark}){{{self.width - 1}}}{cell}){unnamed}")
        # A quote before a separator or another quote opens no note, since the end of one could look the same.
        self.open_row = re.compile(f'((?:{cell}{mark}){{0,{self.width - 1}}}) *" *+[^"{mark}]{within_quotes}')

    def add(self, block: str) -> None:
        lines = block.split("\n")
        numbers = range(self.next_line, self.next_line + len(lines))
        self.next_line = numbers.stop
        # With one column, a blank line has as many separators as a row.
        are_plain = '"' not in block and len(block) <= MAX_LINE and self.width > 1
        if are_plain and set(map(str.count, lines, repeat(self.delimiter))) == {self.width - 1}:
            self.kept.extend(numbers)
            self._write(block)
            return
        for number, line in zip(numbers, lines, strict=True):
            if line.strip(" "):
                self._add_line(number, line)

    def _add_line(self, number: int, line: str) -> None:
        if len(line) > MAX_LINE:
            self.left_out.append(number)
        elif found := self.whole_row.fullmatch(line):
            self.kept.append(number)
            self._write(found[1])
        elif found := self.open_row.fullmatch(line):
            self.kept.append(number)
            self.cut_short.append(number)
            self._write(found[1] + self.delimiter * (self.width - 1 - len(self.closed_cell.findall(found[1]))))
        elif '"' not in line and self.width / 2 < (cells := line.count(self.delimiter) + 1) < self.width:
            # Some programs write no separators after a row's last value.
            self.kept.append(number)
            self._write(line + self.delimiter * (self.width - cells))
        else:
            self.left_out.append(number)

    def _write(self, rows: str) -> None:
        self.text.write(f"{rows}\n".encode(errors="replace"))

    def warnings(self) -> Iterator[str]:
        if self.cut_short:
            yield (
                f"a quote is not closed on {_some_lines(self.cut_short)}, so the cells from that quote on count as "
                "missing. Under privacy each line is read by itself, and a line within a note counts as a patient if "
                "it looks like a row; remove the line breaks from the cells, or save the table as .xlsx or Parquet"
            )
        if self.left_out:
            yield (
                f"{_some_lines(self.left_out)} had a stray quote, or too few or too many cells for the header's "
                f"{self.width}, and did not count as a patient; give each row all its cells on one line, with quotes "
                "round values that hold the separator or a quote"
            )


def _blocks(text: TextIO) -> Iterator[str]:
    """Yield whole lines, many at a time and without the last one's end. A line that is too long is cut short."""
    while block := text.read(_BLOCK):
        rest = text.readline(MAX_LINE + 1)
        block += rest
        while rest and not rest.endswith("\n"):
            rest = text.readline(_BLOCK)
        # DOS ends a file with Ctrl-Z.
        yield block.removesuffix("\n").replace("\x1a", " ").replace("\0", "␀")


def _header(text: TextIO, is_named: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    """Find the first line with a declared name. Return its number, the separator that yields most, and its cells."""
    for number in range(1, HEAD_ROWS + 1):
        line = text.readline(_LONGEST_HEADER).lstrip("\ufeff").rstrip("\n\x1a")
        cells = {mark: next(records([line], mark, first_line=number))[1] for mark in DELIMITERS}
        names = {mark: sum(map(is_named, cells[mark])) for mark in DELIMITERS}
        if any(names.values()):
            delimiter = max(names, key=names.__getitem__)
            return number, delimiter, cells[delimiter]
    raise InputError(
        "no line names a column that the schema declares, so the header cannot be found; under privacy, save the "
        "table with a header, and with commas, semicolons or tabs between the cells"
    )


def _check_limits(text: TextIO, width: int) -> None:
    size = TextSize(width)
    while block := text.read(_BLOCK):
        size.add(block)


def _some_lines(numbers: "array[int]") -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else "")
