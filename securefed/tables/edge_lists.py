"""Reads a graph as a list of edges. An undirected edge stands in both directions."""

from pathlib import Path

from securefed.errors import InputError
from securefed.files import read_bytes
from securefed.names import key, tidy
from securefed.tables.text_files import read_text

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
"""A name that starts so is written after an apostrophe, which keeps a spreadsheet from running it."""

_HEADERS = [("from", "to"), ("source", "target"), ("cause", "effect"), ("parent", "child")]


def read_edges(path: Path) -> list[tuple[str, str]]:
    frame = read_text(read_bytes(path, 1 << 24)).frame
    rows = [(line, cells) for line, *cells in frame.itertuples(name=None) if any(map(str.strip, cells))]
    for position, (_, cells) in enumerate(rows):
        headings = [key(cell) for cell in cells]
        if ends := next((ends for ends in _HEADERS if set(ends) <= set(headings)), None):
            columns = [headings.index(end) for end in ends]
            return [_edge(line, row, columns) for line, row in rows[position + 1 :]]
    raise InputError("an edge list is a CSV file with the columns 'from' and 'to'; add that header")


def _edge(line: int, cells: list[str], columns: list[int]) -> tuple[str, str]:
    cause, effect = (tidy(cells[column]) for column in columns)
    if not (cause and effect):
        raise InputError(f"line {line} lacks one end of its edge; complete or remove it")
    return _unguarded(cause), _unguarded(effect)


def _unguarded(name: str) -> str:
    return name[1:] if name.startswith("'") and name[1:].startswith(FORMULA_STARTS) else name
