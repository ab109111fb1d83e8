"""Finds the header among a file's first rows. Titles may stand above it, and rows of units or labels below it."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.formats.grid import Grid
from securefed.tables.formats.merges import filled_down, without_merges_across
from securefed.tables.spelling import as_written, is_blank, is_label, is_number

Row = Sequence[Any]

_MOST_CAPTIONS = 3
"""A caption is a row of units or labels between the header and the data."""
_UNIT = re.compile(r"[mkµμun]?(g|l|m|s|mol|eq|iu|u|pa)(/\S+)?|\S*/\S{1,4}|mmhg|bpm|cm|%|°[cf]|years|yrs")


class _Fitness(NamedTuple):
    """How much a row looks like the header. Rows are compared by these fields, in this order."""

    is_as_wide_as_data: bool
    distinct_names: int
    filled_cells: int
    follows_blank_row: bool


def below_header(grid: Grid, is_named: Callable[[str], bool], by_names: bool = False) -> tuple[Grid, list[Row]]:
    """Return the rows below the header, under their columns' names, and any rows of units or labels between the two.

    Args:
        is_named: Says whether the options mention a column. Such a name is kept as it stands, even with a leading #.
        by_names: Take as the header the first row that has such a name, and keep all rows below it. This is for
            differential privacy, where no patient's row may decide whether another is read, or under which names.
    """
    grid = filled_down(grid, is_private=by_names)
    frame, is_spaced = grid.frame, grid.delimiter == " "
    filled = _first_filled_rows(grid)
    places = list(filled)
    head = [_without_lone_hash(cells) if is_spaced else cells for cells in filled.values()]
    warnings = list(grid.warnings)

    def name_of(position: int) -> str:
        return f"{grid.unit} {frame.index[places[position]]}"

    if by_names and head:
        position, rival = _first_row_with_names(head, is_named)
        if rival is not None:
            warnings.append(
                f"under privacy the header is {name_of(position)}, the first that names a column; if it should be "
                f"{name_of(rival)}, delete what stands above that"
            )
    elif len(head) < 2:
        raise InputError("the table has no rows of data below a header; check that it was exported in full")
    else:
        # Of several lines of comment above the data, only the last can be the header.
        comments = len(list(takewhile(lambda cells: as_written(cells[0]).startswith("#"), filled.values())))
        first = comments - 1 if 1 < comments < len(head) else 0
        position = first + _header_position(head[first:], frame.index[places[first:]].tolist())

    body = [] if by_names else head[position + 1 :]
    captions = _captions(body)
    written = [as_written(name) for name in filled[places[position]]]
    names = _aligned_names(written, body[len(captions) :], is_named, is_spaced)
    rows = frame.iloc[places[position + len(captions)] + 1 :]
    _check_nothing_beyond(rows, len(names), grid.unit)

    for caption in range(position + 1, position + 1 + len(captions)):
        warnings.append(f"{name_of(caption)} was left out as units or labels for the names {quoted(names, 3)}")
    non_ascii = [name for name in names if not name.isascii()]
    if grid.assumed_encoding and non_ascii:
        warnings.append(
            f"the encoding was taken to be {grid.assumed_encoding}, which gives the names {quoted(non_ascii, 3)}; if "
            "those are garbled, name the right encoding with " + option("encoding")
        )
    rows = rows.iloc[:, : len(names)].set_axis(names, axis=1)
    grid = replace(grid, frame=rows, lengths=None, warnings=warnings)
    return without_merges_across(grid, frame.index[places[position]], is_named, is_private=by_names), captions


def _first_filled_rows(grid: Grid) -> dict[int, Row]:
    """Return those of the file's first rows that are not blank, by their position in the frame."""
    lengths = grid.lengths or ()
    rows = grid.frame.iloc[: len(lengths)].to_numpy(object).tolist()
    return {place: cells[: lengths[place]] for place, cells in enumerate(rows) if _extent(cells)}


