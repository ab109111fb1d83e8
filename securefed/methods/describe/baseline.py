"""`fed_describe`: two sums of counts, and one of the means that those allow."""

import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

import numpy as np

from securefed.advice import as_keywords, option, setting
from securefed.analysis.opening import is_private, session_on
from securefed.analysis.private_session import PrivateSession
from securefed.analysis.session import Session
from securefed.analysis.wanted import Wanted
from securefed.backends import Backend
from securefed.errors import InputError, quoted
from securefed.federation import policy
from securefed.methods.describe.hiding import hidden_rows, small_rows, stand_ins
from securefed.methods.describe.result import EVERYONE, MISSING, Baseline, Cell
from securefed.methods.describe.statistics import BaselineCounts, BaselineMeans, Support
from securefed.methods.private.noisy_baseline import describe_privately
from securefed.methods.private.tallies import PrivateTallies
from securefed.names import find, listed
from securefed.privacy.guarantee import Privacy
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

    A count under the study's `min_differing` is hidden, along with whatever would give it away.

    Args:
        sites: A mapping or sequence of DataFrames, arrays or file paths; or a `Connection` to real sites.
        by: The column whose levels are the arms.
        backend: "shamir" by default. A connection's study has its own.
        privacy: What it may spend under differential privacy. Nothing is then hidden, and every number has noise.
        options: How to read the tables, the disclosure rules, and the backend's options: see docs/api.md.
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
        table = _Table(session, by)
        cells = list(table.cells(table.sum_means()))
        return Baseline(
            method="describe", by=table.by, arms=table.sizes, cells=cells, **session.facts(table.sizes[EVERYONE])
        )


