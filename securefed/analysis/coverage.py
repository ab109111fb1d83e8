"""Which sites hold which variables. This is public: it is in the study."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from securefed.analysis.arrays import Flags, Indices
from securefed.analysis.cells import cells
from securefed.errors import InputError, StudyError, quoted
from securefed.federation.study import Study

MAX_VARIABLES = 300


@dataclass(frozen=True, eq=False)
class Coverage:
    """`held[site, variable]` says whether the site holds the variable."""

    variables: tuple[str, ...]
    held: Flags

    @classmethod
    def of(cls, study: Study) -> Coverage:
        if not study.columns:
            raise StudyError("the study lists no columns, so it allows no statistics of tables")
        variables = tuple(dict.fromkeys(name for site in study.site_names for name in study.columns[site]))
        if len(variables) < 2:
            raise InputError(
                f"at least two numeric columns are needed, but the sites hold {quoted(variables) or 'none'}"
            )
        if len(variables) > MAX_VARIABLES:
            raise InputError(f"{len(variables)} columns are more than the limit of {MAX_VARIABLES}; select some")
        by_site = (set(study.columns[site]) for site in study.site_names)
        return cls(variables, np.array([[name in held for name in variables] for held in by_site]))

    @cached_property
    def is_complete(self) -> bool:
        return bool(self.held.all())

    def groups(self, at: Indices) -> tuple[Flags, Indices]:
        """Group cells by the sites that hold them. Return each group's sites, and each cell's group."""
        if self.is_complete:
            return self.held.T[: min(len(at), 1)], np.zeros(len(at), np.intp)
        packed = np.packbits(self.held.T, axis=1)
        patterns = np.ascontiguousarray(np.bitwise_and.reduce(packed[at], axis=1))
        keys = patterns.view(f"V{packed.shape[1]}").reshape(-1)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return np.unpackbits(patterns[first], axis=1, count=len(self.held)).astype(bool), group

    def contributors(self, at: Indices) -> Indices:
        """Count the sites that hold all of each cell's variables."""
        sites, group = self.groups(at)
        return np.asarray(sites.sum(axis=1)[group])

    def check_pairs(self, min_contributors: int) -> None:
        pairs = cells(len(self.variables), 2)
        counts = self.contributors(pairs)
        if (counts == 0).any():
            raise InputError(
                f"no site holds both of {self._name(pairs[counts == 0])}; leave out one column of each such pair, "
                "or add a site that holds both"
            )
        if (counts < min_contributors).any():
            raise InputError(
                f"rule of contributors per cell: fewer than {min_contributors} sites hold "
                f"{self._name(pairs[counts < min_contributors])}, so a sum would show their own statistics; "
                f"leave those columns out, or allow it with min_contributors={counts.min()}",
                "too-few-holders",
            )

    def names(self, marked: Flags) -> str:
        return quoted(name for name, is_marked in zip(self.variables, marked, strict=True) if is_marked)

    def _name(self, pairs: Indices) -> str:
        """Name the pairs, or just the column where it is short of sites by itself."""
        alone = pairs[pairs[:, 0] == pairs[:, 1], 0]
        named = [self.variables[a] for a in alone]
        return quoted([*named, *((self.variables[a], self.variables[b]) for a, b in pairs if not {a, b} & set(alone))])
