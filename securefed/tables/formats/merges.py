"""Gives a sheet's merged cells their meaning. The file stores a value only in the first of them."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from securefed.errors import InputError
from securefed.tables.formats.grid import Grid, Merge
from securefed.tables.spelling import as_written, is_blank, is_label, is_number

_SUMMARY = re.compile(r"\b((sub)?totals?|sum|mean|average|median)\b", re.IGNORECASE)


def filled_down(grid: Grid, is_private: bool) -> Grid:
    """Give a value that is merged down to each row that it covers, and forget the merges that hold no value.

    A row that has nothing of its own is not in the frame, so a patient who takes two rows of the sheet counts once.
    """
    if not grid.merges:
        return grid
    cells, numbers = grid.frame.to_numpy(object, copy=True), grid.frame.index.to_numpy()
    merges, covered = [], 0
    for merge in sorted(grid.merges):
        first, end = np.searchsorted(numbers, [merge.top, merge.bottom + 1])
        block = cells[first:end, merge.left : merge.right + 1]
        if not block.size or numbers[first] != merge.top or is_blank(value := block[0, 0]):
            continue
        covered += block.size
        if covered > 2 * cells.size:
            raise InputError("the workbook is damaged (its merged cells overlap); save it again, or save it as CSV")
        is_empty = block == ""
        if not is_private and not (is_empty | (block == value)).all():
            raise _ambiguous(merge, "hide other values than the one that they show")
        # Assigning an array keeps a `Percentage`, which NumPy would otherwise make a plain float.
        block[is_empty[:, 0], 0] = block[:1, 0]
        merges.append(merge)
    return replace(grid, frame=pd.DataFrame(cells, grid.frame.index, dtype=object), merges=merges)


def without_merges_across(grid: Grid, header_row: int, is_named: Callable[[str], bool], is_private: bool) -> Grid:
    """Leave out the notes that are merged across a table, and refuse a value that could belong to several columns.

    Args:
        grid: The rows below the header, under their columns' names.
        is_private: For differential privacy. Such a value is then missing, and each row is judged by itself.
    """
    if not grid.merges:
        return grid
    cells, numbers = grid.frame.to_numpy(object, copy=True), grid.frame.index.to_numpy()
    names = grid.frame.columns.tolist()
    emptied = []
    for merge in grid.merges:
        first, end = np.searchsorted(numbers, [merge.top, merge.bottom + 1])
        columns = slice(merge.left, merge.right + 1)
        if merge.top <= header_row <= merge.bottom and not is_private:
            _check_heading(merge, cells[:, columns], names[merge.left], is_named, reaches_rows=first < end)
        if first == end or merge.top <= header_row or not any(map(str.strip, names[columns][1:])):
            continue
        value = cells[first, merge.left]
        if isinstance(value, str) and not is_label(value) and not is_number(value):  # missing in each of the columns
            continue
        if not is_private and merge.left and _are_remarks(cells[:, columns], names[columns], is_named):
            continue
        if is_private or _is_note(merge, cells[first:end]):
            cells[first:end, columns] = ""
            emptied.append(merge)
        elif not _labels_a_summary(merge, cells, first, names):
            raise _ambiguous(merge, "span several columns, so it is unclear which of them the value belongs to")
    warnings = list(grid.warnings)
    if emptied:
        others = f" and {len(emptied) - 1:,} more" if len(emptied) > 1 else ""
        warnings.append(f"the merged cells {emptied[0]}{others} span several columns, and were left out as notes")
    frame = pd.DataFrame(cells, grid.frame.index, grid.frame.columns, dtype=object)
    return replace(grid, frame=frame, warnings=warnings, merges=())


def _check_heading(merge: Merge, below: Any, name: str, is_named: Callable[[str], bool], reaches_rows: bool) -> None:
    if reaches_rows:
        raise _ambiguous(merge, "join the header to a row of data")
    if is_named(name) and (below[:, 1:] != "").any():
        raise _ambiguous(merge, f"give several columns the name {name!r}")


def _are_remarks(columns: Any, names: list[str], is_named: Callable[[str], bool]) -> bool:
    """Say whether these columns hold only text and nobody named them, so that a merge across them does no harm."""
    return not any(map(is_named, names)) and all(isinstance(cell, str) and not is_number(cell) for cell in columns.flat)


def _is_note(merge: Merge, rows: Any) -> bool:
    """Say whether the merged cells are no number, and are all that their rows hold."""
    beside = [*rows[:, : merge.left].flat, *rows[:, merge.right + 1 :].flat]
    return not is_number(rows[0, merge.left]) and all(map(is_blank, beside))


def _labels_a_summary(merge: Merge, cells: Any, row: int, names: list[str]) -> bool:
    """Say whether the merged cells start a row with a word such as "Total". `patients.py` then judges that row."""
    label = cells[row, merge.left]
    if not is_label(label) or any(map(str.strip, names[: merge.left])):
        return False
    if _SUMMARY.search(label):
        return True
    # In another language, it is a word that no patient has, with no patient below it.
    is_at_end = all(is_blank(cell) for cell in cells[row:, merge.left + 1])
    return is_at_end and not re.search("[0-9]", label) and label not in map(as_written, cells[:row, merge.left])


def _ambiguous(merge: Merge, problem: str) -> InputError:
    return InputError(f"the merged cells {merge} {problem}; unmerge them, and give each cell its own value")
