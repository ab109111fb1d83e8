"""Searches the XML of an .xlsx sheet for what the libraries that read its values do not report."""

import re
from collections.abc import Iterable
from functools import cache
from string import ascii_uppercase, digits
from typing import NamedTuple
from xml.etree import ElementTree

from securefed.files import MAX_FILE_BYTES
from securefed.tables.formats.grid import MAX_COLUMNS, MAX_PADDING, Merge, cell_name
from securefed.tables.formats.sheets import ERRORS, HIDDEN_ROWS, UNSAVED_FORMULAS, is_percent_format, is_time_format

_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"} | {str(number): "h" for number in [*range(14, 23), 45, 46, 47]}
"""Excel's own formats for percentages and times, by their numbers. Here "h" stands for any date or time."""
_STRETCH = 2**13
_BYTES_PER_CELL = 4
"""A filled cell takes over 20 bytes of XML. calamine takes 32 bytes of memory for each cell, even an empty one."""

# In these patterns, <~ stands for the start of a tag, with whatever prefix the sheet gives its tags.
_FORMULA = rb"(?:<~f[^>]*/>|<~f[^>]*>[^<]*</~f>)"
_HAS_CONTENT = rb"(?![^>]*(?:/>|>\s*</~c>))"
_FILLED_CELL = rb'<~c r="([A-Z]{1,3})([1-9][0-9]{0,6})"' + _HAS_CONTENT
_SHARED_STRING = rb't="s"[^>]*>\s*<~v>([0-9]+)<'
_DOUBTFUL_TIME = rb"[^>]*>\s*" + _FORMULA + rb"?\s*<~v>(?![0-9]{1,5}(?:\.[0-9]*)?(?:[eE]-[0-9]+)?<|<)"
_MERGE = rb"""<~mergeCell\s+ref=["']\$?([A-Z]{1,3})\$?([0-9]{1,9}):\$?([A-Z]{1,3})\$?([0-9]{1,9})"""
_PROBLEMS = {
    HIDDEN_ROWS: (b"hidden=", rb'<~row [^>]*hidden="(1|true)"'),
    ERRORS: (b"#", rb't="e"[^>]*>' + _FORMULA + rb"?<~v>#(?!N/A|NULL)"),
    UNSAVED_FORMULAS: (b"f[ >]", rb'<~c (?![^>]*t="str")[^>]*>' + _FORMULA + rb"(<~v ?/>|<~v></~v>)?</~c>"),
}
"""For each problem, a pattern that is quick to find and without which it is absent, and then the full one."""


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

    rows: int = 1
    """At least as many rows as there are, and at most twice as many."""
    columns: int = 1
    widest_row: int = 1
    is_known: bool = True
    """False if the search stopped at a cell that does not state its place, or is past the limit on columns."""


def extent(xml: bytes) -> Extent:
    """Search for a filled cell outside the extent so far, and widen that by the cells around it, until none is left."""
    reach, start = Extent(), 0
    while outside := _pattern(_cell_outside(reach), xml).search(xml, start):
        start = outside.start()
        if reach.columns > MAX_COLUMNS or not _pattern(_FILLED_CELL, xml).match(xml, start, start + _STRETCH):
            return reach._replace(is_known=False)
        places = [
            (letters.decode(), int(row))
            for letters, row in _pattern(_FILLED_CELL, xml).findall(xml, start, start + _STRETCH)
        ]
        reach = reach._replace(rows=max(reach.rows, 2 * max(row for _, row in places)))
        letters, row = max(places, key=lambda place: (len(place[0]), place[0]))
        if _column(letters) >= reach.columns:
            reach = reach._replace(columns=_column(letters) + 1, widest_row=row)
        start += 1
    return reach._replace(is_known=reach.columns <= MAX_COLUMNS)


def _cell_outside(reach: Extent) -> bytes:
    last_column = cell_name(0, reach.columns - 1).removesuffix("0")
    inside = _up_to(last_column, ascii_uppercase) + _up_to(str(reach.rows), digits)
    return rf'<~c(?! r="{inside}")(?=[\s>])'.encode() + _HAS_CONTENT


def _up_to(last: str, symbols: str) -> str:
    """Return a regular expression for the numbers, or the columns' letters, up to the `last`."""
    choices = [f"[{symbols}]{{1,{len(last) - 1}}}"] if len(last) > 1 else []
    for at, symbol in enumerate(last):
        if lower := symbols[: symbols.index(symbol)]:
            choices.append(f"{last[:at]}[{lower}][{symbols}]{{{len(last) - at - 1}}}")
    return f"(?:{'|'.join([*choices, last])})"


def is_plain(xml: bytes, reach: Extent, styles: Styles, string_lengths: list[int]) -> bool:
    """Say whether a sheet is a compact block of cells, without dates that may be impossible."""
    is_compact = reach.is_known and reach.rows * reach.columns <= len(xml) // _BYTES_PER_CELL + MAX_PADDING
    if not is_compact or 0 in styles.percent + styles.time:  # a cell of style 0 need not say so
        return False
    if styles.time and _pattern(_with_style(styles.time) + _DOUBTFUL_TIME, xml).search(xml):
        return False
    # calamine copies a shared string for each cell that has it.
    if max(string_lengths, default=0) * reach.rows * reach.columns <= MAX_FILE_BYTES:
        return True
    used = _pattern(_SHARED_STRING, xml).finditer(xml)
    return sum(string_lengths[int(string[1])] for string in used) <= MAX_FILE_BYTES


def percent_cells(xml: bytes, styles: Styles) -> list[tuple[int, int]]:
    """List the row and the column, both from 0, of each filled cell of a plain sheet that has a percent format."""
    if not styles.percent:
        return []
    places = _pattern(_FILLED_CELL + b"[^>]*?" + _with_style(styles.percent), xml).findall(xml)
    return [(int(row) - 1, _column(letters.decode())) for letters, row in places]


def merges(xml: bytes) -> list[Merge]:
    found = _pattern(_MERGE, xml).findall(xml, max(xml.rfind(b"sheetData"), 0))
    return [
        Merge(int(top), _column(left.decode()), int(bottom), _column(right.decode()))
        for left, top, right, bottom in found
    ]


def problems(xml: bytes) -> set[str]:
    return {
        what for what, (hint, sign) in _PROBLEMS.items() if re.search(hint, xml) and _pattern(sign, xml).search(xml)
    }


def _pattern(pattern: bytes, xml: bytes) -> re.Pattern[bytes]:
    root = re.search(rb"<(\w+:)?worksheet", xml[:1000])
    return re.compile(pattern.replace(b"~", (root and root[1]) or b""))


def _with_style(styles: Iterable[int]) -> bytes:
    return b""" s=["'](?:%s)["']""" % "|".join(map(str, styles)).encode()


@cache
def _column(letters: str) -> int:
    """Number a column from 0, given its letters."""
    return sum((ord(letter) - ord("A") + 1) * 26**power for power, letter in enumerate(reversed(letters))) - 1
