"""Which sites hold which of a question's columns. This is public, since the study lists each site's columns.

A *cell* here is one entry of a covariance or a tensor, named by its columns. See `tensor_cells.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import compress, product

import numpy as np

from securefed.array_types import Flags, Indices, Matrix
from securefed.errors import InputError, StudyError, quoted
from securefed.forking import cached_property
from securefed.names import find, listed
from securefed.option_text import option
from securefed.protocol.question import Question
from securefed.tables.cell_contributors import check_contributors
from securefed.tables.expressions.derived import Bands, DerivedColumn
from securefed.tables.expressions.filters import Filter, parse_filter
from securefed.tables.expressions.terms import parse_term, variable_name
from securefed.tables.questions import columns_of, filter_of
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
    derived: Mapping[str, DerivedColumn] = field(default_factory=dict)
    """The variables that are not in the study, and that each site derives from its columns."""
    row_filter: Filter | None = None

    @staticmethod
    @lru_cache(maxsize=4)
    def of(study: Study, columns: tuple[str, ...] = (), partial_sites: bool = True, where: str = "") -> Coverage:
        """Return the coverage of these columns, or of all the study's columns if none are named.

        Without `partial_sites`, a site that lacks any of the columns counts as holding none of them. So does a site
        that lacks a column of the filter `where`.
        """
        if not study.columns:
            raise StudyError(
                "the study lists no columns, so it allows no statistics of tables; make a study that names the "
                "sites' columns"
            )
        variables = tuple(dict.fromkeys(columns or study.holding))
        if len(variables) > MAX_VARIABLES:
            raise InputError(
                f"{len(variables)} columns are more than the limit of {MAX_VARIABLES} for one analysis; choose fewer "
                "with " + option("columns")
            )
        derived = {name: _derived_column(study, name) for name in variables if name not in study.holding}
        _check_cut_in_one_way(derived.values())
        row_filter = parse_filter(where, list(study.holding), study.schema) if where else None
        of_filter = row_filter.columns if row_filter else ()
        needed = [{*(derived[name].sources if name in derived else [name]), *of_filter} for name in variables]
        by_site = (set(study.columns[site]) for site in study.site_names)
        held = np.array([[sources <= own for sources in needed] for own in by_site], bool)
        if not partial_sites:
            held &= held.all(axis=1, keepdims=True)
        return Coverage(study, variables, held, derived, row_filter)

    @staticmethod
    def of_question(study: Study, question: Question, partial_sites: bool) -> Coverage:
        return Coverage.of(study, columns_of(question), partial_sites, filter_of(question))

    def for_sites(self, partial_sites: bool) -> Coverage:
        """Return the coverage of the same question, with or without the sites that lack some of its columns."""
        return Coverage.of(self.study, self.variables, partial_sites, self.where)

    def is_same(self, other: Coverage) -> bool:
        """Say whether another coverage in the same study has the same columns, held by the same sites."""
        is_same_question = (self.variables, self.row_filter) == (other.variables, other.row_filter)
        return is_same_question and np.array_equal(self.held, other.held)

    @cached_property
    def schema(self) -> Schema:
        """The study's schema, and the declarations of the derived columns."""
        if not self.derived:
            return self.study.schema
        return Schema({**self.study.schema, **{name: column.declaration for name, column in self.derived.items()}})

    @property
    def where(self) -> str:
        """The filter's text, which is empty if there is no filter."""
        return str(self.row_filter or "")

    @property
    def has_expressions(self) -> bool:
        """Whether the question has a term or a filter."""
        return bool(self.derived or self.row_filter)

    def sources_of(self, *names: str) -> tuple[str, ...]:
        """List the study's columns that these variables are, or are derived from."""
        sources: list[str] = []
        for name in names:
            sources += self.derived[name].sources if name in self.derived else [name]
        return tuple(dict.fromkeys(sources))

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The study's columns behind all the variables. Without terms, these are the variables."""
        return self.sources_of(*self.variables)

    @property
    def takes_part(self) -> Flags:
        """Marks the sites that contribute at least one column."""
        return np.asarray(self.held.any(axis=1))

    @property
    def sites_taking_part(self) -> int:
        return int(self.takes_part.sum())

    @property
    def is_category(self) -> Flags:
        """Marks the columns that are categories. A binary column is not a category."""
        return np.array([self.schema.of(name).kind == "category" for name in self.variables], bool)

    @property
    def categories(self) -> list[str]:
        return list(compress(self.variables, self.is_category))

    @cached_property
    def levels(self) -> list[tuple[str, int]]:
        """Every level of every category, as (column, position of the level). Binary columns are not listed."""
        return [(name, position) for name in self.categories for position in range(len(self.schema[name].levels))]

    @cached_property
    def columns_and_levels(self) -> list[tuple[str, int | None]]:
        """All that the disclosure rules count: each column as (name, None), and then each of `levels`.

        For the columns age and ward that is [("age", None), ("ward", None), ("ward", 0), ("ward", 1), ("ward", 2)].
        """
        return [*((name, None) for name in self.variables), *self.levels]

    @property
    def fewest_sites(self) -> int:
        """How many sites must have people in a level or subgroup. One site may always lack it, as small sites do."""
        return min(self.study.min_contributors, len(self.held) - 1)

    def level_count(self, name: str) -> int:
        """Return how many levels a column has. One without declared levels is taken to have two: 0 and 1."""
        return len(self.schema.of(name).levels) or 2

    def level_name(self, name: str, position: int) -> str:
        """Return the declared name of a level, or its position if the column declares no levels."""
        levels = self.schema.of(name).levels
        return str(levels[position]) if levels else str(position)

    def subgroups(self, names: Sequence[str]) -> list[tuple[int, ...]]:
        """List every combination of these columns' levels."""
        return list(product(*(range(self.level_count(name)) for name in names))) if names else []

    def label(self, name: str, level: int | None) -> str:
        """Name a column or one of its levels for a message, as in "age" or "ward = north"."""
        if level is None and self.schema.of(name).levels:
            return name
        if name in self.derived:
            return self.derived[name].label if level is None else self.derived[name].label_of_level(level)
        return name if level is None else f"{name} = {self.level_name(name, level)}"

    def held_by(self, site: str) -> tuple[str, ...]:
        """List the question's columns that one site holds."""
        return tuple(compress(self.variables, self.held[self.study.numbers[site] - 1]))

    @cached_property
    def is_complete(self) -> bool:
        """Whether every site holds every column."""
        return bool(self.held.all())

    def groups(self, at: Indices) -> tuple[Flags, Indices]:
        """Group the cells by which sites hold all of their columns. Cells of one group are sums over the same rows.

        Returns:
            A [group, site] mark of the sites in each group, and the number of each cell's group.
        """
        if self.is_complete:
            return self.held.T[: min(len(at), 1)], np.zeros(len(at), np.intp)
        # Each set of sites is packed into bytes, since sorting those is much faster than sorting rows of flags.
        packed = np.packbits(self.held.T, axis=1)
        patterns = np.ascontiguousarray(np.bitwise_and.reduce(packed[at], axis=1))
        keys = patterns.view(f"V{packed.shape[1]}").reshape(-1)
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return np.unpackbits(patterns[first], axis=1, count=len(self.held)).astype(bool), group

    def contributors(self, at: Indices) -> Indices:
        """For each cell, count the sites that hold all of its columns."""
        sites, group = self.groups(at)
        return np.asarray(sites.sum(axis=1)[group])

    def denominators(self, at: Indices) -> tuple[Matrix, Indices]:
        """Return zeros in the shape of `Rows.denominators`, and for each cell the position of its row count there."""
        sites, group = self.groups(at)
        return np.zeros(len(sites)), group

    def check_readable(self, statistic: str, named: Sequence[str], kinds: Sequence[str]) -> None:
        """Raise unless the question has every column that a statistic names, and only kinds that it can read."""
        for name in listed(named):
            find(name, self.variables)
        for name in self.variables:
            if (kind := self.schema.of(name).kind) not in kinds:
                raise InputError(
                    f"{name!r} is a {kind}, which the statistic {statistic!r} cannot read; leave that column out",
                    "not-allowed",
                )

    def check_pairs(self) -> None:
        """Raise unless enough sites hold each pair of columns, as a covariance needs."""
        pairs = cells(len(self.variables), 2)
        counts = self.contributors(pairs)
        if (counts == 0).any():
            raise InputError(
                f"no site holds both of {self._name(pairs[counts == 0])}, so their covariance cannot be found; leave "
                "out one column of each such pair, or add a site that holds both. If the sites have the same patients, "
                "name their identifier with " + option("link")
            )
        check_contributors(self.study, counts, lambda short: self._name(pairs[short]))

    def names(self, marked: Flags) -> str:
        """List the marked columns for a message."""
        return quoted(name for name, is_marked in zip(self.variables, marked, strict=True) if is_marked)

    def _name(self, pairs: Indices) -> str:
        """Name pairs of columns that too few sites hold. If too few hold a column at all, name just that column."""
        singles = [first for first, second in pairs if first == second]
        named: list[object] = [self.variables[column] for column in singles]
        for first, second in pairs:
            if first not in singles and second not in singles:
                named.append((self.variables[first], self.variables[second]))
        return quoted(named)


def _check_cut_in_one_way(columns: Iterable[DerivedColumn]) -> None:
    """Two sets of bands on one column could overlap in a single patient."""
    cut_as: dict[str, Bands] = {}
    for bands in (bands for column in columns for bands in column.bands):
        if cut_as.setdefault(bands.of.name, bands) != bands:
            raise InputError(
                f"{bands.of.name!r} is cut in two ways, as {cut_as[bands.of.name]} and as {bands}; use the same cut "
                "points wherever one question cuts it",
                "not-allowed",
            )


def _derived_column(study: Study, name: str) -> DerivedColumn:
    """Read a variable that is not in the study. It has only one spelling, since its name labels its noise."""
    columns = list(study.holding)
    try:
        first, *others = parse_term(name, columns, study.schema)
    except InputError as error:
        raise InputError(error.advice, "not-allowed") from None
    if others or variable_name(first, columns) != name:
        raise InputError(f"{name!r:.200} is neither a column of the study nor one derived column", "not-allowed")
    return first
