"""`fed_describe`: a sum of counts, and one of the means that the rules allow."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from msgspec.structs import replace

from securefed.analysis.column_selection import Wanted
from securefed.analysis.opening import is_private, session_on
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.session import Range, RangeChecks, Session
from securefed.array_types import Flags, Matrix
from securefed.backends import Backend
from securefed.disclosure.rule import Moment
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError, quoted
from securefed.methods.describe.hiding import Counts, hidden_rows, stand_ins
from securefed.methods.describe.private import describe_privately
from securefed.methods.describe.private_statistic import PrivateTallies
from securefed.methods.describe.result import EVERYONE, MISSING, Baseline, Cell
from securefed.methods.describe.statistics import BaselineCounts, BaselineMeans
from securefed.names import find, listed
from securefed.option_text import as_keywords, option
from securefed.privacy.guarantee import Privacy
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.tensor_cells import cells

STATISTICS = (BaselineCounts, BaselineMeans)

Means = Mapping[tuple[str, int | None], tuple[float, float]]
"""The mean and standard deviation, by column and arm. The arm None is everyone."""


def fed_describe(
    sites: Any,
    by: str | None = None,
    backend: str | Backend | None = None,
    *,
    privacy: Privacy | None = None,
    **options: Any,
) -> Baseline:
    """Make a baseline table: each column's counts or its mean and standard deviation, and its gaps.

    A level's count under the study's `min_differing` is hidden, along with whatever would give it away.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        by: The column whose levels are the arms.
        backend: "shamir" by default. A connection's study has its own.
        privacy: What it may spend under differential privacy. Nothing is then hidden, and every number has noise.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/reference/api.md.
    """
    if not isinstance(by, str | None):
        raise InputError(option("by") + f" takes the name of one column, not {by!r}")
    named = [by] if by else []
    if options.get("columns") is not None:
        options = options | {"columns": list(dict.fromkeys([*listed(options["columns"]), *named]))}
    statistics = (PrivateTallies,) if is_private(sites, privacy) else STATISTICS
    options = options if privacy is None else options | {"privacy": privacy}
    with session_on(sites, statistics, backend, options, Wanted(named, in_given_order=True)) as session:
        session.command = f"securefed.fed_describe(sites{as_keywords({'by': by} | options)})"
        by = by and session.variables[find(by, session.variables)]
        if by and (lacking := [site for site in session.study.site_names if by not in session.coverage.held_by(site)]):
            raise InputError(f"site {quoted(lacking)} lacks {by!r}, so its patients are in no arm; leave that site out")
        if isinstance(session, PrivateSession):
            return describe_privately(session, by or None, listed(options.get("columns") or ()))
        table = _Table(session, by or None)
        cells = list(table.cells(table.sum_means()))
        return Baseline(method="describe", by=table.by, arms=table.sizes, cells=cells, **session.facts())


class _Table:
    def __init__(self, session: Session, by: str | None) -> None:
        self._session, self.by, self._least = session, by, session.study.rules.min_differing
        coverage = session.coverage
        check_contributors(session.study, coverage.contributors(cells(len(coverage.variables), 1)), coverage.names)
        self._screen()
        names = [name for name in coverage.variables if name != by]
        self._numbers = [name for name in names if coverage.schema.of(name).kind == "number"]
        self._numbers = [name for name in self._numbers if not session.is_binary(name)]
        asked = BaselineCounts(by, [name for name in names if name not in self._numbers])
        if objection := session.objection(asked, is_strict=True):
            raise objection
        counts = session.sum(asked).value
        self._columns, self._has_blurred_sizes = (
            dict(zip(names, counts["columns"], strict=True)),
            counts["blurred sizes"],
        )
        self._arms = [arm for arm, sites in enumerate(session.site_counts.having_stratum) if sites] if by else [0]
        self._sizes = whole_numbers(counts["sizes"][self._arms], session.rows)
        labels = [coverage.level_name(by, arm) for arm in self._arms] if by else []
        labels = [f"{by} = {label}" if label == EVERYONE else label for label in labels]
        self.sizes = dict(zip(labels, self._sizes.tolist(), strict=False)) | {EVERYONE: session.rows}

    def sum_means(self) -> Means:
        """A mean over everyone is that of its arms, unless some of those may not be summed by themselves."""
        session, asked = self._session, BaselineMeans(self.by, [], [])
        for name in self._numbers:
            in_arms = session.objection(BaselineMeans(self.by, [name], []), is_strict=True) if self.by else None
            over_everyone = BaselineMeans(self.by, [], [name])
            overall = session.objection(over_everyone, is_strict=True)
            if overall and overall.code == "extreme-value":
                # Whoever holds all the tables and asks for exact totals gets this mean, with a warning.
                overall = session.objection(over_everyone)
            if overall is None:
                (asked.by_arm if self.by and in_arms is None else asked.overall).append(name)
            if objection := overall or in_arms:
                what = f"The mean of {name} is" if overall else f"The arms' means of {name} are"
                session.notes.append(f"{what} hidden, by the " + objection.advice + ".")
        totals: dict[tuple[str, int | None], Any] = {}
        if asked.columns():
            exact = session.sum(asked).exact
            for name, by_arm in zip(asked.columns(), [*exact["by arm"], *exact["overall"]], strict=True):
                totals[name, None] = by_arm.sum(axis=0)
                if name in asked.by_arm:
                    totals |= {(name, arm): sums for arm, sums in enumerate(by_arm) if sums[0]}
        means, blur = {}, [0.0]
        for cell, (people, total, squares, noise) in totals.items():
            scatter = max(squares - total**2 / people, 0)
            means[cell] = float(total / people), math.sqrt(scatter / max(people - 1, 1))
            blur.append(float(noise / scatter) if scatter else 0.0)
        if session.study.is_blurred:
            self._say_how_blurred(math.sqrt(np.mean(blur[1:] or blur)))
        return means

    def cells(self, means: Means) -> Iterator[Cell]:
        for name, sums in self._columns.items():
            missing = np.minimum(whole_numbers(sums["missing by arm"][self._arms], int(sums["missing"])), self._sizes)
            if name in self._numbers:
                arms = [*self._arms, None] if self.by else [None]
                for cell, arm in zip(self._line(name, None, self._sizes - missing), arms, strict=True):
                    mean, std = means.get((name, arm), (None, None))
                    yield replace(cell, mean=mean, std=std)
            else:
                yield from self._levels(name, sums, self._sizes - missing)
            if missing.any():
                yield from self._line(name, MISSING, missing)

    def _screen(self) -> None:
        session, by = self._session, self.by

        def check_arms(found: Range) -> None:
            if found.is_not_binary:
                raise InputError(
                    f"{by!r} has other values than 0 and 1. Arms need levels: name it in " + option("categorical")
                )

        numbers = [name for name in session.variables if session.coverage.schema.of(name).kind == "number"]
        ranges: RangeChecks = {name: check_arms if name == by else None for name in numbers}
        split = Split((), by) if by else None
        session.screen(STATISTICS, None, True, [Moment(2)], split, ranges, complete_in=(by,) if by else ())

    def _levels(self, name: str, sums: dict[str, Any], present: Counts) -> Iterator[Cell]:
        coverage, occurs = self._session.coverage, sums["occurs"] > 0
        counts = np.zeros((len(occurs), len(self._arms)), np.int64)
        if occurs.any():
            noisy = sums["levels"][occurs][:, self._arms]
            counts[occurs] = np.column_stack([whole_numbers(*arm) for arm in zip(noisy.T, present, strict=True)])
        # With noise in it, a count of 0 may stand for a few people.
        is_small: Flags = (counts < self._least) & ((counts > 0) | coverage.study.is_blurred)
        # A level is hidden in every arm, since a table without arms gives its total.
        secret = occurs & (is_small.any(axis=1) | (sums["sites"] < coverage.fewest_sites))
        hidden = hidden_rows(counts, secret, self._least)
        labels = [stand_ins(column, secret, hidden, self._least) for column in counts.T]
        if self.by:
            labels.append(["hidden"] * len(hidden))
        for level, by_arm in enumerate(counts):
            for cell, label in zip(self._line(name, coverage.level_name(name, level), by_arm), labels, strict=True):
                yield replace(cell, count=None, percent=None, hidden_as=label[level]) if hidden[level] else cell

    def _line(self, name: str, level: str | None, by_arm: Counts) -> Iterator[Cell]:
        counts = [*by_arm.tolist(), int(by_arm.sum())] if self.by else by_arm.tolist()
        for (arm, size), count in zip(self.sizes.items(), counts, strict=True):
            yield Cell(name, level, arm, count, 100 * count / max(size, 1))

    def _say_how_blurred(self, standard_errors: float) -> None:
        self._session.notes.append(
            f"Blurring moves each mean from the pooled one by about {standard_errors:.1g} standard errors, and each "
            "count within an arm by about 2 people."
        )
        if self._has_blurred_sizes:
            self._session.notes.append(
                "The arms' sizes are blurred too, since exact ones were released before for nearly the same patients."
            )


def whole_numbers(noisy: Matrix, total: int) -> Counts:
    """Return whole numbers of at least 0 that are near the noisy counts, and add up to their exact total."""
    if not total:
        return np.zeros(len(noisy), np.int64)
    shares = np.maximum(noisy + (total - noisy.sum()) / len(noisy), 0)
    shares *= total / shares.sum()
    counts = np.floor(shares + 1e-9).astype(np.int64)
    counts[np.argsort(counts - shares)[: total - counts.sum()]] += 1
    return np.asarray(counts)