def _without_lone_hash(cells: Row) -> Row:
    """Where spaces separate the cells, the # before a header is a cell of its own. Remove that cell."""
    return cells[1:] if cells[0] == "#" and _extent(cells) > 1 else cells


def _first_row_with_names(head: list[Row], is_named: Callable[[str], bool]) -> tuple[int, int | None]:
    """Return the position of the first row that names a column, and of any later row that names as many."""
    names = [sum(is_named(as_written(cell)) for cell in cells) for cells in head]
    position = int(np.argmax(np.array(names) > 0))
    rivals = (at for at in range(position + 1, len(head)) if names[at] >= names[position] > 0)
    return position, next(rivals, None)


def _header_position(head: list[Row], places: list[int]) -> int:
    """Find the header: among the rows that are as wide as the data, the first with the most distinct names.

    Args:
        head: The file's first rows that are not blank.
        places: Where each of those rows stands in the file.
    """
    levels = _recurring_words(head)
    extents = [_extent(cells) for cells in head]
    usual_extent = Counter(extents[::-1]).most_common(1)[0][0]
    usual_length = Counter(len(cells) for cells in head[::-1]).most_common(1)[0][0]

    def fitness(position: int) -> _Fitness:
        cells = head[position]
        names = {cell for column, cell in enumerate(cells) if _is_name(cell) and (column, cell) not in levels}
        follows_wide_row = position > 0 and extents[position - 1] >= usual_extent
        is_units = follows_wide_row and 2 * sum(map(_is_unit, names)) > len(names)
        is_remark = as_written(cells[0]).endswith(":") and not any(map(is_number, head[position + 1]))
        distinct_names = 0 if is_units or is_remark else len(names)
        filled_cells = sum(not is_blank(cell) for cell in cells)
        # A header has a blank above a saved index. That counts as a name, or a patient's row of words could win.
        if extents[position] >= usual_extent and is_blank(cells[0]) and all(map(is_label, cells[1:usual_extent])):
            filled_cells += 1
            if distinct_names:
                distinct_names += 1
        return _Fitness(
            is_as_wide_as_data=usual_extent - 1 <= extents[position] <= max(usual_length, usual_extent + 1),
            distinct_names=distinct_names,
            filled_cells=filled_cells,
            follows_blank_row=position > 0 and places[position] > places[position - 1] + 1,
        )

    position = max(range(len(head) - 1), key=fitness)
    best = fitness(position)
    if best.distinct_names and 2 * sum(map(_is_name, head[position])) > best.filled_cells:
        return position

    # No row is mostly words. The first full row may still be a header of numbers, such as years or 0, 1, 2.
    position = next(at for at, extent in enumerate(extents) if extent >= usual_extent)
    numbers = _numbers_in([head[position]])
    has_names = bool(numbers or fitness(position).distinct_names)
    if has_names and _may_be_names(numbers, below=_numbers_in(head[position + 1 : position + 3])):
        return position
    raise InputError("the table has no header; put the columns' names in the first row")


def _numbers_in(rows: list[Row]) -> list[str]:
    return [as_written(cell).strip() for cells in rows for cell in cells if is_number(cell)]


def _may_be_names(numbers: list[str], below: list[str]) -> bool:
    """Numbers are names only if they are distinct and whole, and either count from 0 or stand above fractions."""
    are_distinct_and_whole = all(map(str.isdigit, numbers)) and len(set(numbers)) == len(numbers)
    is_counting = numbers == [str(number) for number in range(len(numbers))]
    fractions_below = sum(not cell.lstrip("-").isdigit() for cell in below)
    return are_distinct_and_whole and (is_counting or 2 * fractions_below > len(numbers))


def _is_name(cell: object) -> bool:
    return is_label(cell) or cell == "Na"  # sodium, and not the missing value "NA"


def _is_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell.strip("()[] ").lower()))


