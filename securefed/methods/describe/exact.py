"""A baseline table from exact or blurred totals: its counts, and the means and quartiles that the rules allow."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from securefed.analysis.screening.needs import Needs
from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.disclosure.rule import Moment
from securefed.disclosure.small_counts import whole_numbers
from securefed.disclosure.subgroups import Split
from securefed.methods import meaning
from securefed.methods.describe import wording
from securefed.methods.describe.differences import with_differences
from securefed.methods.describe.hiding import Counts, hidden_rows, stand_ins
from securefed.methods.describe.quartiles import Summary, quartiles
from securefed.methods.describe.result import EVERYONE, MISSING, Cell, Described, arm_name
from securefed.methods.describe.statistics import BaselineBins, BaselineCounts, BaselineMeans
from securefed.results.remarks import Remark
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.tensor_cells import cells

Means = dict[tuple[str, int | None], tuple[float, float]]
"""The mean and standard deviation, by column and arm. The arm None stands for everyone."""


def describe(session: Session, by: str | None) -> Described:
    _screen(session, by)
    profile = session.profile
    names = [name for name in session.variables if name != by]
    is_measured = {
        name: profile.coverage.schema.of(name).kind == "number" and not profile.is_binary(name) for name in names
    }

    asked = BaselineCounts(by, with_levels=[name for name in names if not is_measured[name]])
    objection = session.objection(asked, is_strict=True)
    if objection:
        raise objection
    counts = session.sum(asked).value
    asked_means, remarks = _allowed_means(session, by, [name for name in names if is_measured[name]])
    means, blur_in_standard_errors = _sum_means(session, asked_means)
    if session.study.is_blurred:
        remarks.append(wording.blurred_means(blur_in_standard_errors))
        if counts["blurred sizes"]:
            remarks.append(wording.BLURRED_SIZES)

    layout = _Layout(session, by, counts["sizes"])
    table: list[Cell] = []
    for name, sums in zip(names, counts["columns"], strict=True):
        table += layout.cells(name, sums, means if is_measured[name] else None)
    table, of_quartiles = _with_quartiles(session, asked_means, layout, table)
    return Described(
        layout.rows_by_arm, with_differences(table, layout.rows_by_arm) if by else table, [*remarks, *of_quartiles]
    )


def _with_quartiles(
    session: Session, means: BaselineMeans, layout: "_Layout", table: list[Cell]
) -> tuple[list[Cell], list[Remark]]:
    """Add the quartiles to the cells of the columns that have a mean in every arm, where there are enough people."""
    columns = means.by_arm if means.by else means.overall
    summaries = {
        (cell.variable, layout.level_of_arm[cell.arm]): Summary(cell.count, cell.mean, cell.std)
        for cell in table
        if cell.variable in columns and cell.mean is not None and cell.std and cell.count
        if cell.count >= 2 * session.study.rules.min_differing
    }
    if not summaries:
        return table, []
    if not session.allows(BaselineBins):
        return table, [wording.NO_QUARTILES]
    found = quartiles(session, means.by, summaries)
    filled = []
    for cell in table:
        own = found.get((cell.variable, layout.level_of_arm[cell.arm])) if cell.level is None else None
        filled.append(cell if own is None else replace(cell, q1=own.item(0), median=own.item(1), q3=own.item(2)))
    return filled, [] if session.shows_everything else [wording.ROUGH_QUARTILES]


def _screen(session: Session, by: str | None) -> None:
    coverage = session.coverage
    check_contributors(session.study, coverage.contributors(cells(len(coverage.variables), 1)), coverage.names)
    numbers = [name for name in session.variables if coverage.schema.of(name).kind == "number"]
    session.screen(
        Needs(
            [BaselineCounts, BaselineMeans],
            moments=[Moment(2)],
            split=Split((), by) if by else None,
            ranges={name: partial(meaning.check_has_arms, name) if name == by else None for name in numbers},
            complete_in=(by,) if by else (),
        )
    )


def _allowed_means(session: Session, by: str | None, names: list[str]) -> tuple[BaselineMeans, list[Remark]]:
    """Ask for each column's means by arm if the rules allow it, or else for its mean over everyone, or for none."""
    asked, remarks = BaselineMeans(by, by_arm=[], overall=[]), []
    for name in names:
        over_everyone = BaselineMeans(by, by_arm=[], overall=[name])
        against_any_mean = session.objection(over_everyone, is_strict=True)
        if against_any_mean and against_any_mean.code == "extreme-value":
            # A caller who holds all the tables, and asks for exact totals, gets this mean with a warning.
            against_any_mean = session.objection(over_everyone)
        if against_any_mean:
            remarks.append(wording.hidden_mean(name, against_any_mean))
        elif by is None:
            asked.overall.append(name)
        elif against_arms := session.objection(BaselineMeans(by, by_arm=[name], overall=[]), is_strict=True):
            asked.overall.append(name)
            remarks.append(wording.hidden_means_of_arms(name, against_arms))
        else:
            asked.by_arm.append(name)
    return asked, remarks


