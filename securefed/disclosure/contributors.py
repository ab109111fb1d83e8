"""The rule of contributors per cell: enough sites must really add to every released number.

The attack. If only two sites add to a number, each can subtract its own input and learn the other's. A site at which a
column is constant adds 0 to that column's covariances, so it hides nothing, although it takes part in the sum.

The check. The sites count at how many of them each column varies, each pair of columns varies, and each level occurs,
also within each subgroup or arm. Each count must reach `min_contributors`. These counts of sites are exact, so they
leave out whatever is `TooRare`.

What it does not stop. A column may vary at three sites, but almost wholly at one. And sites that collude can subtract
all their inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import msgspec
import numpy as np

from securefed.array_types import Flags, Indices
from securefed.disclosure import subgroups
from securefed.disclosure.patient_flow import PatientFlow
from securefed.disclosure.rare_values import count_differing
from securefed.disclosure.rule import AnalysisPlan, Proposal, Rule
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError, quoted
from securefed.option_text import option
from securefed.tables.coverage import Coverage
from securefed.tables.expressions.syntax import MERGE_LEVELS
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells, symmetric

_NO_SPLIT = Split(pairs=())
_EMPTY_SUBGROUP = -1


class Contributors(Rule):
    """Refuses a sum in which some number would come from too few sites. Each field counts sites."""

    name = "contributors"
    title = "contributors per cell"
    code = "few-varying"

    varying: list[int]
    """For each column, the sites at which it is not constant."""
    least_varying_pair: tuple[int, int, int] = msgspec.field(name="thinnest")
    """The two columns that both vary at the fewest sites, and the number of those sites."""
    without_a_constant: int
    """The sites at which every column that they hold varies."""
    having_level: list[int]
    """For each of `Coverage.levels`, the sites that have people with that level."""
    having_stratum: list[int] = msgspec.field(name="having_part")
    """For each subgroup or arm, the sites that have people in it."""
    varying_in_strata: list[list[int]] = msgspec.field(name="varying_in_parts")
    """For each subgroup or arm, and each of `Coverage.columns_and_levels`, the sites at which that column varies."""
    fitting: list[list[int]]
    """For each subgroup, and each of `Split.pairs`, the sites that would add to the fit; -1 for an empty subgroup."""

    @classmethod
    def shape(cls, coverage: Coverage, plan: AnalysisPlan) -> dict[str, Any]:
        split = plan.split or _NO_SPLIT
        strata = len(subgroups.strata_of(coverage, plan.strata_columns))
        groups = coverage.level_count(split.by) if split.by else 1
        most_arms = coverage.level_count(split.strata_columns[-1]) if split.each_site == "has every arm" else 1
        return {
            "pairs": np.zeros(len(cells(len(coverage.variables), 2))),
            "without a constant": 0,
            "levels": np.zeros(len(coverage.levels)),
            "parts": np.zeros(strata),
            "in parts": np.zeros((strata, len(coverage.columns_and_levels))),
            # Each site marks one place on the last axis: that which `_readiness` returns.
            "fitting": np.zeros((groups, len(split.pairs), 1 + most_arms)),
        }

    @classmethod
    def count(cls, rows: Rows, plan: AnalysisPlan, flow: PatientFlow) -> dict[str, Any]:
        coverage = rows.coverage
        counts = cls.shape(coverage, plan)
        if not rows.blur.counts_as_site():
            return counts
        size = len(coverage.variables)
        is_counted = np.array([rows.blur.counts_as_site(name, level) for name, level in coverage.columns_and_levels])

        varies = (count_differing(rows, slice(None), most=1) * is_counted)[:size] > 0
        counts["pairs"] = varies[cells(size, 2)].all(axis=1)
        counts["without a constant"] = varies[rows.held].all()
        counts["levels"][:] = [rows.among([name], [level]).any() for name, level in coverage.levels]
        counts["levels"] *= is_counted[size:]

        for stratum, in_stratum in enumerate(subgroups.members(rows, plan.strata_columns)):
            counts["parts"][stratum] = in_stratum.any()
            counts["in parts"][stratum] = count_differing(rows, in_stratum, most=1) * is_counted

        split = plan.split or _NO_SPLIT
        for group, by_pair in enumerate(counts["fitting"]):
            in_group = rows.among([split.by], [group]) if split.by else np.ones(len(rows), bool)
            if in_group.any():
                for by_readiness, (treatment, outcome) in zip(by_pair, split.pairs, strict=True):
                    by_readiness[_readiness(rows, split, in_group, treatment, outcome)] = 1
        return counts

    @classmethod
    def read(cls, sums: dict[str, Any], coverage: Coverage, plan: AnalysisPlan) -> Self:
        size = len(coverage.variables)
        pairs = symmetric(size, cells(size, 2), sums["pairs"]).astype(int)
        first, second = map(int, np.unravel_index(pairs.argmin(), pairs.shape))
        rule = cls(
            varying=pairs.diagonal().tolist(),
            least_varying_pair=(first, second, int(pairs[first, second])),
            without_a_constant=int(sums["without a constant"]),
            having_level=sums["levels"].astype(int).tolist(),
            having_stratum=sums["parts"].astype(int).tolist(),
            varying_in_strata=sums["in parts"].astype(int).tolist(),
            fitting=[],
        )
        needed_readiness = 1
        if plan.split and plan.split.each_site == "has every arm":
            needed_readiness = len(rule.present_levels(coverage, plan.split.strata_columns[-1]))
        sites = sums["fitting"].astype(int)
        rule.fitting = np.where(sites.any(axis=2), sites[:, :, needed_readiness], _EMPTY_SUBGROUP).tolist()
        return rule

    def objection(self, proposal: Proposal) -> InputError | None:
        return self._objection_over_all_rows(proposal) or self._objection_in_strata(proposal)

    def present_levels(self, coverage: Coverage, name: str) -> list[int]:
        """List the positions of a column's levels that occur at some site. For a binary column they are 0 and 1."""
        counted = zip(coverage.levels, self.having_level, strict=True)
        return [level for (column, level), sites in counted if column == name and sites] or [0, 1]

    def levels_at_few_sites(self, coverage: Coverage, least: int) -> dict[tuple[str, int], int]:
        """Return the levels that occur, but at fewer than `least` sites, each with its number of sites."""
        counted = zip(coverage.levels, self.having_level, strict=True)
        return {level: sites for level, sites in counted if 0 < sites < least}

    def fits(self, coverage: Coverage, split: Split) -> Iterator[tuple[str, tuple[str, str], int]]:
        """For each fit, yield its subgroup in words, its treatment and outcome, and how many sites would add to it."""
        for group, by_pair in enumerate(self.fitting):
            where = subgroups.among(coverage, [split.by], [group]) if split.by else ""
            for pair, sites in zip(split.pairs, by_pair, strict=True):
                if sites != _EMPTY_SUBGROUP:
                    yield where, pair, sites

    def _objection_over_all_rows(self, proposal: Proposal) -> InputError | None:
        coverage, names = proposal.coverage, proposal.coverage.variables
        is_baseline_table = proposal.plan.keeps_incomplete_rows
        # A baseline table multiplies no columns, and there one site may lack a value just as it may lack a level.
        least = coverage.fewest_sites if is_baseline_table else coverage.study.min_contributors

        levels = {
            coverage.label(name, level): sites
            for (name, level), sites in self.levels_at_few_sites(coverage, coverage.fewest_sites).items()
            if name in proposal.columns
        }
        if levels:
            return self._too_few(f"{quoted(levels)} occurs", least, min(levels.values()))

        columns = {
            name: sites
            for name, sites in zip(names, self.varying, strict=True)
            if sites < least and name in proposal.columns
        }
        first, second, both_vary = self.least_varying_pair
        if columns:
            fewest = min(columns.values()) if is_baseline_table else both_vary
            return self._too_few(f"{quoted(columns)} varies", least, fewest)
        if is_baseline_table:
            return None

        if both_vary < least:
            return self._too_few(f"{names[first]!r} and {names[second]!r} both vary", least, both_vary)
        higher_orders = [at for at in proposal.cells if at.shape[1] > 2]
        fewest = min((self._fewest_varying(coverage, at) for at in higher_orders), default=least)
        if fewest < least:
            return self._too_few("some three or four columns may all vary", least, fewest)
        return None

    def _fewest_varying(self, coverage: Coverage, at: Indices) -> int:
        """Return a lower bound on the sites that add anything to each of these cells of three or four columns.

        Only pairs of columns were counted. So take the sites that hold a cell's columns, and subtract as many as could
        have a constant among them.
        """
        is_new_column = np.diff(at) != 0
        constant_at = (coverage.held.sum(axis=0) - self.varying)[at]
        constant_at[:, 1:] *= is_new_column  # a column that stands twice in a cell counts once
        with_a_constant = coverage.sites_taking_part - self.without_a_constant
        bounds = coverage.contributors(at) - np.minimum(constant_at.sum(axis=1), with_a_constant)
        has_three_columns = is_new_column.sum(axis=1) > 1
        _, _, fewest_for_a_pair = self.least_varying_pair
        return int(np.where(has_three_columns, bounds, fewest_for_a_pair).min())

    def _objection_in_strata(self, proposal: Proposal) -> InputError | None:
        coverage, split = proposal.coverage, proposal.plan.split
        if split is None:
            return None
        least = coverage.fewest_sites
        for where, (treatment, outcome), sites in self.fits(coverage, split):
            if sites < least:
                return self._too_few(f"{where}{treatment!r} and {outcome!r} both vary", least, sites)
        strata = subgroups.strata_of(coverage, split.strata_columns)
        for levels, having, varying in zip(strata, self.having_stratum, self.varying_in_strata, strict=True):
            where = subgroups.among(coverage, split.strata_columns, levels)
            if 0 < having < least:
                return self._too_few(f"{where}there are people", least, having)
            for (name, level), sites in zip(coverage.columns_and_levels, varying, strict=True):
                if name in proposal.columns_in_strata and 0 < sites < least:
                    return self._too_few(f"{where}{coverage.label(name, level)!r} varies", least, sites)
        return None

    def _too_few(self, what: str, least: int, sites: int) -> InputError:
        return self.refusal(
            f"{what} at fewer than {least} sites, so a sum would show those sites' own statistics; leave the column "
            f"out, {MERGE_LEVELS}, or accept fewer sites with " + option("min_contributors", max(sites, 1))
        )


def _readiness(rows: Rows, split: Split, in_group: Flags, treatment: str, outcome: str) -> int:
    """Return 1 if this site would add to a fit, and 0 if not. If it needs every arm, return how many arms it has."""
    arms = np.unique(rows[treatment][in_group])
    if split.each_site == "has every arm":
        return min(len(arms), rows.coverage.level_count(treatment))
    fewest_rows = 0.0
    if split.each_site == "fits alone":
        fewest_rows = len(rows.coverage.columns_and_levels) + rows.coverage.study.rules.min_rows / 2
    return int(len(arms) > 1 and np.ptp(rows[outcome][in_group]) > 0 and rows.patients.count(in_group) >= fewest_rows)
