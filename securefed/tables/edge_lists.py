"""Reads a graph's edges from a CSV file or a DataFrame with one edge in each row, and what each direction rests on."""

import codecs
import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd

from securefed.errors import InputError, unknown
from securefed.files import concerning
from securefed.names import key, tidy
from securefed.tables.formats.text_files import read_text
from securefed.tables.spelling import TRUTH

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
"""A spreadsheet might run a cell that starts with one of these, so such a name is saved after an apostrophe."""

DISCOVERED = ("found", "stated", "unchecked", "weak", "misfit", "open")
"""The directions that discovery gives."""
UNSETTLED = ("weak", "misfit", "open", "undirected")
"""An edge with one of these directions may point either way."""
_DIRECTIONS = ("directed", "undirected", *DISCOVERED)
_TRUTHS = {**TRUTH, "0": 0, "1": 1, "0.0": 0, "1.0": 1}

_HEADERS = [("from", "to"), ("source", "target"), ("cause", "effect"), ("parent", "child")]

_Rows = Iterable[tuple[str, Sequence[str]]]
"""Each row's place, such as "line 3", and its cells."""


class ListedEdge(NamedTuple):
    cause: str
    effect: str
    direction: str = ""
    """What the direction rests on, or "" if the list does not say."""


def read_edges(data: bytes) -> list[ListedEdge]:
    """Read a CSV file's contents. Any lines above the header are skipped."""
    edges = _edges((f"line {line}", cells) for line, cells in _lines(data))
    return [edge._replace(cause=_unguarded(edge.cause), effect=_unguarded(edge.effect)) for edge in edges]


def edges_of_frame(frame: pd.DataFrame) -> list[ListedEdge]:
    rows = [(f"row {label}", list(map(_as_text, cells))) for label, *cells in frame.itertuples(name=None)]
    return _edges([("the header", list(map(str, frame.columns))), *rows])


def direction_of(attributes: Mapping[str, Any]) -> str:
    """Return what an edge's attributes `direction` and `directed` say, or "" if they say nothing."""
    direction, directed = (key(_as_text(attributes.get(name))) for name in ("direction", "directed"))
    if direction and direction not in _DIRECTIONS:
        raise InputError(
            f"the direction {direction[:40]!r} is none of {', '.join(_DIRECTIONS)}; correct it or, if that column "
            "means something else, rename the column"
        )
    if not directed:
        return direction
    if directed not in _TRUTHS:
        raise InputError(unknown("value of 'directed'", directed[:40], ["true", "false"]))
    if _TRUTHS[directed] or direction in UNSETTLED:
        return direction
    return "undirected"


def _lines(data: bytes) -> list[tuple[int, list[str]]]:
    """Cut a file into cells. If it starts as our own files do, take commas, since odd names mislead a guess."""
    if not data.removeprefix(codecs.BOM_UTF8).startswith((b"from,to,", b"from,to\r\n", b"from,to\n")):
        return _lines_by_guessing(data)
    try:
        reader = csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), skipinitialspace=True, strict=True)
        return [(reader.line_num, cells) for cells in reader]
    except (UnicodeError, csv.Error):
        return _lines_by_guessing(data)


def _lines_by_guessing(data: bytes) -> list[tuple[int, list[str]]]:
    return [(line, cells) for line, *cells in read_text(data).frame.itertuples(name=None)]


def _edges(rows: _Rows) -> list[ListedEdge]:
    filled = [(place, cells) for place, cells in rows if any(map(str.strip, cells))]
    for position, (_, cells) in enumerate(filled):
        headings = [key(cell) for cell in cells]
        for ends in _HEADERS:
            if set(ends) <= set(headings):
                below = filled[position + 1 :]
                return [_edge(place, dict(zip(headings, row, strict=False)), ends) for place, row in below]
    raise InputError("an edge list has the columns 'from' and 'to'; add that header")


def _edge(place: str, cells: Mapping[str, str], ends: tuple[str, str]) -> ListedEdge:
    cause, effect = (tidy(cells.get(end, "")) for end in ends)
    if not (cause and effect):
        raise InputError(f"{place} lacks one end of its edge; complete or remove it")
    with concerning(place):
        return ListedEdge(cause, effect, direction_of(cells))


def _as_text(cell: Any) -> str:
    return "" if pd.isna(cell) is True else str(cell)


def _unguarded(name: str) -> str:
    return name[1:] if name.startswith("'") and name[1:].startswith(FORMULA_STARTS) else name