def _sum_means(session: Session, asked: BaselineMeans) -> tuple[Means, float]:
    """Return the means, and how far blurring typically moves one, in standard errors."""
    if not asked.columns():
        return {}, 0.0
    exact = session.sum(asked).exact
    totals: dict[tuple[str, int | None], Any] = {}
    for name, by_arm in zip(asked.columns(), [*exact["by arm"], *exact["overall"]], strict=True):
        totals[name, None] = by_arm.sum(axis=0)
        if name in asked.by_arm:
            totals |= {(name, arm): sums for arm, sums in enumerate(by_arm) if sums[0]}
    means, blur_variances = {}, []
    for column_and_arm, (people, total, squares, blur) in totals.items():
        scatter = max(squares - total**2 / people, 0)
        means[column_and_arm] = float(total / people), math.sqrt(scatter / max(people - 1, 1))
        blur_variances.append(float(blur / scatter) if scatter else 0.0)
    return means, math.sqrt(np.mean(blur_variances))


class _Layout:
    """Turns each column's totals into the table's cells. Each line has a cell for each arm, and one for everyone."""

    def __init__(self, session: Session, by: str | None, sizes: Matrix) -> None:
        profile = session.profile
        self._coverage, self._by, self._least = profile.coverage, by, profile.study.rules.min_differing
        self._arms = [0]  # without `by`, everyone is in one arm
        if by:
            self._arms = [arm for arm, sites in enumerate(profile.site_counts.having_stratum) if sites]
        self._sizes = whole_numbers(sizes[self._arms], profile.patients)
        self.rows_by_arm: dict[str, int] = {}
        self.level_of_arm: dict[str, int | None] = {EVERYONE: None}
        if by:
            names = [arm_name(self._coverage, by, arm) for arm in self._arms]
            self.rows_by_arm = dict(zip(names, self._sizes.tolist(), strict=True))
            self.level_of_arm |= dict(zip(names, self._arms, strict=True))
        self.rows_by_arm[EVERYONE] = profile.patients

    def cells(self, name: str, sums: dict[str, Any], means: Means | None) -> Iterator[Cell]:
        """Yield one column's cells: its means or, if `means` is None, its levels; and then any missing values."""
        missing = np.minimum(
            whole_numbers(sums["missing by arm"][self._arms], max(round(sums["missing"]), 0)), self._sizes
        )
        present = self._sizes - missing
        if means is None:
            yield from self._levels(name, sums, present)
        else:
            arms = [*self._arms, None] if self._by else [None]
            for cell, arm in zip(self._line(name, None, present), arms, strict=True):
                mean, std = means.get((name, arm), (None, None))
                yield replace(cell, mean=mean, std=std)
        if missing.any():
            yield from self._line(name, MISSING, missing)

    def _levels(self, name: str, sums: dict[str, Any], present: Counts) -> Iterator[Cell]:
        coverage, occurs = self._coverage, sums["occurs"] > 0
        counts = np.zeros((len(occurs), len(self._arms)), np.int64)
        if occurs.any():
            noisy = sums["levels"][occurs][:, self._arms]
            counts[occurs] = np.column_stack([whole_numbers(*arm) for arm in zip(noisy.T, present, strict=True)])
        is_small = counts < self._least
        if not coverage.study.is_blurred:
            is_small &= counts > 0  # an exact 0 reveals no one, but a blurred 0 may stand for a few people
        # A level is hidden in every arm if it is small in one, because a table without arms would give its total.
        secret = occurs & (is_small.any(axis=1) | (sums["sites"] < coverage.fewest_sites))
        hidden = hidden_rows(counts, secret, self._least)
        labels = [stand_ins(of_arm, secret, hidden, self._least) for of_arm in counts.T]
        if self._by:
            labels.append(["hidden"] * len(hidden))
        for level, by_arm in enumerate(counts):
            for cell, label in zip(self._line(name, coverage.level_name(name, level), by_arm), labels, strict=True):
                yield replace(cell, count=None, percent=None, hidden_as=label[level]) if hidden[level] else cell

    def _line(self, name: str, level: str | None, by_arm: Counts) -> Iterator[Cell]:
        counts = by_arm.tolist()
        if self._by:
            counts.append(int(by_arm.sum()))
        for (arm, size), count in zip(self.rows_by_arm.items(), counts, strict=True):
            yield Cell(name, level, arm, count, 100 * count / max(size, 1))
