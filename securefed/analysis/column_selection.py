"""Which columns an analysis reads."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from securefed.errors import InputError, quoted
from securefed.names import find, key, listed
from securefed.tables.expressions.filters import Filter, parse_filter
from securefed.tables.expressions.syntax import has_operators, possible_columns
from securefed.tables.expressions.terms import sources_of_term
from securefed.tables.questions import Columns
from securefed.tables.schema import Schema
from securefed.tables.study import Study


@dataclass(frozen=True)
class ColumnSelection:
    """What a method says about the columns that it needs. The user's `columns=` and `exclude=` apply as well."""

    named: Sequence[str] = ()
    """The columns that the analysis is about, such as a treatment. They are read whatever their kind."""
    terms: Sequence[str] = ()
    """Further variables, each of which is a term unless some column has that very name. See `with_terms`."""
    where: str = ""
    """The filter. Its columns are read, but are not variables for that reason."""
    only_named: bool = False
    """Whether no other columns are needed. The others are then neither read nor released."""
    narrow: Callable[[Sequence[str], Sequence[str]], Sequence[str]] | None = None
    """With `only_named`, if some names may not be columns at all: a function that picks the needed columns.

    It gets the columns that can be analysed, and all the columns that the tables have.
    """
    in_given_order: bool = False
    """Keep the columns in the order in which the caller listed them, and not in that of the study or the files."""
    kinds: Sequence[str] | None = None
    """The kinds of the other columns that are read. By default, the kinds that all the statistics can read."""
    by_level: Sequence[str] = ()
    """Columns of which the method picks one level itself. In one process their levels are found, even among numbers."""
    why_left_out: str = "this method reads no column of that kind"
    """For the note on a column of another kind. It completes "... was left out, since "."""

    def with_terms(self, names: Sequence[Any]) -> tuple[ColumnSelection, list[Any]]:
        """Add the names that may be terms to `terms`, and return the other names."""
        terms = [name for name in names if isinstance(name, str) and has_operators(name)]
        return replace(self, terms=[*self.terms, *terms]), [name for name in names if name not in terms]

    @property
    def possible_sources(self) -> list[str]:
        """Whatever the terms and the filter may need from tables that have not been opened yet."""
        return [*self.terms, *(name for text in (*self.terms, self.where) for name in possible_columns(text))]

    def sources(self, columns: Sequence[str], schema: Schema) -> tuple[list[str], Filter | None]:
        """Return the columns that the terms read, and the filter. Raise if a term or the filter is wrong."""
        of_terms = [name for term in self.terms for name in sources_of_term(term, columns, schema)]
        return of_terms, parse_filter(self.where, columns, schema) if self.where else None

    def of_other_kinds(self, schema: Schema, chosen: Any) -> list[str]:
        """List the columns that are left out for their kind, because neither the method nor `chosen` names them."""
        named = set(map(key, [*self.named, *self.terms, *listed(chosen or ())]))
        return [name for name in schema if key(name) not in named and schema[name].kind not in (self.kinds or ())]

    def in_study(self, study: Study, chosen: Any, exclude: Any) -> tuple[Columns, list[str]]:
        """Return the study's columns that the analysis reads, and those that are left out for their kind.

        Args:
            chosen, exclude: The user's `columns=`, or None, and `exclude=`.
        """
        names = list(study.holding)
        left_out = self.of_other_kinds(study.schema, chosen)
        excluded = {find(name, names) for name in (*listed(exclude), *left_out)}
        wanted = self.named if self.only_named else names
        if self.narrow:
            available = {find(name, names) for name in listed(chosen or names)} - excluded
            wanted = self.narrow([names[at] for at in sorted(available)], names)
        if chosen is not None:
            wanted = listed(chosen)
        kept = {find(name, names) for name in wanted} - excluded
        if not (kept or self.terms):
            raise InputError(f"no column is left to analyse; choose among the study's columns, {quoted(names)}")
        return tuple(names[at] for at in sorted(kept)), left_out

    def ordered(self, columns: Columns, chosen: Any, of_terms: Mapping[str, Columns]) -> Columns:
        if not self.in_given_order:
            return columns
        names = [*listed(chosen or ()), *self.named, *columns]
        given = [key(variable) for name in names for variable in of_terms.get(name, [name])]
        return tuple(sorted(columns, key=lambda name: given.index(key(name))))
