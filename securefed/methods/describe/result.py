"""A baseline table."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import pandas as pd

from securefed.results.result import Result, StoredResult
from securefed.results.sections import TableSection

EVERYONE, MISSING = "all", "(missing)"


class Cell(msgspec.Struct, frozen=True, omit_defaults=True):
    """One arm's count of a level or of gaps, or its mean of a number. What is hidden is None."""

    variable: str
    level: str | None
    arm: str
    count: int | None
    percent: float | None = None
    """Of all the arm's rows, with or without a gap."""
    mean: float | None = None
    std: float | None = None
    hidden_as: str = ""
    count_noise: float | None = None
    mean_noise: float | None = None
    std_noise: float | None = None
    """Under privacy, the standard deviations of the noise in the count, the mean and `std`."""


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Baseline(Result):
    """Counts, means and gaps, by arm and over everyone."""

    kind = "baseline"

    by: str | None
    arms: dict[str, int]
    """Each arm's rows. The last is "all"."""
    cells: list[Cell]

    @property
    def title(self) -> str:
        return "Baseline table"

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each variable, level and arm: count, percent, mean and std, with NaN for what is hidden."""
        frame = pd.DataFrame(list(map(msgspec.structs.astuple, self.cells)), columns=Cell.__struct_fields__)
        noises = ["count_noise", "mean_noise", "std_noise"]
        frame = frame.astype(dict.fromkeys(("count", "percent", "mean", "std", *noises), float))
        return frame if self.disclosure.privacy else frame.drop(columns=noises)

    def __repr__(self) -> str:
        return f"<Baseline table: {self.subtitle}>"

    def _own_sections(self) -> tuple[TableSection]:
        lines: dict[tuple[str, str | None], list[Any]] = {}
        for cell in self.cells:
            is_first = not any(variable == cell.variable for variable, _ in lines)
            labels = [cell.variable if is_first else "", "mean (SD)" if cell.level is None else cell.level]
            lines.setdefault((cell.variable, cell.level), labels).append(_shown(cell))
        *arms, _ = self.arms
        names = [*(f"{self.by} = {arm}" for arm in arms), EVERYONE]
        headings = [f"{name} (n = {rows:,})" for name, rows in zip(names, self.arms.values(), strict=True)]
        note = "Percentages are of the n in the heading, which includes patients with a missing value."
        if any(cell.hidden_as for cell in self.cells):
            note += " Small counts are hidden, and so are others from which they could be worked out."
        if self.disclosure.privacy:
            note += (
                " Every number has noise, so the cells need not add up. ± gives the noise's standard deviation, and is "
                "not the sampling error."
            )
        return (TableSection(["variable", "", *headings], list(lines.values()), note),)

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
        if cell.mean is None or not cell.std:
            return "hidden" if cell.mean is None else f"{cell.mean:g} (0)"
        digits = max(2 - math.floor(math.log10(cell.std)), 0)
        return f"{cell.mean:,.{digits}f} ({cell.std:,.{digits}f})"
    return cell.hidden_as or f"{cell.count:,} ({cell.percent:.1f}%)"


def _shown_with_noise(cell: Cell) -> str:
    if cell.level is not None:
        return f"{cell.count:,} ± {cell.count_noise:,.0f}" + ("" if cell.percent is None else f" ({cell.percent:.1f}%)")
    if cell.mean is None or not cell.mean_noise:
        return "lost in the noise"
    spread = "SD lost in the noise" if cell.std is None else _give_or_take(cell.std, cell.std_noise)
    return f"{_give_or_take(cell.mean, cell.mean_noise)} ({spread})"


def _give_or_take(value: float, noise: float | None) -> str:
    if not noise:
        return f"{value:.3g}"
    digits = min(max(1 - math.floor(math.log10(noise)), 0), 12)
    return f"{value:,.{digits}f} ± {noise:,.{digits}f}"
