"""The first sum of every analysis: counts alone, by which columns are refused before anything else of them is seen."""

from __future__ import annotations

from typing import Any

import msgspec
import numpy as np

from securefed.analysis import subgroups
from securefed.analysis.extremes import Moment, Tail, dominating
from securefed.analysis.statistic import Statistic
from securefed.analysis.strays import is_heaped
from securefed.analysis.subgroups import Parts, Split
from securefed.arrays import Flags, Indices
from securefed.encoding import Encoding
from securefed.federation.policy import COUNTS
from securefed.federation.total import Total
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows
from securefed.tables.tensor_cells import cells, symmetric


class Counts(Statistic, omit_defaults=True):
    name = COUNTS
    encoding = Encoding(2.0**40, 1)
    is_screening = True

    partial_sites: bool
    """Whether a site that lacks some columns takes part. It must match the statistic that follows."""
    moments: tuple[Moment, ...] = ()
    """For each of these, count the sites at which one person would dominate a column."""
    tails: tuple[Tail, ...] = ()
    """What is known of the other sites' rows. Without it, a site goes by its own."""
    flow: bool = False
    """Add the rows that were dropped for gaps, and the sites that sit out."""
    ranges: tuple[str, ...] = ()
    """For each of these columns, add at how many sites it has a value that is negative, 0, positive, or not 0 or 1."""
    split: Split | None = None
    """Count again in each subgroup or arm of a model."""
    trimmed: bool = False
    """Add the rows that were set aside as strays."""
    discrete: bool = False
    """Add, for each column, at how many sites over a fifth of the people share one value."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        least = coverage.study.rules.min_differing
        return (
            "the rows that are used, dropped and trimmed, and roughly those withheld; for each column and level, also "
            f"by subgroup, how many people differ from the rest (counted up to {least}), "
            "whether one is extreme, and whether it suits the model; for each pair of columns whether both vary. These "
            "cost no budget"
        )

    def label(self) -> str:
        if self.tails:
            return "counts of the sites at which one person dominates a column"
        return "how many people and sites each column varies over"

    def columns(self) -> tuple[str, ...]:
        fitted = (name for pair in self.split.pairs for name in (*pair, *self.split.parts)) if self.split else ()
        return tuple(dict.fromkeys([*self.ranges, *fitted]))

    def takes_partial_sites(self) -> bool:
        return self.partial_sites

    def shape(self, coverage: Coverage) -> dict[str, Any]:
        size = len(coverage.variables)
        return {
            **dict.fromkeys(("rows", "withheld", "with a constant"), 0),
            "column rows": coverage.denominators(cells(size, 1))[0],
            "differing": np.zeros(size),
            "varying": np.zeros(len(cells(size, 2))),
            "dominated": np.zeros((len(self.moments), size)),
            **({"levels": np.zeros((2, len(coverage.levels)))} if coverage.levels else {}),
            **({"dropped": 0, "sitting out": 0} if self.flow else {}),
            **({"ranges": np.zeros((len(self.ranges), 4))} if self.ranges else {}),
            **({"parts": self.split.shape(coverage)} if self.split else {}),
            **({"trimmed": 0} if self.trimmed else {}),
            **({"discrete": np.zeros(size)} if self.discrete else {}),
        }

    def sitting_out(self, coverage: Coverage) -> dict[str, Any]:
        """Return the answer of a site that has too few rows."""
        return self.shape(coverage) | ({"sitting out": 1} if self.flow else {})

    def compute(self, rows: Rows) -> dict[str, Any]:
        least, size = max(rows.coverage.study.rules.min_differing, 1), len(rows.held)
        differing, in_level = np.split(subgroups.differing(rows, slice(None), least), [size])
        ranges = [rows[name] if name in rows.columns else np.zeros(0) for name in self.ranges]
        optional = {
            "levels": np.array([in_level, [rows.among([name], [at]).any() for name, at in rows.coverage.levels]]),
            "dropped": rows.dropped,
            "sitting out": 0,
            "ranges": np.array(
                [
                    [(own < 0).any(), (own == 0).any(), (own > 0).any(), ((own != 0) & (own != 1)).any()]
                    for own in ranges
                ]
            ),
            "parts": self.split and self.split.compute(rows, least),
            "trimmed": rows.trimmed,
            "discrete": self.discrete and rows.spread([is_heaped(rows[name], 0.2) for name in rows.columns]),
        }
        return {name: optional[name] for name in self.shape(rows.coverage) if name in optional} | {
            "rows": len(rows),
            # Rounded up, or it would show that just one patient is new or has a gap.
            "withheld": -(-rows.withheld // least) * least,
            "with a constant": not differing[rows.held].all(),
            "column rows": rows.denominators(cells(size, 1)),
            "differing": differing,
            "varying": (differing > 0)[cells(size, 2)].all(axis=1),
            "dominated": np.reshape([dominating(rows, moment, self.tails) for moment in self.moments], (-1, size)),
        }

    def read(self, total: Total, coverage: Coverage) -> Screened:
        sums, size = total.value, len(coverage.variables)
        varying = symmetric(size, cells(size, 2), sums["varying"]).astype(int)
        first, second = map(int, np.unravel_index(varying.argmin(), varying.shape))
        screened = Screened(
            int(sums["rows"]),
            sums["column rows"][coverage.denominators(cells(size, 1))[1]].tolist(),
            sums["differing"].tolist(),
            varying.diagonal().tolist(),
            (first, second, int(varying[first, second])),
            int(sums["with a constant"]),
            levels=[(int(people), int(sites)) for people, sites in np.transpose(sums.get("levels", []))],
        )
        if self.split:
            screened.parts = self.split.read(
                sums["parts"], len(screened.present_levels(coverage, self.split.pairs[0][0]))
            )
        return screened

    def dominated(self, total: Total) -> dict[Moment, Flags]:
        return dict(zip(self.moments, total.value["dominated"] > 0, strict=True))


class Screened(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """The totals on which the rules rest. Each later question carries them, so that the sites apply the rules too."""

    rows: int
    column_rows: list[float]
    differing: list[float]
    """By column: the people who differ from the commonest value at their site."""
    varying: list[int]
    """By column: the sites at which it is not constant."""
    thinnest: tuple[int, int, int]
    """The two columns that vary together at the fewest sites, and how many those are."""
    with_a_constant: int
    """The sites at which any column is constant."""
    tails: tuple[Tail, ...] = ()
    levels: list[tuple[int, int]] = []
    """For each of `Coverage.levels`: the people who differ from their site in it, and the sites that have it."""
    parts: Parts | None = None

    def present_levels(self, coverage: Coverage, name: str) -> list[int]:
        """List the positions of those of a column's levels that anyone has."""
        counted = zip(coverage.levels, self.levels, strict=True)
        return [at for (of, at), (_, sites) in counted if of == name and sites] or [0, 1]

    def fewest_varying(self, coverage: Coverage, at: Indices) -> int:
        """Return a lower bound on the sites that add anything to each of these cells."""
        if at.shape[1] <= 2:
            return self.thinnest[2] if at.shape[1] == 2 else min(self.varying)
        constant = (coverage.held.sum(axis=0) - self.varying)[at]
        constant[:, 1:] *= np.diff(at) != 0  # a column that stands twice in a cell counts once
        bounds = coverage.contributors(at) - np.minimum(constant.sum(axis=1), self.with_a_constant)
        return int(np.where((np.diff(at) != 0).sum(axis=1) > 1, bounds, self.thinnest[2]).min())
