"""The counts and rules for a model that is fitted to parts of the rows, or to which only some sites can add.

A column may pass every rule over all the rows, and still single out a person or a site within one subgroup or arm.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any, Literal

import msgspec
import numpy as np

from securefed.advice import option, setting
from securefed.analysis.extremes import dominates_part
from securefed.arrays import Flags, Matrix
from securefed.errors import InputError, quoted
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows

MAX_SUBGROUPS = 100


class Split(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Which treatments and outcomes are fitted, in which subgroups, and what that asks of a site."""

    pairs: tuple[tuple[str, str], ...]
    by: str | None = None
    each_site: Literal["adds", "fits alone", "has every arm"] = "adds"

    @property
    def parts(self) -> tuple[str, ...]:
        """The columns whose levels cut the rows into separately summed parts."""
        return *filter(None, [self.by]), *(pair[0] for pair in self.pairs[:1] if self.each_site == "has every arm")

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        if (parts := len(coverage.subgroups(self.parts))) > MAX_SUBGROUPS:
            raise InputError(f"{quoted(self.parts)} make more than the limit of {MAX_SUBGROUPS} parts; merge levels")
        arms = coverage.level_count(self.parts[-1]) if self.each_site == "has every arm" else 1
        return {
            "rows": np.zeros(parts),
            "columns": np.zeros((parts, len(coverage.variables) + len(coverage.levels), 3)),
            "sites": np.zeros((coverage.level_count(self.by) if self.by else 1, len(self.pairs), 1 + arms)),
        }

    def compute(self, rows: Rows, least: int) -> dict[str, Any]:
        counts, size = self.shape(rows.coverage), len(rows.held)
        for part, levels in enumerate(rows.coverage.subgroups(self.parts)):
            marked = rows.among(self.parts, levels)
            counts["rows"][part], people = min(marked.sum(), least), differing(rows, marked, least)
            counts["columns"][part, :, :2] = np.column_stack([people, people > 0])
            counts["columns"][part, :size, 2] = rows.spread(
                [dominates_part(rows, name, marked) for name in rows.columns]
            )
        for group, by_pair in enumerate(counts["sites"]):
            marked = rows.among([self.by] if self.by else [], [group] if self.by else [])
            for by_arms, pair in zip(by_pair, self.pairs, strict=True):
                by_arms[self._standing(rows, marked, *pair) if marked.any() else 0] = marked.any()
        return counts

    def read(self, sums: dict[str, Any], arms: int) -> Parts:
        """Take the totals, and how many levels the treatment has at all sites together."""
        sites = sums["sites"].astype(int)
        able = np.where(sites.any(axis=2), sites[:, :, arms if self.each_site == "has every arm" else 1], -1)
        return Parts(self, sums["rows"].astype(int).tolist(), sums["columns"].astype(int).tolist(), able.tolist())

    def _standing(self, rows: Rows, marked: Flags, treatment: str, outcome: str) -> int:
        """Return 0 if the site would add nothing. Else 1, or where it matters how many arms it has."""
        arms = np.unique(rows[treatment][marked])
        if self.each_site == "has every arm":
            return min(len(arms), rows.coverage.level_count(treatment))
        terms = len(rows.held) + len(rows.coverage.levels)
        is_large = self.each_site == "adds" or marked.sum() >= terms + rows.coverage.study.rules.min_rows / 2
        return int(len(arms) > 1 and np.ptp(rows[outcome][marked]) > 0 and is_large)


