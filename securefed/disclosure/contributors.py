"""The rule of contributors per cell: enough sites must really add to every released number.

A sum of two shows each site the other's input, and a site at which a column is constant adds 0, which hides nothing.
The setting is `min_contributors`. These counts of sites are exact, and so leave out whatever is `TooRare`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import msgspec
import numpy as np

from securefed.array_types import Flags, Indices
from securefed.disclosure import subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rare_values import differing
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells, symmetric


class Contributors(Rule):
    name = "contributors"

    varying: list[int]
    """By column: the sites at which it is not constant."""
    thinnest: tuple[int, int, int]
    """The two columns that vary together at the fewest sites, and how many those are."""
    without_a_constant: int
    """The sites at which every column that they hold varies."""
    having_level: list[int]
    """For each of `Coverage.levels`, the sites that have it."""
    having_stratum: list[int] = msgspec.field(name="having_part")
    """For each part, the sites that have people in it."""
    varying_in_strata: list[list[int]] = msgspec.field(name="varying_in_parts")
    """By part, for each of `Coverage.columns_and_levels`."""
    fitting: list[list[int]]
    """By subgroup, and treatment and outcome: the sites that would add to the fit, or -1 if the subgroup is empty."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        parts, split = len(subgroups.strata_of(coverage, plan.strata_columns)), plan.split or Split(())
        arms = coverage.level_count(split.strata_columns[-1]) if split.each_site == "has every arm" else 1
        return {
            "pairs": np.zeros(len(cells(len(coverage.variables), 2))),
            "without a constant": 0,
            "levels": np.zeros(len(coverage.levels)),
            "parts": np.zeros(parts),
            "in parts": np.zeros((parts, len(coverage.columns_and_levels))),
            "fitting": np.zeros((coverage.level_count(split.by) if split.by else 1, len(split.pairs), 1 + arms)),
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage, split, size = rows.coverage, plan.split or Split(()), len(rows.held)
        counts = cls.shape(coverage, plan)
        if not rows.blur.counts_as_site():
            return counts
        is_counted = np.array([rows.blur.counts_as_site(*place) for place in coverage.columns_and_levels])
        varies = (differing(rows, slice(None), 1) * is_counted)[:size] > 0
        counts["pairs"] = varies[cells(size, 2)].all(axis=1)
        counts["without a constant"] = varies[rows.held].all()
        counts["levels"][:] = [rows.among([name], [level]).any() for name, level in coverage.levels]
        counts["levels"] *= is_counted[size:]
        for part, marked in enumerate(subgroups.members(rows, plan.strata_columns)):
            counts["parts"][part], counts["in parts"][part] = marked.any(), differing(rows, marked, 1) * is_counted
        for group, by_pair in enumerate(counts["fitting"]):
            marked = rows.among([split.by], [group]) if split.by else np.ones(len(rows), bool)
            if marked.any():
                for by_standing, pair in zip(by_pair, split.pairs, strict=True):
                    by_standing[_standing(rows, split, marked, *pair)] = 1
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        size = len(coverage.variables)
        pairs = symmetric(size, cells(size, 2), sums["pairs"]).astype(int)
        first, second = map(int, np.unravel_index(pairs.argmin(), pairs.shape))
        rule = cls(
            pairs.diagonal().tolist(),
            (first, second, int(pairs[first, second])),
            int(sums["without a constant"]),
            sums["levels"].astype(int).tolist(),
            sums["parts"].astype(int).tolist(),
            sums["in parts"].astype(int).tolist(),
            [],
        )
        standing = 1
        if plan.split and plan.split.each_site == "has every arm":
            standing = len(rule.present_levels(coverage, plan.split.strata_columns[-1]))
        sites = sums["fitting"].astype(int)
        rule.fitting = np.where(sites.any(axis=2), sites[:, :, standing], -1).tolist()
        return rule

    def objection(self, proposal: Proposal) -> InputError | None:
        return self._over_all_rows(proposal) or self._in_parts(proposal)

    def present_levels(self, coverage: Coverage, name: str) -> list[int]:
        """List the positions of those of a column's levels that anyone has."""
        counted = zip(coverage.levels, self.having_level, strict=True)
        return [level for (column, level), sites in counted if column == name and sites] or [0, 1]

    def levels_at_few_sites(self, coverage: Coverage, least: int) -> dict[tuple[str, int], int]:
        """Return the levels that occur at fewer than this many sites, each with its number of sites."""
        counted = zip(coverage.levels, self.having_level, strict=True)
        return {level: sites for level, sites in counted if 0 < sites < least}

    def fits(self, coverage: Coverage, split: Split) -> Iterator[tuple[str, tuple[str, str], int]]:
        """Yield each fit's subgroup in words, its treatment and outcome, and the sites that would add to it."""
        for group, by_pair in enumerate(self.fitting):
            where = subgroups.among(coverage, [split.by], [group]) if split.by else ""
            for pair, sites in zip(split.pairs, by_pair, strict=True):
                if sites >= 0:
                    yield where, pair, sites

    def _over_all_rows(self, proposal: Proposal) -> InputError | None:
        coverage, names = proposal.coverage, proposal.coverage.variables
        # A baseline table multiplies no columns, and one site may lack a value there as it may lack a level.
        least = coverage.fewest_sites if proposal.plan.keeps_incomplete_rows else coverage.study.min_contributors
        thin = {name: sites for name, sites in zip(names, self.varying, strict=True) if sites < least}
        thin = {name: sites for name, sites in thin.items() if name in proposal.columns}
        levels = self.levels_at_few_sites(coverage, coverage.fewest_sites)
        levels = {level: sites for level, sites in levels.items() if level[0] in proposal.columns}
        first, second, together = self.thinnest
        if levels:
            return _refusal(f"{quoted(coverage.label(*level) for level in levels)} occurs", least, *levels.values())
        if proposal.plan.keeps_incomplete_rows:
            return _refusal(f"{quoted(thin)} varies", least, *thin.values()) if thin else None
        if thin:
            return _refusal(f"{quoted(thin)} varies", least, together)
        if together < least:
            return _refusal(f"{names[first]!r} and {names[second]!r} both vary", least, together)
        fewest = min((self._fewest_varying(coverage, at) for at in proposal.cells if at.shape[1] > 2), default=least)
        return _refusal("some three or four columns may all vary", least, fewest) if fewest < least else None

    def _fewest_varying(self, coverage: Coverage, at: Indices) -> int:
        """Return a lower bound on the sites that add anything to each of these cells of three or four columns."""
        constant = (coverage.held.sum(axis=0) - self.varying)[at]
        constant[:, 1:] *= np.diff(at) != 0  # a column that stands twice in a cell counts once
        with_a_constant = coverage.held.any(axis=1).sum() - self.without_a_constant
        bounds = coverage.contributors(at) - np.minimum(constant.sum(axis=1), with_a_constant)
        return int(np.where((np.diff(at) != 0).sum(axis=1) > 1, bounds, self.thinnest[2]).min())

    def _in_parts(self, proposal: Proposal) -> InputError | None:
        coverage, split, least = proposal.coverage, proposal.plan.split, proposal.coverage.fewest_sites
        if split is None:
            return None
        for where, (treatment, outcome), sites in self.fits(coverage, split):
            if sites < least:
                return _refusal(f"{where}{treatment!r} and {outcome!r} both vary", least, sites)
        parts = subgroups.strata_of(coverage, split.strata_columns)
        for levels, having, varying in zip(parts, self.having_stratum, self.varying_in_strata, strict=True):
            where = subgroups.among(coverage, split.strata_columns, levels)
            if 0 < having < least:
                return _refusal(f"{where}there are people", least, having)
            for (name, level), sites in zip(coverage.columns_and_levels, varying, strict=True):
                if name in proposal.columns_in_strata and 0 < sites < least:
                    return _refusal(f"{where}{coverage.label(name, level)!r} varies", least, sites)
        return None


def _standing(rows: Rows, split: Split, marked: Flags, treatment: str, outcome: str) -> int:
    """Return 0 if the site would add nothing to the fit. Else 1, or under AIPW how many arms it has."""
    arms = np.unique(rows[treatment][marked])
    if split.each_site == "has every arm":
        return min(len(arms), rows.coverage.level_count(treatment))
    fewest_rows = 0.0
    if split.each_site == "fits alone":
        fewest_rows = len(rows.coverage.columns_and_levels) + rows.coverage.study.rules.min_rows / 2
    return int(len(arms) > 1 and np.ptp(rows[outcome][marked]) > 0 and marked.sum() >= fewest_rows)


def _refusal(what: str, least: int, *sites: int) -> InputError:
    return InputError(
        f"rule of contributors per cell: {what} at fewer than {least} sites, so a sum would show those sites' own "
        "statistics; leave that out, merge levels, or allow it with " + option("min_contributors", max(min(sites), 1)),
        "few-varying",
    )
