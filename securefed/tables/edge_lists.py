"""Reads a graph from a CSV file with one edge on each line. An undirected edge is listed in both directions."""

from pathlib import Path

from securefed.errors import InputError
from securefed.files import read_bytes
from securefed.names import key, tidy
from securefed.tables.formats.text_files import read_text

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
"""A spreadsheet might run a cell that starts with one of these, so such a name is saved after an apostrophe."""

_HEADERS = [("from", "to"), ("source", "target"), ("cause", "effect"), ("parent", "child")]


def read_edges(path: Path) -> list[tuple[str, str]]:
    """Return each edge as (cause, effect). Any lines above the header are skipped."""
    frame = read_text(read_bytes(path, 1 << 24)).frame
    rows = [(line, cells) for line, *cells in frame.itertuples(name=None) if any(map(str.strip, cells))]
    for position, (_, cells) in enumerate(rows):
        headings = [key(cell) for cell in cells]
        for header in _HEADERS:
            if set(header) <= set(headings):
                columns = [headings.index(heading) for heading in header]
                return [_edge(line, row, columns) for line, row in rows[position + 1 :]]
    raise InputError("an edge list is a CSV file with the columns 'from' and 'to'; add that header")


def _edge(line: int, cells: list[str], columns: list[int]) -> tuple[str, str]:
    cause, effect = (tidy(cells[column]) for column in columns)
    if not (cause and effect):
        raise InputError(f"line {line} lacks one end of its edge; complete or remove it")
    return _without_apostrophe(cause), _without_apostrophe(effect)


def _without_apostrophe(name: str) -> str:
    return name[1:] if name.startswith("'") and name[1:].startswith(FORMULA_STARTS) else name
