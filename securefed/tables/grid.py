"""Finds the table among rows of cells: past titles and blank rows, and short of notes and totals."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import pandas as pd

from securefed.errors import InputError
from securefed.tables.spelling import is_blank, is_label, is_number

MAX_COLUMNS = 10_000
MAX_CELLS = 200_000_000
HEAD_ROWS = 200

Row = tuple[int, Sequence[Any]]
"""A line number, and its cells."""

_SUMMARY = re.compile(r"(grand |sub)?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


@dataclass(frozen=True)
class Grid:
    """Cells as they were stored. The frame's index says where each row is, in `unit`s."""

    frame: pd.DataFrame
    unit: str = "row"
    delimiter: str | None = None
    warnings: list[str] = field(default_factory=list)


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"it has more than the limit of {MAX_COLUMNS:,} columns; export only those you need")
    if rows * columns > MAX_CELLS:
        raise InputError(f"it has more than the limit of {MAX_CELLS:,} cells; export fewer columns")


def find_table(rows: Iterable[Row], delimiter: str | None = None) -> Grid:
    """Take the cells as text if there is a delimiter, and else as the spreadsheet typed them."""
    filled = (row for row in rows if not all(map(is_blank, row[1])))
    head = list(islice(filled, HEAD_ROWS))
    if len(head) < 2:
        raise InputError("it has no rows of data below a header")
    position = _header_position(head)
    header, body = list(head[position][1]), head[position + 1 :]
    if body and all(_extent(cells) == len(header) + 1 for _, cells in body):
        _check_row_names(body)
        header.insert(0, "")
    # Cells under a blank heading are kept, to be reported; cells past the header have shifted.
    names = ["" if name is None else str(name) for name in header]
    check_size(1, len(names))
    grid = Grid(pd.DataFrame(), "row" if delimiter is None else "line", delimiter)
    data, pieces, count = _data_rows(chain(body, filled), header, grid), [], 0
    while chunk := list(islice(data, max(1, 500_000 // len(names)))):
        check_size(count := count + len(chunk), len(names))
        lines, cells = zip(*chunk, strict=True)
        pieces.append(pd.DataFrame(list(cells), list(lines), dtype=object if delimiter is None else "string[pyarrow]"))
    if not pieces:
        raise InputError("it has no rows of data below its header")
    return Grid(pd.concat(pieces).set_axis(names, axis=1), grid.unit, delimiter, grid.warnings)


def _header_position(head: list[Row]) -> int:
    """The header is the first row with the most labels, among those as wide as the data."""
    extents = [_extent(cells) for _, cells in head]
    usual_extent = Counter(extents[::-1]).most_common(1)[0][0]
    usual_length = Counter(len(cells) for _, cells in head[::-1]).most_common(1)[0][0]

    def fitness(position: int) -> tuple[bool, int, int]:
        cells = head[position][1]
        fits = extents[position] >= usual_extent - 1 and extents[position] <= max(usual_length, usual_extent + 1)
        return fits, sum(map(is_label, cells)), sum(not is_blank(cell) for cell in cells)

    position = max(range(len(head) - 1), key=fitness)
    if 2 * fitness(position)[1] > fitness(position)[2]:
        return position
    # Mostly numbers: they are names only if they are distinct whole numbers above data of another kind.
    position = next(at for at, extent in enumerate(extents) if extent >= usual_extent)
    numbers = [str(cell).strip() for cell in head[position][1] if is_number(cell)]
    below = (str(cell).strip() for _, cells in head[position + 1 : position + 3] for cell in cells if is_number(cell))
    is_counting = numbers == [str(number) for number in range(len(numbers))]
    stands_out = is_counting or 2 * sum(not cell.lstrip("-").isdigit() for cell in below) > len(numbers)
    if stands_out and all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers):
        return position
    raise InputError("it has no header; put the columns' names in the first row")


def _check_row_names(body: list[Row]) -> None:
    """R writes a header one short, above distinct row names. Anything else that looks so has shifted."""
    firsts = [str(cells[0]).strip() for _, cells in body]
    is_ordered = all(map(str.isdigit, firsts)) and firsts == sorted(firsts, key=int)
    if len(set(firsts)) < len(firsts) or not (is_ordered or all(map(is_label, firsts))):
        raise InputError("every row has one cell more than the header; name every column")


def _data_rows(rows: Iterable[Row], header: list[Any], grid: Grid) -> Iterator[Row]:
    width, held_back = len(header), []
    for line, cells in rows:
        first = cells[0] if not is_blank(cells[0]) else next(cell for cell in cells if not is_blank(cell))
        if isinstance(first, str) and not first[0].isdigit():
            if list(cells) == header or (first.startswith("#") and _extent(cells) < width):
                continue
            # Only at the end of the file is such a row a note or a total.
            is_note = is_label(first) and not any(map(is_number, cells)) and 2 * _extent(cells) <= width
            if is_note or _SUMMARY.fullmatch(first.strip()):
                held_back.append((line, _padded(line, cells, width, grid.unit)))
                continue
        yield from held_back
        held_back.clear()
        yield line, cells if len(cells) == width else _padded(line, cells, width, grid.unit)
    if held_back:
        grid.warnings.append(f"the notes or totals from {grid.unit} {held_back[0][0]} on were left out")


def _padded(line: int, cells: Sequence[Any], width: int, unit: str) -> Sequence[Any]:
    if _extent(cells) > width:
        raise InputError(
            f"{unit} {line} has {_extent(cells)} cells, but the header has {width}; "
            "put quotes round values that hold the separator, and name every column"
        )
    return [*cells[:width], *[""] * (width - len(cells))]


def _extent(cells: Sequence[Any]) -> int:
    return next((count for count in range(len(cells), 0, -1) if not is_blank(cells[count - 1])), 0)