class _Table:
    def __init__(self, session: Session, by: str | None) -> None:
        self._session, self.by, self._least = session, by, session.study.rules.min_differing
        coverage = session.coverage
        policy.check_contributors(
            session.study, coverage.contributors(cells(len(coverage.variables), 1)), coverage.names
        )
        if not coverage.is_complete:
            session.caveats.append("Sites hold different columns, so a count of gaps can be a site's row count.")
        supports = self._count_arms()
        self._arms = [arm for arm, support in enumerate(supports) if support]
        names = [coverage.level_name(by, arm) for arm in self._arms] if by else []
        names = [f"{by} = {name}" if name == EVERYONE else name for name in names]
        rows = [support.people for support in supports if support]
        self.sizes = dict(zip(names, rows, strict=False)) | {EVERYONE: sum(rows)}
        counts = session.open_with(BaselineCounts(by, supports)).value
        self._columns = {name: own for name, own in zip(coverage.variables, counts, strict=True) if name != by}
        session.caveats.append("The coordinator saw every count of this table, also those that are hidden.")

    def sum_means(self) -> Means:
        """A mean over everyone is that of its arms, unless some of those may not be summed by themselves."""
        wanted, coverage = list[tuple[str, list[int], Support]](), self._session.coverage
        for name, counts in self._columns.items():
            if not counts["not binary"]:
                continue
            people, sites = (counts[what].astype(int).tolist() for what in ("differing", "varying"))
            by_arm = [(name, [arm], Support(people[arm], sites[arm])) for arm in self._arms if counts["present"][arm]]
            is_extreme = bool(self.by) and counts["dominated"].any()
            if all(support.is_enough(coverage) for *_, support in by_arm) and not is_extreme:
                wanted += by_arm
                continue
            if (everyone := Support(sum(people), max(sites))).is_enough(coverage):
                wanted.append((name, list(range(len(people))), everyone))
            why = "one value is far from the rest" if is_extreme else "too few people or sites differ in it"
            self._session.notes.append(f"Means of {name} are hidden, since {why}.")
        exact = self._session.open_with(BaselineMeans(self.by, wanted)).exact if wanted else []
        totals: dict[tuple[str, int | None], Any] = {}
        for (name, arms, _), (total, squares) in zip(wanted, exact, strict=True):
            own = np.array([int(self._columns[name]["present"][arms].sum()), total, squares], object)
            for arm in (None, *(arms if len(arms) == 1 else ())):
                totals[name, arm] = totals.get((name, arm), 0) + own
        return {
            cell: (float(total / count), math.sqrt(max(squares - total**2 / count, 0) / max(count - 1, 1)))
            for cell, (count, total, squares) in totals.items()
        }

    def cells(self, means: Means) -> Iterator[Cell]:
        for name in self._columns:
            levels, counts, is_thin = self._counts(name)
            secret = small_rows(counts, self._least) | is_thin
            hidden = hidden_rows(counts, secret, self._least)
            labels = [stand_ins(column, secret, hidden, self._least) for column in counts.T]
            if self.by:
                counts, labels = np.column_stack([counts, counts.sum(axis=1)]), [*labels, ["hidden"] * len(hidden)]
            for (row, level), (place, arm) in product(enumerate(levels), enumerate(self.sizes)):
                key = name, None if arm == EVERYONE else self._arms[place]
                mean, std = means.get(key, (None, None)) if level is None else (None, None)
                if hidden[row]:
                    yield Cell(name, level, arm, None, None, _rough(mean, std), _rough(std, std), labels[place][row])
                elif level != MISSING or counts[row].any():
                    count = int(counts[row, place])
                    yield Cell(name, level, arm, count, 100 * count / max(int(counts[:, place].sum()), 1), mean, std)

    def _counts(self, name: str) -> tuple[list[str | None], Any, Any]:
        """Return a column's lines of the table, their counts by arm, and which are of too few sites."""
        sums, coverage = self._columns[name], self._session.coverage
        if sums["not binary"]:
            levels, present, sites = [None], sums["present"], np.zeros(1)
        else:
            levels, present, sites = list(range(coverage.level_count(name))), sums["levels"].T, sums["level sites"]  # type: ignore[arg-type]
        names = [None if level is None else coverage.level_name(name, level) for level in levels]
        counts = np.vstack([present, sums["missing"]])[:, self._arms].astype(int)
        return [*names, MISSING], counts, np.append((sites > 0) & (sites < coverage.fewest_sites), False)

    def _count_arms(self) -> list[Support | None]:
        session, by = self._session, self.by
        sums = session.open_with(BaselineCounts(by)).value
        session.note_flow(int(sums["rows"].sum()), int(sums["dropped"]), 0, int(sums["sitting out"]))
        if 0 < sums["dropped"] < self._least:
            session.dropped = None
            session.notes.append(f"Fewer than {self._least} rows were dropped for a gap in {by}.")
        if withheld := int(sums["withheld"]):
            session.notes.append(
                f"In any one column, up to {withheld:,} patients were withheld, so that no sum's rows differ from "
                f"another's by fewer than {self._least} people. Counts may therefore not add up to their arm's size."
            )
        if sums["no arm"]:
            raise InputError(
                f"{by!r} has other values than 0 and 1. Arms need levels: name it in " + option("categorical")
            )
        supports = [
            Support(int(rows), int(sites)) if rows else None
            for rows, sites in zip(sums["rows"], sums["sites"], strict=True)
        ]
        for arm, support in enumerate(supports):
            if support and not support.is_enough(session.coverage):
                where = f"the arm {session.coverage.level_name(by, arm)!r} of {by!r}" if by else "the table"
                is_rare = support.people < self._least
                few = f"{self._least} people" if is_rare else f"{session.coverage.fewest_sites} sites"
                raise InputError(
                    f"rule of {'rare values' if is_rare else 'contributors per cell'}: fewer than {few} are in "
                    f"{where}; merge it with another, or lower "
                    + setting("min_differing" if is_rare else "min_contributors"),
                    "rare-values" if is_rare else "few-varying",
                )
        return supports


def _rough(value: float | None, std: float | None) -> float | None:
    """All the digits of a mean would give its denominator away."""
    return round(value, 1 - math.floor(math.log10(std))) if value is not None and std else value
