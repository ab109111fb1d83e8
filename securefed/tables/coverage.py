"""Which sites hold which variables. This is public: it is in the study."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import compress, product

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, StudyError, quoted
from securefed.names import find, listed
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.schema import Schema
from securefed.tables.study import Study
from securefed.tables.tensor_cells import cells

MAX_VARIABLES = 300


@dataclass(frozen=True, eq=False)
class Coverage:
    """The columns that a question reads, and the sites that hold them. It holds nothing secret."""

    study: Study
    variables: tuple[str, ...]
    """The columns, in the order in which every statistic takes them."""
    held: Flags
    """[site, variable]: whether the site contributes that column."""

    @staticmethod
    @lru_cache(maxsize=4)
    def of(study: Study, columns: tuple[str, ...] = (), partial_sites: bool = True) -> Coverage:
        """Take these columns, or all. Without `partial_sites`, a site that lacks one counts as holding none."""
        if not study.columns:
            raise StudyError("the study lists no columns, so it allows no statistics of tables")
        variables = tuple(dict.fromkeys(columns or study.holding))
        if len(variables) > MAX_VARIABLES:
            raise InputError(f"{len(variables)} columns are more than the limit of {MAX_VARIABLES}; select some")
        by_site = (set(study.columns[site]) for site in study.site_names)
        held = np.array([[name in own for name in variables] for own in by_site], bool)
        return Coverage(study, variables, held if partial_sites else held & held.all(axis=1, keepdims=True))

    def is_same(self, other: Coverage) -> bool:
        """Of two coverages in one study."""
        return self.variables == other.variables and np.array_equal(self.held, other.held)

    @property
    def schema(self) -> Schema:
        return self.study.schema

    @cached_property
    def levels(self) -> list[tuple[str, int]]:
        """Each category's name with the position of each of its levels. A binary column counts as one number."""
        categories = [name for name in self.variables if self.schema.of(name).kind == "category"]
        return [(name, position) for name in categories for position in range(len(self.schema[name].levels))]

    @cached_property
    def columns_and_levels(self) -> list[tuple[str, int | None]]:
        """Each variable with None, and then `levels`."""
        return [*((name, None) for name in self.variables), *self.levels]

    @property
    def fewest_sites(self) -> int:
        """That must have a level or subgroup. One site may always lack it, as a small one often does."""
        return min(self.study.min_contributors, len(self.held) - 1)

    def level_count(self, name: str) -> int:
        """A column without levels can still split the rows, if it is 0 or 1 throughout."""
        return len(self.schema.of(name).levels) or 2

    def level_name(self, name: str, position: int) -> str:
        return str(levels[position]) if (levels := self.schema.of(name).levels) else str(position)

    def subgroups(self, names: Sequence[str]) -> list[tuple[int, ...]]:
        """List every combination of these columns' levels."""
        return list(product(*(range(self.level_count(name)) for name in names))) if names else []

    def label(self, name: str, level: int | None) -> str:
        """Name a column, or one of its levels."""
        return name if level is None else f"{name} = {self.level_name(name, level)}"

    def held_by(self, site: str) -> tuple[str, ...]:
        return tuple(compress(self.variables, self.held[self.study.numbers[site] - 1]))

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

    def denominators(self, at: Indices) -> tuple[Matrix, Indices]:
        """Return zeros shaped like the sites' row counts for these cells, and each cell's place in them."""
        sites, group = self.groups(at)
        return np.zeros(len(sites)), group

    def check_readable(self, statistic: str, named: Sequence[str], kinds: Sequence[str]) -> None:
        """Require the columns that a statistic names to be among these, and these to be of kinds that it reads."""
        for name in listed(named):
            find(name, self.variables)
        for name in self.variables:
            if (kind := self.schema.of(name).kind) not in kinds:
                raise InputError(f"{name!r} is a {kind}, which {statistic!r} cannot read; leave it out", "not-allowed")

    def check_pairs(self) -> None:
        pairs = cells(len(self.variables), 2)
        counts = self.contributors(pairs)
        if (counts == 0).any():
            raise InputError(
                f"no site holds both of {self._name(pairs[counts == 0])}; leave out one column of each such pair, "
                "or add a site that holds both"
            )
        check_contributors(self.study, counts, lambda short: self._name(pairs[short]))

    def names(self, marked: Flags) -> str:
        return quoted(name for name, is_marked in zip(self.variables, marked, strict=True) if is_marked)

    def _name(self, pairs: Indices) -> str:
        """Name the pairs, or just the column where it is short of sites by itself."""
        alone = pairs[pairs[:, 0] == pairs[:, 1], 0]
        named = [self.variables[a] for a in alone]
        return quoted([*named, *((self.variables[a], self.variables[b]) for a, b in pairs if not {a, b} & set(alone))])
