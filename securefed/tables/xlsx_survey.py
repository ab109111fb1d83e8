"""Searches the XML of an .xlsx sheet for what the libraries that read its values do not report."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from string import ascii_uppercase, digits
from typing import NamedTuple
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc

from securefed.files import MAX_FILE_BYTES
from securefed.tables.grid import MAX_COLUMNS, MAX_PADDING, Merge
from securefed.tables.sheets import ERRORS, HIDDEN_ROWS, UNSAVED_FORMULAS, is_percent_format, is_time_format

_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"} | {str(number): "h" for number in [*range(14, 23), 45, 46, 47]}
"""Excel's own formats for percentages and times, by their numbers. Here "h" stands for any date or time."""
_BLOCK = 2**22
_LONGEST_TAG = 200
_BYTES_PER_CELL = 8
"""A filled cell takes over 20 bytes of XML. calamine takes 32 bytes of memory for each cell, even an empty one."""

# In these patterns, <~ stands for the start of a tag, with whatever prefix the sheet gives its tags.
_FORMULA = rb"(?:<~f[^>]*/>|<~f[^>]*>[^<]*</~f>)"
_UNPLACED_CELL = rb'<~c(?! r="[A-Z]{1,3}[0-9]{1,7}")[\s>]'
_FILLED_CELL = rb'<~c r="([A-Z]{1,3}[0-9]{1,7})"[^>/]*>'
_SHARED_STRING = rb't="s"[^>]*>\s*<~v>([0-9]+)<'
_DOUBTFUL_TIME = rb"[^>]*>\s*" + _FORMULA + rb"?\s*<~v>(?![0-9]{1,5}(?:\.[0-9]*)?(?:[eE]-[0-9]+)?<|<)"
_MERGE = rb"""<~mergeCell\s+ref=["']\$?([A-Z]{1,3})\$?([0-9]{1,9}):\$?([A-Z]{1,3})\$?([0-9]{1,9})"""
_PROBLEMS = {
    HIDDEN_ROWS: (b"hidden=", rb'<~row [^>]*hidden="(1|true)"'),
    ERRORS: (b">#", rb't="e"[^>]*>' + _FORMULA + rb"?<~v>#(?!N/A|NULL)"),
    UNSAVED_FORMULAS: (b"f>", rb'<~c (?![^>]*t="str")[^>]*>' + _FORMULA + rb"(<~v ?/>|<~v></~v>)?</~c>"),
}
"""For each problem, some bytes that are quick to find and without which it is absent, and then its full pattern."""


class Styles(NamedTuple):
    """The numbers of the cell styles that show a percentage, and of those that show a date or a duration."""

    percent: list[int]
    time: list[int]


def styles(xml: bytes) -> Styles:
    if not xml:
        return Styles([], [])
    root = ElementTree.fromstring(xml)
    own = {shown.get("numFmtId"): shown.get("formatCode", "") for shown in root.iterfind("{*}numFmts/{*}numFmt")}
    numbers = [style.get("numFmtId", "0") for style in root.iterfind("{*}cellXfs/{*}xf")]
    codes = [own.get(number, _BUILT_IN_FORMATS.get(number, "")) for number in numbers]
    return Styles(
        percent=[style for style, code in enumerate(codes) if is_percent_format(code)],
        time=[style for style, code in enumerate(codes) if is_time_format(code)],
    )


def string_lengths(xml: bytes) -> list[int]:
    """Return roughly how long each of the workbook's shared strings is."""
    starts = [found.start() for found in re.finditer(rb"<(?:\w+:)?si[ />]", xml)]
    return [end - start for start, end in zip(starts, [*starts[1:], len(xml)], strict=False)]


class Extent(NamedTuple):
    """How far a sheet's filled cells reach."""

    rows: int
    columns: int
    widest_row: int


def extent(xml: bytes) -> Extent:
    """Find how far the cells reach, or stop at a cell that is past the limit on columns."""
    rows = columns = widest_row = 0
    for names in _in_blocks(_FILLED_CELL, xml):
        places = pa.array(names, pa.string())
        letters = pc.ascii_rtrim(places, digits)
        numbers = pc.ascii_ltrim(places, ascii_uppercase).cast("int64")
        rows = max(rows, pc.max(numbers).as_py())
        last = max(pc.unique(letters).to_pylist(), key=_column)
        if _column(last) >= columns:
            columns, widest_row = _column(last) + 1, numbers[pc.index(letters, last).as_py()].as_py()
        if columns > MAX_COLUMNS:
            break
    return Extent(rows, columns, widest_row)


def is_plain(xml: bytes, reach: Extent, styles: Styles, string_lengths: list[int]) -> bool:
    """Say whether a sheet is a compact block of cells, without percentages or dates that may be impossible."""
    if reach.columns > MAX_COLUMNS or reach.rows * reach.columns > len(xml) // _BYTES_PER_CELL + MAX_PADDING:
        return False
    if 0 in styles.percent + styles.time or _pattern(_UNPLACED_CELL, xml).search(xml):
        return False
    if styles.percent and _pattern(_with_style(styles.percent) + rb"[^>/]*>", xml).search(xml):
        return False
    if styles.time and _pattern(_with_style(styles.time) + _DOUBTFUL_TIME, xml).search(xml):
        return False
    # calamine copies a shared string for each cell that has it.
    if max(string_lengths, default=0) * reach.rows * reach.columns <= MAX_FILE_BYTES:
        return True
    used = chain.from_iterable(_in_blocks(_SHARED_STRING, xml))
    return sum(string_lengths[int(string)] for string in used) <= MAX_FILE_BYTES


def merges(xml: bytes) -> list[Merge]:
    found = _pattern(_MERGE, xml).findall(xml, max(xml.rfind(b"sheetData"), 0))
    return [
        Merge(int(top), _column(left.decode()), int(bottom), _column(right.decode()))
        for left, top, right, bottom in found
    ]


def problems(xml: bytes) -> set[str]:
    return {what for what, (hint, sign) in _PROBLEMS.items() if hint in xml and _pattern(sign, xml).search(xml)}


def _in_blocks(pattern: bytes, xml: bytes) -> Iterator[list[bytes]]:
    """Yield the matches a few at a time, to save memory. One at the edge of a block may come twice."""
    for start in range(0, len(xml), _BLOCK):
        if found := _pattern(pattern, xml).findall(xml, start, start + _BLOCK + _LONGEST_TAG):
            yield found


def _pattern(pattern: bytes, xml: bytes) -> re.Pattern[bytes]:
    root = re.search(rb"<(\w+:)?worksheet", xml[:1000])
    return re.compile(pattern.replace(b"~", (root and root[1]) or b""))


def _with_style(styles: Iterable[int]) -> bytes:
    return b""" s=["'](?:%s)["']""" % "|".join(map(str, styles)).encode()


def _column(letters: str) -> int:
    """Number a column from 0, given its letters."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1