class Parts(msgspec.Struct, forbid_unknown_fields=True):
    """The totals of a `Split`."""

    split: Split
    rows: list[int]
    columns: list[list[tuple[int, int, int]]]
    """By part, and variable or level: the people who differ, their sites, and the sites at which one dominates."""
    able: list[list[int]]
    """By subgroup and pair: the sites that would add to the fit, or -1 if no one is in the subgroup."""

    def check_fittable(self, coverage: Coverage) -> None:
        """Refuse what could give no estimate, whatever the rules."""
        needs = {
            "adds": (
                1,
                "no events or no overlap: {where}{0!r} and {1!r} both vary within {sites} sites; check their coding",
            ),
            "fits alone": (
                coverage.study.min_contributors,
                "{where}only {sites} sites could fit {1!r} on {0!r} alone, and {least} must; fit it in several sums",
            ),
            "has every arm": (
                coverage.study.min_contributors,
                "no overlap: {where}only {sites} sites have patients at every level of {0!r}, and {least} must; merge "
                "levels, or use a linear model",
            ),
        }
        least, message = needs[self.split.each_site]
        for where, pair, sites in self._able(coverage):
            if sites < least:
                raise InputError(message.format(*pair, where=where, sites=sites, least=least), "few-varying")

    def objection(self, coverage: Coverage, read: Collection[str]) -> InputError | None:
        """Apply the rules of contributors, rare values and extreme values in each part, to these columns."""
        least, fewest = coverage.study.rules.min_differing, coverage.fewest_sites
        for where, pair, sites in self._able(coverage):
            if sites < fewest:
                return InputError(
                    f"rule of contributors per cell: {where}{pair[0]!r} and {pair[1]!r} both vary at fewer than "
                    f"{fewest} sites, so the fit would be their own; merge subgroups, or allow it with "
                    + option("min_contributors", max(sites, 1)),
                    "few-varying",
                )
        names = [*coverage.variables, *(name for name, _ in coverage.levels)]
        labels = [*coverage.variables, *coverage.name_levels(np.ones(len(coverage.levels), bool))]
        for levels, rows, counts in zip(coverage.subgroups(self.split.parts), self.rows, self.columns, strict=True):
            where = _among(coverage, self.split.parts, levels)
            if 0 < rows < least:
                return InputError(
                    f"rule of rare values: {where}there are fewer than {least} people; merge levels", "rare-values"
                )
            for name, label, (people, sites, dominated) in zip(names, labels, counts, strict=True):
                if name in read and people and (people < least or sites < fewest):
                    few = f"fewer than {least} people" if people < least else f"people at fewer than {fewest} sites"
                    return InputError(
                        f"rule of rare values: {where}{few} differ from the rest in {label!r}, and the sums could give "
                        "their rows away; leave that out, or merge levels",
                        "rare-values",
                    )
                if name in read and dominated:
                    return InputError(
                        f"rule of extreme values: {where}one person is so far from the rest in {label!r} that their "
                        "row could be read; correct the value, take logarithms, or set "
                        + setting("max_row_share")
                        + " to 1",
                        "extreme-value",
                    )
        return None

    def _able(self, coverage: Coverage) -> Iterator[tuple[str, tuple[str, str], int]]:
        by = [self.split.by] if self.split.by else []
        for group, by_pair in enumerate(self.able):
            for pair, sites in zip(self.split.pairs, by_pair, strict=True):
                if sites >= 0:
                    yield _among(coverage, by, [group] * len(by)), pair, sites


def differing(rows: Rows, among: Flags | slice, limit: int) -> Matrix:
    """Count the people who differ from the rest, for each variable and then each level."""
    wanted = [*((name, None) for name in rows.coverage.variables), *rows.coverage.levels]
    counts = np.zeros(len(wanted), int)
    for place, (name, level) in enumerate(wanted):
        if name in rows.columns and len(column := rows[name][among]):
            counts[place] = count_differing(column if level is None else column == level, limit)
    return np.asarray(counts)


def count_differing(column: Matrix, limit: int) -> int:
    """Count the rows without the column's commonest value, up to `limit`: the rule needs no more."""
    if len(set(column[: 2 * limit].tolist())) > limit:
        return limit
    return min(limit, len(column) - int(np.unique(column, return_counts=True)[1].max()))


def _among(coverage: Coverage, names: Collection[str], levels: Collection[int]) -> str:
    said = " and ".join(f"{name} = {coverage.level_name(name, at)}" for name, at in zip(names, levels, strict=True))
    return said and f"among those with {said}, "
