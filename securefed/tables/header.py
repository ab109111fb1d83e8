"""Finds the header among a file's first rows: below titles, and above rows of units or labels."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.grid import Grid
from securefed.tables.spelling import as_written, is_blank, is_label, is_number

Row = Sequence[Any]

_MOST_CAPTIONS = 3
_UNIT = re.compile(r"[mkµμun]?(g|l|m|s|mol|eq|iu|u|pa)(/\S+)?|\S*/\S{1,4}|mmhg|bpm|cm|%|°[cf]|years|yrs")


def below_header(grid: Grid, is_named: Callable[[str], bool], by_names: bool = False) -> tuple[Grid, list[Row]]:
    """Return the rows below the header, under their names, and any rows of units or labels between the two.

    Args:
        is_named: Whether the options mention a column, which then keeps its name as it stands.
        by_names: Take the first row with such a name, and keep all rows below it. Then no patient's row decides
            whether another is read, or under which names.
    """
    frame, lengths = grid.frame, grid.lengths or ()
    top = zip(frame.iloc[: len(lengths)].to_numpy(object).tolist(), lengths, strict=False)
    filled = {place: cells[:length] for place, (cells, length) in enumerate(top) if _extent(cells)}
    # Where spaces separate the cells, the # before a header is a cell of its own.
    places, head = (
        list(filled),
        [cells[grid.delimiter == " " and cells[0] == "#" and _extent(cells) > 1 :] for cells in filled.values()],
    )
    warnings = list(grid.warnings)
    if by_names and head:
        named = [sum(is_named(as_written(cell)) for cell in cells) for cells in head]
        position = int(np.argmax(np.array(named) > 0))
        if rivals := [at for at in range(position + 1, len(head)) if named[at] >= named[position] > 0]:
            taken, rival = (f"{grid.unit} {frame.index[places[at]]}" for at in (position, rivals[0]))
            warnings.append(
                f"under privacy the header is {taken}, the first that names a column; if it should be {rival}, "
                "delete what stands above that"
            )
    elif len(head) < 2:
        raise InputError("it has no rows of data below a header")
    else:
        # Of several lines of comment above the data, only the last can be the header.
        comments = len(list(takewhile(lambda cells: as_written(cells[0]).startswith("#"), filled.values())))
        first = comments - 1 if 1 < comments < len(head) else 0
        position = first + _header_position(head[first:], places[first:])
    names, body = [as_written(name) for name in filled[places[position]]], [] if by_names else head[position + 1 :]
    captions = _captions(body)
    names = _named_as_the_rows(names, body[len(captions) :], is_named, grid.delimiter == " ")
    rows = frame.iloc[places[position + len(captions)] + 1 :]
    _check_nothing_beyond(rows, len(names), grid.unit)

    for place in places[position + 1 :][: len(captions)]:
        warnings.append(
            f"{grid.unit} {frame.index[place]} was left out as units or labels for the names {quoted(names, 3)}"
        )
    if grid.assumed_encoding and (foreign := [name for name in names if not name.isascii()]):
        warnings.append(
            f"the encoding was taken to be {grid.assumed_encoding}, which gives the names {quoted(foreign, 3)}; if "
            "those are garbled, name the right one with " + option("encoding")
        )
    rows = rows.iloc[:, : len(names)].set_axis(names, axis=1)
    return replace(grid, frame=rows, lengths=None, warnings=warnings), captions


def _header_position(head: list[Row], places: list[int]) -> int:
    """The header is the first row with the most labels of its own, among those as wide as the data."""
    recurring = _recurring(head)
    extents = [_extent(cells) for cells in head]
    usual_extent = Counter(extents[::-1]).most_common(1)[0][0]
    usual_length = Counter(len(cells) for cells in head[::-1]).most_common(1)[0][0]

    def fitness(position: int) -> tuple[bool, int, int, bool]:
        cells = head[position]
        fits = extents[position] >= usual_extent - 1 and extents[position] <= max(usual_length, usual_extent + 1)
        own = {cell for column, cell in enumerate(cells) if _is_name(cell) and (column, cell) not in recurring}
        is_units = position and extents[position - 1] >= usual_extent and 2 * sum(map(_is_unit, own)) > len(own)
        follows_a_gap = position > 0 and places[position] > places[position - 1] + 1
        is_remark = as_written(cells[0]).endswith(":") and not any(map(is_number, head[position + 1]))
        own = set() if is_units or is_remark else own
        # A header lacks the name of a saved index, which a patient with a word in every other cell must not outdo.
        is_full = extents[position] >= usual_extent and is_blank(cells[0]) and all(map(is_label, cells[1:usual_extent]))
        return (
            fits,
            len(own) + (is_full and bool(own)),
            sum(not is_blank(cell) for cell in cells) + is_full,
            follows_a_gap,
        )

    position = max(range(len(head) - 1), key=fitness)
    _, own, filled, _ = fitness(position)
    if own and 2 * sum(map(_is_name, head[position])) > filled:
        return position
    # Mostly numbers: they are names only if they are distinct whole numbers above data of another kind.
    position = next(at for at, extent in enumerate(extents) if extent >= usual_extent)
    numbers = [as_written(cell).strip() for cell in head[position] if is_number(cell)]
    below = (as_written(cell).strip() for cells in head[position + 1 :][:2] for cell in cells if is_number(cell))
    is_counting = numbers == [str(number) for number in range(len(numbers))]
    stands_out = is_counting or 2 * sum(not cell.lstrip("-").isdigit() for cell in below) > len(numbers)
    if (
        (numbers or fitness(position)[1])
        and stands_out
        and all(map(str.isdigit, numbers))
        and len(set(numbers)) == len(numbers)
    ):
        return position
    raise InputError("it has no header; put the columns' names in the first row")


def _is_name(cell: object) -> bool:
    return is_label(cell) or cell == "Na"  # sodium


def _is_unit(cell: str) -> bool:
    return bool(_UNIT.fullmatch(cell.strip("()[] ").lower()))


def _recurring(rows: list[Row]) -> set[tuple[int, Any]]:
    """Return the cells, with their columns, that several different rows have: the levels of categories."""
    counts = Counter(cell for cells in set(map(tuple, rows)) for cell in enumerate(cells) if isinstance(cell[1], str))
    return {cell for cell, count in counts.items() if count > 2 and is_label(cell[1])}


def _captions(body: list[Row]) -> list[Row]:
    """Return the first rows, if they have no number, and have a label where the others have numbers."""
    count = next((at for at, cells in enumerate(body) if any(map(is_number, cells))), 0)
    if not 0 < count <= _MOST_CAPTIONS:
        return []
    numeric = {column for cells in body[count:] for column, cell in enumerate(cells) if is_number(cell)}
    recurring = _recurring(body)
    for at, cells in enumerate(body[:count]):
        over_numbers = [cell for column, cell in enumerate(cells) if column in numeric and is_label(cell)]
        # A laboratory's "<5" is a patient's value.
        if all(cell.lstrip()[0] in "<>≤≥" for cell in over_numbers) or not recurring.isdisjoint(enumerate(cells)):
            return body[:at]
    return body[:count]


def _named_as_the_rows(
    names: list[str], body: list[Row], is_named: Callable[[str], bool], is_spaced: bool
) -> list[str]:
    """Line the names up with the cells below them. NumPy puts a # before a header, and R leaves one name out."""
    if names[0] == "#" and 2 * sum(len(cells) < len(names) for cells in body) > len(body):
        return names[1:]
    # It also means "number of", but not above NumPy's own way of writing numbers.
    is_count = re.match(r"# ?(of |n\b|\w+[^usi\W]s\b)", names[0], re.I) and not (body and "e+" in str(body[0]))
    is_name = is_count or is_named(names[0]) or any(name.startswith("#") for name in names[1:])
    if re.match(r"# ?[^\W\d]", names[0]) and not is_name:
        names[0] = names[0][1:].lstrip()
    if not (body and all(_extent(cells) == len(names) + 1 for cells in body)):
        return names
    firsts = [as_written(cells[0]).strip() for cells in body]
    # Between commas, whole numbers in no order could be the first halves of decimals.
    is_ordered = all(map(str.isdigit, firsts)) and (is_spaced or firsts == sorted(firsts, key=int))
    if len(set(firsts)) < len(firsts) or not (is_ordered or all(map(is_label, firsts))):
        raise InputError("every row has one cell more than the header; name every column")
    return ["", *names]


def _check_nothing_beyond(rows: pd.DataFrame, width: int, unit: str) -> None:
    """Cells under a blank heading are reported later. Cells past the header's end have shifted."""
    filled = [np.flatnonzero(pc.binary_length(pa.array(cells))) for _, cells in rows.iloc[:, width:].items()]
    for row in np.unique(np.concatenate(filled)) if filled else ():
        cells = rows.iloc[row].tolist()
        if _extent(cells) > width and not cells[0].startswith("#"):
            raise InputError(
                f"{unit} {rows.index[row]} has {_extent(cells)} cells, but the header has {width}; "
                "put quotes round values that hold the separator, and name every column"
            )


def _extent(cells: Row) -> int:
    return next((count for count in range(len(cells), 0, -1) if not is_blank(cells[count - 1])), 0)
