"""Searches the XML of an .xlsx sheet for what the libraries that read its values do not report."""

import re
from collections.abc import Iterable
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
_FILLED_CELL = rb'<~c r="([A-Z]+[0-9]+)"[^>/]*>'
_SHARED_STRING = rb't="s"[^>]*>\s*<~v>([0-9]+)'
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


def is_plain(xml: bytes, styles: Styles, string_lengths: list[int]) -> bool:
    """Say whether a sheet is a compact block of cells, without percentages or dates that may be impossible."""
    if 0 in styles.percent + styles.time or _pattern(_UNPLACED_CELL, xml).search(xml):
        return False
    if styles.percent and _pattern(_with_style(styles.percent) + rb"[^>/]*>", xml).search(xml):
        return False
    if styles.time and _pattern(_with_style(styles.time) + _DOUBTFUL_TIME, xml).search(xml):
        return False
    rows = columns = text_size = 0
    for start in range(0, len(xml), _BLOCK):
        end = start + _BLOCK + _LONGEST_TAG
        if names := _pattern(_FILLED_CELL, xml).findall(xml, start, end):
            places = pa.array(names, pa.string())
            letters = pc.unique(pc.ascii_rtrim(places, "0123456789")).to_pylist()
            rows = max(rows, pc.max(pc.ascii_ltrim(places, "".join(set("".join(letters)))).cast("int64")).as_py())
            columns = max(columns, max(map(_column, letters)) + 1)
        if string_lengths:
            used = map(int, _pattern(_SHARED_STRING, xml).findall(xml, start, end))
            text_size += sum(map(string_lengths.__getitem__, used))
        is_sparse = rows * columns > len(xml) // _BYTES_PER_CELL + MAX_PADDING
        if is_sparse or columns > MAX_COLUMNS or text_size > MAX_FILE_BYTES:
            return False
    return True


def merges(xml: bytes) -> list[Merge]:
    found = _pattern(_MERGE, xml).findall(xml, max(xml.rfind(b"sheetData"), 0))
    return [
        Merge(int(top), _column(left.decode()), int(bottom), _column(right.decode()))
        for left, top, right, bottom in found
    ]


def problems(xml: bytes) -> set[str]:
    return {what for what, (hint, sign) in _PROBLEMS.items() if hint in xml and _pattern(sign, xml).search(xml)}


def _pattern(pattern: bytes, xml: bytes) -> re.Pattern[bytes]:
    root = re.search(rb"<(\w+:)?worksheet", xml[:1000])
    return re.compile(pattern.replace(b"~", (root and root[1]) or b""))


def _with_style(styles: Iterable[int]) -> bytes:
    return b""" s=["'](?:%s)["']""" % "|".join(map(str, styles)).encode()


def _column(letters: str) -> int:
    """Number a column from 0, given its letters."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1
