"""What the coordinator knows about the data before a method's own sums."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from securefed.analysis.linked.matching import MatchCounts
from securefed.analysis.screening.needs import Range
from securefed.analysis.screening.scales import Scales
from securefed.array_types import Indices
from securefed.disclosure.contributors import Contributors
from securefed.disclosure.patient_flow import PatientFlow
from securefed.tables.coverage import Coverage
from securefed.tables.study import Study


@dataclass(frozen=True, eq=False, kw_only=True)
class Profile:
    """The counts, scales and kinds of the data. Solvers read it, and so need no session unless they ask for a sum.

    It comes from the screening. Under differential privacy there is no screening, and the little that is known comes
    from the one noisy sum.
    """

    coverage: Coverage
    rows: int
    """How many rows the analysis reads, at all sites together."""
    patients: int
    """How many patients those rows are of."""
    sites_without_rows: int = 0
    """How many sites hold the columns, but add no row."""
    flow: PatientFlow | None = None
    """The exact counts of the rows that are used and dropped. None under differential privacy."""
    trimmed: int | None = None
    """How many outliers the sites left out, or None if they were not asked to."""
    known_scales: Scales | None = None
    known_site_counts: Contributors | None = None
    discrete: frozenset[str] = frozenset()
    """The numeric columns that were found to have few values."""
    ranges: Mapping[str, Range] = field(default_factory=dict)
    """Only of the columns whose `Range` was asked for."""
    matches: MatchCounts | None = None
    """For linked tables: how many patients were matched. This takes the place of `flow`."""
    absent_levels: frozenset[tuple[str, int]] = frozenset()
    """For linked tables: the levels that no matched patient has."""

    @property
    def study(self) -> Study:
        return self.coverage.study

    @property
    def variables(self) -> tuple[str, ...]:
        return self.coverage.variables

    @property
    def sites(self) -> int:
        """How many sites have rows in the analysis."""
        return self.coverage.sites_taking_part - self.sites_without_rows

    @property
    def dropped(self) -> int:
        """How many rows were dropped for missing values, or 0 if that is not known."""
        if self.matches is not None:
            return self.matches.matched - self.matches.complete
        return self.flow.dropped if self.flow else 0

    @property
    def has_repeats(self) -> bool:
        """Whether some patient has several rows. Errors must then be clustered by patient."""
        return self.patients < self.rows

    def check_one_row_each(self, what: str, alternative: str) -> None:
        """Raise if some patient has several rows, since `what` would take each row for another patient."""
        if self.flow is not None:
            self.flow.check_one_row_each(what, alternative)

    @property
    def scales(self) -> Scales:
        assert self.known_scales is not None, "a method that reads the scales must ask for them in its Needs"
        return self.known_scales

    @property
    def site_counts(self) -> Contributors:
        """At how many sites each column varies, and each level or subgroup occurs."""
        assert self.known_site_counts is not None, "sites are not counted under differential privacy"
        return self.known_site_counts

    def contributors(self, at: Indices) -> Indices:
        """Count the sites that add to each of these cells.

        The coordinator does not know which sites have no rows, and so subtracts their number from every cell.
        """
        return np.maximum(self.coverage.contributors(at) - self.sites_without_rows, 1)

    def present_levels(self, name: str) -> list[int]:
        """List the positions of the column's levels that someone has, or of all its levels if that is not known."""
        if self.known_site_counts is None:
            levels = range(self.coverage.level_count(name))
            return [level for level in levels if (name, level) not in self.absent_levels]
        return self.known_site_counts.present_levels(self.coverage, name)

    def is_binary(self, name: str) -> bool:
        return name in self.ranges and not self.ranges[name].is_not_binary

    def is_discrete(self, name: str) -> bool:
        """Say whether a column has declared levels or, at most sites, one value in over a fifth of the rows."""
        return self.coverage.schema.of(name).kind != "number" or name in self.discrete