def _recurring_words(rows: list[Row]) -> set[tuple[int, Any]]:
    """Return each (column, word) that three or more different rows have. Such a word is a level, and not a name."""
    counts: Counter[tuple[int, str]] = Counter()
    for cells in set(map(tuple, rows)):
        counts.update((column, cell) for column, cell in enumerate(cells) if isinstance(cell, str))
    return {(column, cell) for (column, cell), count in counts.items() if count > 2 and is_label(cell)}


def _captions(body: list[Row]) -> list[Row]:
    """Return any rows of units or labels under the header. They have no number, and have text in a numeric column."""
    count = next((at for at, cells in enumerate(body) if any(map(is_number, cells))), 0)
    if not 0 < count <= _MOST_CAPTIONS:
        return []
    numeric = {column for cells in body[count:] for column, cell in enumerate(cells) if is_number(cell)}
    levels = _recurring_words(body)
    for at, cells in enumerate(body[:count]):
        over_numbers = [cell for column, cell in enumerate(cells) if column in numeric and is_label(cell)]
        # A row is a patient's if it has a level, or if its only words above numbers are results such as "<5".
        if all(cell.lstrip()[0] in "<>≤≥" for cell in over_numbers) or not levels.isdisjoint(enumerate(cells)):
            return body[:at]
    return body[:count]


def _aligned_names(names: list[str], body: list[Row], is_named: Callable[[str], bool], is_spaced: bool) -> list[str]:
    """Line the names up with the cells below them. NumPy puts a # before a header, and R leaves one name out."""
    if names[0] == "#" and 2 * sum(len(cells) < len(names) for cells in body) > len(body):
        return names[1:]
    if _starts_with_comment_mark(names, body, is_named):
        names = [names[0][1:].lstrip(), *names[1:]]
    if not (body and all(_extent(cells) == len(names) + 1 for cells in body)):
        return names

    # Every row has one cell more than the header. That is right only if the first cells are R's row names.
    firsts = [as_written(cells[0]).strip() for cells in body]
    # Between commas, whole numbers in no order could be the first halves of decimals.
    are_row_numbers = all(map(str.isdigit, firsts)) and (is_spaced or firsts == sorted(firsts, key=int))
    if len(set(firsts)) < len(firsts) or not (are_row_numbers or all(map(is_label, firsts))):
        raise InputError("every row has one cell more than the header; give every column a name in the header")
    return ["", *names]


def _starts_with_comment_mark(names: list[str], body: list[Row], is_named: Callable[[str], bool]) -> bool:
    """Say whether the first name's # only marks the header as a comment. In "# of visits" it is part of the name."""
    is_written_by_numpy = bool(body) and "e+" in str(body[0])
    means_number_of = re.match(r"# ?(of |n\b|\w+[^usi\W]s\b)", names[0], re.I) and not is_written_by_numpy
    if means_number_of or is_named(names[0]) or any(name.startswith("#") for name in names[1:]):
        return False
    return bool(re.match(r"# ?[^\W\d]", names[0]))


def _check_nothing_beyond(rows: pd.DataFrame, width: int, unit: str) -> None:
    """Raise if a row has cells past the header's end, which means that its cells have shifted."""
    filled = [np.flatnonzero(pc.binary_length(pa.array(cells))) for _, cells in rows.iloc[:, width:].items()]
    if not filled:
        return
    for row in np.unique(np.concatenate(filled)):
        cells = rows.iloc[row].tolist()
        if _extent(cells) > width and not cells[0].startswith("#"):
            raise InputError(
                f"{unit} {rows.index[row]} has {_extent(cells)} cells, but the header has {width}; "
                "put quotes round values that hold the separator, and name every column"
            )


def _extent(cells: Row) -> int:
    """Count a row's cells up to the last one that is not blank."""
    return next((count for count in range(len(cells), 0, -1) if not is_blank(cells[count - 1])), 0)
