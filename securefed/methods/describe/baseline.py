"""`fed_describe`: one sum of counts, and one of the means that those allow."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from securefed.advice import option, setting
from securefed.analysis.cells import cells
from securefed.analysis.opening import Wanted, session_on
from securefed.analysis.session import Session
from securefed.backends import Backend
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.methods.describe.hiding import hidden_rows, stand_ins
from securefed.methods.describe.result import EVERYONE, MISSING, Baseline, Cell
from securefed.methods.describe.statistics import BaselineCounts, BaselineMeans
from securefed.names import find, listed

STATISTICS = (BaselineCounts, BaselineMeans)

Means = Mapping[tuple[str, int | None], tuple[float, float]]
"""The mean and standard deviation, by column and arm. The arm None is everyone."""


def fed_describe(sites: Any, by: str | None = None, backend: str | Backend | None = None, **options: Any) -> Baseline:
    """Make a baseline table: each column's counts or its mean and standard deviation, and its gaps.

    A count under the study's `min_differing` is hidden, along with whatever would give it away.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        by: The column whose levels are the arms.
        backend: "shamir" by default. A connection's study has its own.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/api.md.
    """
    if not isinstance(by, str | None):
        raise InputError(option("by") + f" takes the name of one column, not {by!r}")
    named = [by] if by else []
    if options.get("columns") is not None:
        options = options | {"columns": list(dict.fromkeys([*listed(options["columns"]), *named]))}
    with session_on(sites, STATISTICS, backend, options, Wanted(named, in_given_order=True)) as session:
        keywords = "".join(f", {name}={value!r:.500}" for name, value in ({"by": by} | options).items())
        session.command = f"securefed.fed_describe(sites{keywords})"
        table = _Table(session, by and session.variables[find(by, session.variables)])
        cells = list(table.cells(table.sum_means()))
        return Baseline(
            method="describe", by=table.by, arms=table.sizes, cells=cells, **session.facts(table.sizes[EVERYONE])
        )


class _Table:
    def __init__(self, session: Session, by: str | None) -> None:
        self._session, self.by, self._least = session, by, session.study.rules.min_differing
        coverage = session.coverage
        holders = coverage.contributors(cells(len(coverage.variables), 1))
        policy.check_contributors(session.study, holders, coverage.names)
        if not coverage.is_complete:
            session.caveats.append("Sites hold different columns, so a count of gaps can be a site's row count.")
        sums = session.open_with(BaselineCounts(by)).value
        session.caveats.append("The coordinator saw every count of this table, also those that are hidden.")
        session.note_flow(
            int(sums["rows"].sum()), *(int(sums[name]) for name in ("dropped", "withheld", "sitting out"))
        )
        self._columns = dict(zip(coverage.variables, sums["columns"], strict=True))
        self._arms = np.flatnonzero(sums["rows"]).tolist()
        self._names = [coverage.level_name(by, arm) for arm in self._arms] if by else []
        self._rows = sums["rows"][self._arms].astype(int)
        if by:
            self._check_arms(by, self._columns.pop(by))
        self._names = [f"{by} = {name}" if name == EVERYONE else name for name in self._names]
        self.sizes = dict(zip(self._names, self._rows.tolist(), strict=False)) | {EVERYONE: int(self._rows.sum())}

    def sum_means(self) -> Means:
        """A mean over everyone is that of its arms, unless some of them are too small to be summed by themselves."""
        wanted, fewest = list[tuple[str, list[int]]](), self._session.study.min_contributors
        for name, counts in self._columns.items():
            if counts["not binary"]:
                arms = [arm for arm in self._arms if counts["present"][arm]]
                is_enough = (counts["differing"] >= max(self._least, 1)) & (counts["sites"] >= fewest)
                if is_enough[arms].all():
                    wanted += [(name, [arm]) for arm in arms]
                elif counts["differing"].sum() >= max(self._least, 1) and counts["sites"].max() >= fewest:
                    wanted.append((name, arms))
        exact = self._session.open_with(BaselineMeans(self.by, wanted)).exact if wanted else []
        totals: dict[tuple[str, int | None], Any] = {}
        for (name, arms), (total, squares) in zip(wanted, exact, strict=True):
            own = np.array([int(self._columns[name]["present"][arms].sum()), total, squares], object)
            for arm in (None, *(arms if len(arms) == 1 else ())):
                totals[name, arm] = totals.get((name, arm), 0) + own
        return {
            cell: (float(total / count), math.sqrt(max(squares - total**2 / count, 0) / (count - 1)))
            for cell, (count, total, squares) in totals.items()
        }

    def cells(self, means: Means) -> Iterator[Cell]:
        coverage = self._session.coverage
        for name, sums in self._columns.items():
            is_number = bool(sums["not binary"])
            levels = (
                [None] if is_number else [coverage.level_name(name, at) for at in range(coverage.level_count(name))]
            )
            counts = np.vstack([sums["present"] if is_number else sums["levels"].T, sums["missing"]])[
                :, self._arms
            ].astype(int)
            hidden = hidden_rows(counts, self._least)
            if not is_number and 0 < sums["sites"].max() < self._session.study.min_contributors:
                hidden[:] = True
            counts = np.column_stack([counts, counts.sum(axis=1)] if self.by else [counts])
            shown = [stand_ins(column, hidden, self._least) for column in counts.T]
            if self.by:
                shown[-1] = ["hidden"] * len(hidden)
            for row, level in enumerate([*levels, MISSING]):
                if level == MISSING and not counts[row].any():
                    continue
                for place, (arm, size) in enumerate(self.sizes.items()):
                    count = None if hidden[row] else int(counts[row, place])
                    mean = means.get((name, None if arm == EVERYONE else self._arms[place])) if level is None else None
                    # All the digits of a mean would give its denominator away.
                    mean = (mean and hidden[row] and tuple(float(f"{number:.3g}") for number in mean)) or mean
                    percent = None if count is None else 100 * count / size
                    yield Cell(
                        name, level, arm, count, percent, *(mean or (None, None)), shown[place][row] * bool(hidden[row])
                    )

    def _check_arms(self, by: str, counts: dict[str, Any]) -> None:
        if counts["not binary"]:
            raise InputError(
                f"{by!r} has other values than 0 and 1. Arms need levels: name it in " + option("categorical")
            )
        if small := [name for name, rows in zip(self._names, self._rows, strict=True) if rows < self._least]:
            raise InputError(
                f"rule of rare values: fewer than {self._least} people are in the arm {quoted(small)} of {by!r}; merge it "
                "with another, or lower " + setting("min_differing"),
                "rare-values",
            )
        fewest = min(self._session.study.min_contributors, len(self._session.study.sites) - 1)
        if thin := [
            name for name, sites in zip(self._names, counts["sites"][self._arms], strict=True) if sites < fewest
        ]:
            raise InputError(
                f"rule of contributors per cell: the arm {quoted(thin)} of {by!r} is at fewer than {fewest} sites, so the "
                "table would describe those sites; merge it with another, or lower " + setting("min_contributors"),
                "few-varying",
            )
