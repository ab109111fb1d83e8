"""A baseline table."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import msgspec
import pandas as pd

from securefed.results.remarks import Remark
from securefed.results.result import Result, StoredResult
from securefed.results.sections import TableSection
from securefed.tables.coverage import Coverage

EVERYONE, MISSING = "all", "(missing)"


class Cell(msgspec.Struct, frozen=True, omit_defaults=True):
    """One cell of the table: for one arm, the count of a level or of missing values, or the mean of a number.

    A value that is hidden is None, and `hidden_as` has the text that stands in for a hidden count.
    """

    variable: str
    level: str | None
    arm: str
    count: int | None
    percent: float | None = None
    """The count as a percentage of all the arm's rows, including those with a missing value."""
    mean: float | None = None
    std: float | None = None
    hidden_as: str = ""
    count_noise: float | None = None
    mean_noise: float | None = None
    std_noise: float | None = None
    """Under privacy, the standard deviations of the noise in the count, the mean and `std`."""
    median: float | None = None
    q1: float | None = None
    q3: float | None = None
    """The median and the lower and upper quartile. They are not known under privacy."""
    std_difference: float | None = None
    """The standardised difference of this mean or share from the first arm's."""


@dataclass(frozen=True)
class Described:
    """What the exact steps or the private steps found. It becomes a `Baseline`."""

    arms: dict[str, int]
    cells: list[Cell]
    remarks: list[Remark]


def arm_name(coverage: Coverage, by: str, arm: int) -> str:
    """Name an arm by its level. A level that is called "all" gets the column's name too, to tell it from everyone."""
    name = coverage.level_name(by, arm)
    return f"{by} = {name}" if name == EVERYONE else name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Baseline(Result):
    """A baseline table: counts, means, quartiles and missing values, for each arm and for everyone."""

    kind = "baseline"

    by: str | None
    arms: dict[str, int]
    """The number of patients in each arm. The last entry is "all", for everyone."""
    cells: list[Cell]

    @property
    def title(self) -> str:
        return "Baseline table"

    @property
    def headings(self) -> list[str]:
        heading = self.title + (f", by {self.by}" if self.by else "") + self._among
        return [heading, f"{heading}, of {', '.join(name for name in self.variables if name != self.by)}"]

    @property
    def patients_by_arm(self) -> list[tuple[str, int]]:
        *arms, _ = self.arms.items()
        return [(self._arm_in_words(arm), patients) for arm, patients in arms]

    def _arm_in_words(self, arm: str) -> str:
        return f"{self.by} = {arm}"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each variable, level and arm, with the fields of `Cell`. What is hidden is NaN."""
        frame = pd.DataFrame(list(map(msgspec.structs.astuple, self.cells)), columns=Cell.__struct_fields__)
        noises = ["count_noise", "mean_noise", "std_noise"]
        not_private = ["median", "q1", "q3", "std_difference"]
        frame = frame.astype(dict.fromkeys(("count", "percent", "mean", "std", *noises, *not_private), float))
        return frame.drop(columns=not_private if self.disclosure.privacy else noises)

    def __repr__(self) -> str:
        return f"<Baseline table: {self.subtitle}>"

    def _own_sections(self) -> tuple[TableSection]:
        *arms, _ = self.arms
        names = [*map(self._arm_in_words, arms), EVERYONE]
        headings = [f"{name} (n = {rows:,})" for name, rows in zip(names, self.arms.values(), strict=True)]
        note = "Percentages are of the n in the heading, which includes patients with a missing value."
        has_differences = any(cell.std_difference is not None for cell in self.cells)
        if has_differences:
            headings.append("standardised difference")
            note += f" A standardised difference compares {', '.join(names[1:-1])} with {names[0]}."

        lines: list[list[Any]] = []
        for variable, of_variable in groupby(self.cells, lambda cell: cell.variable):
            first_line = len(lines)
            for level, of_level in groupby(of_variable, lambda cell: cell.level):
                cells = list(of_level)
                lines.append(["", "mean (SD)" if level is None else level, *map(_shown, cells)])
                if has_differences:
                    lines[-1].append(_differences(cells))
                if any(cell.median is not None for cell in cells):
                    line = ["", "median (quartiles)", *map(_quartiles, cells)]
                    lines.append([*line, ""] if has_differences else line)
            lines[first_line][0] = variable
        if any(cell.hidden_as for cell in self.cells):
            note += " Small counts are hidden, and so are others from which they could be worked out."
        if self.disclosure.privacy:
            note += (
                " Every number has noise, so the cells need not add up. ± gives the noise's standard deviation, and is "
                "not the sampling error. It is wider where values were past their bounds."
            )
        return (TableSection(["variable", "", *headings], lines, note),)

    def _stored(self, **common: Any) -> StoredBaseline:
        return StoredBaseline(self.by, self.arms, self.cells, **common)


class StoredBaseline(StoredResult, tag=Baseline.kind):
    by: str | None
    arms: dict[str, int]
    cells: list[Cell]

    def to_result(self) -> Baseline:
        return Baseline(**self.common_fields(), by=self.by, arms=self.arms, cells=self.cells)


def _shown(cell: Cell) -> str:
    if cell.count_noise is not None:
        return _shown_with_noise(cell)
    if cell.level is None:
        if cell.mean is None:
            return "hidden"
        if not cell.std:
            return f"{cell.mean:g} (0)"
        digits = _decimals(cell.std)
        return f"{cell.mean:,.{digits}f} ({cell.std:,.{digits}f})"
    return cell.hidden_as or f"{cell.count:,} ({cell.percent:.1f}%)"


def _decimals(spread: float) -> int:
    """Return how many decimals give a spread three digits."""
    return max(2 - math.floor(math.log10(spread)), 0)


def _quartiles(cell: Cell) -> str:
    if cell.median is None or cell.q1 is None or cell.q3 is None or not cell.std:
        return "hidden"
    digits = _decimals(min(cell.std, cell.q3 - cell.q1) or cell.std)
    median, low, high = (f"{round(value, digits):,.15g}" for value in (cell.median, cell.q1, cell.q3))
    return f"{median} ({low} to {high})"


def _differences(cells: list[Cell]) -> str:
    return "; ".join(f"{cell.std_difference:z.2f}" for cell in cells if cell.std_difference is not None)


def _shown_with_noise(cell: Cell) -> str:
    if cell.level is not None:
        count = f"{cell.count:,} ± {cell.count_noise:,.0f}"
        return count if cell.percent is None else f"{count} ({cell.percent:.1f}%)"
    if cell.mean is None or not cell.mean_noise:
        return "lost in the noise"
    spread = "SD lost in the noise" if cell.std is None else _give_or_take(cell.std, cell.std_noise)
    return f"{_give_or_take(cell.mean, cell.mean_noise)} ({spread})"


def _give_or_take(value: float, noise: float | None) -> str:
    if not noise:
        return f"{value:.3g}"
    digits = min(max(1 - math.floor(math.log10(noise)), 0), 12)
    return f"{value:,.{digits}f} ± {noise:,.{digits}f}"
