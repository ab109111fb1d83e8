"""Cuts delimited text into cells under differential privacy, where no line may affect how another is read.

The first line decides the encoding, and the header decides the separator and the number of cells. Each line below is
then judged by itself. A quote therefore never reaches past the end of its line, and so that a note of several lines
does not count as several patients, a line is a row only if it has all of a row's cells or opens such a note.
"""

import io
import re
from array import array
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import TextIO

import numpy as np

from securefed.errors import InputError
from securefed.tables.grid import HEAD_ROWS, Grid, check_padding, check_size
from securefed.tables.text_files import DELIMITERS, MAX_LINE, as_text, cut_into_cells, records

_FIRST_LINE = re.compile(rb"[^\r\n]{0,2000000}")
_BLOCK = 2**20


def read_private_text(data: bytes, encoding: str | None, is_named: Callable[[str], bool]) -> Grid:
    """Return the header, and each line below it that is a row. `is_named` knows the declared columns' names."""
    encoding = encoding or as_text(_FIRST_LINE.findall(data[:_BLOCK])[0], None).encoding.replace("ascii", "utf-8")
    lines = enumerate(_lines(as_text(data, encoding, "replace")), 1)
    header_number, delimiter, names = _header(lines, is_named)
    width = max(count for count, name in enumerate(names, 1) if name.strip())
    _check_limits(as_text(data, encoding, "replace"), width)

    cell = _cell_pattern(delimiter)
    mark = re.escape(delimiter)
    # After the named cells may come those of unnamed columns, and then only empty ones.
    whole_row = re.compile(
        f"((?:{cell}{mark}){{{width - 1}}}{cell})(?:{mark}{cell}){{0,{len(names) - width}}}[ {mark}]*"
    )
    # A quote before a separator or another quote is no start of a note, since the end of one could look the same.
    row_with_open_note = re.compile(f'((?:{cell}{mark}){{0,{width - 1}}}) *" *+[^"{mark}][^"]*+(?:""[^"]*+)*')

    rows = io.BytesIO()
    rows.write((delimiter.join('"' + name.replace('"', '""') + '"' for name in names[:width]) + "\n").encode())
    kept, cut_short, left_out = array("q", [header_number]), array("q"), array("q")
    for number, line in lines:
        if line == "":
            continue
        if line is None:
            left_out.append(number)
            continue
        if '"' not in line and line.count(delimiter) == width - 1:
            row = line
        elif found := whole_row.fullmatch(line):
            row = found[1]
        elif found := row_with_open_note.fullmatch(line):
            row = found[1] + delimiter * (width - 1 - len(re.findall(cell + mark, found[1])))
            cut_short.append(number)
        else:
            left_out.append(number)
            continue
        rows.write(f"{row}\n".encode(errors="replace"))
        kept.append(number)

    frame = cut_into_cells(as_text(rows.getvalue(), "utf-8"), delimiter, width).set_axis(np.asarray(kept))
    warnings = []
    if cut_short:
        warnings.append(
            f"a quote is not closed on {_some_lines(cut_short)}, so the cells from that quote on count as missing. "
            "Under privacy each line is read by itself, and a line within a note counts as a patient if it looks like "
            "a row; remove the line breaks from the cells, or save the table as .xlsx or Parquet"
        )
    if left_out:
        warnings.append(
            f"{_some_lines(left_out)} had a stray quote, or not the header's {width} cells, and did not count as a "
            "patient; give each row all its cells on one line, with quotes round values that hold the separator"
        )
    return Grid(frame, "line", [width] * HEAD_ROWS, delimiter, warnings=warnings)


def _lines(text: TextIO) -> Iterator[str | None]:
    """Yield each line without its end, or None for a line that is too long."""
    pieces = iter(partial(text.readline, MAX_LINE + 1), "")
    for piece in pieces:
        if len(piece) <= MAX_LINE or piece.endswith("\n"):
            yield piece.rstrip("\n\x1a").replace("\0", "␀")  # DOS ends a file with Ctrl-Z
        else:
            next((rest for rest in pieces if rest.endswith("\n")), None)
            yield None


def _header(lines: Iterator[tuple[int, str | None]], is_named: Callable[[str], bool]) -> tuple[int, str, list[str]]:
    """Find the first line with a declared name. Return its number, the separator that yields most, and its cells."""
    for number, line in islice(lines, HEAD_ROWS):
        text = (line or "").lstrip("\ufeff")
        cells = {mark: next(records([text[:_BLOCK]], mark, first_line=number))[1] for mark in DELIMITERS}
        names = {mark: sum(map(is_named, cells[mark])) for mark in DELIMITERS}
        if any(names.values()):
            delimiter = max(names, key=names.__getitem__)
            return number, delimiter, cells[delimiter]
    raise InputError(
        "no line names a column that the schema declares, so the header cannot be found; under privacy, save the "
        "table with a header, and with commas, semicolons or tabs between the cells"
    )


def _check_limits(text: TextIO, width: int) -> None:
    lines = characters = 0
    while block := text.read(_BLOCK):
        lines += block.count("\n")
        characters += 0 if block.isspace() else len(block) - block.count("\n")
        check_size(lines, width)
    check_padding(lines * width, 2 * characters)


def _cell_pattern(delimiter: str) -> str:
    """Return a regular expression for a cell that is either in quotes, or has any quotes of its own in pairs."""
    plain = f'[^"{re.escape(delimiter)}]*+'
    return f' *+(?>"[^"]*+(?:""[^"]*+)*" *|(?!"){plain}(?:"{plain}"{plain})*)'


def _some_lines(numbers: "array[int]") -> str:
    return f"line {numbers[0]}" + (f" and {len(numbers) - 1:,} more" if len(numbers) > 1 else "")
