"""A model as it travels to the sites, and the numbers that a site makes of its rows for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from securefed.array_types import Flags, Matrix, Position
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed
from securefed.tables.schema import Schema

Family = Literal["linear", "logistic", "poisson", "cox"]

MAX_TERMS = 200


class Term(NamedTuple):
    """A column, or one level of a category set against its reference."""

    column: str
    level: int | None = None


class Model(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One regression, in which each site has its own intercept or baseline hazard."""

    family: Family
    outcome: str
    treatment: str
    covariates: tuple[str, ...] = ()
    time: str | None = None
    """For Cox, the time to the event; for Poisson, the time at risk."""
    subgroup: tuple[str, Position] | None = None
    """Only the rows with this level of this column."""
    arm: Position | None = None
    """For AIPW. A linear model is then of the outcome in this arm, and a logistic one of being in this arm."""
    arms: tuple[Position, ...] = ()
    """For AIPW: a site takes part only if it has patients in all of these."""

    @property
    def columns(self) -> tuple[str, ...]:
        optional = self.time, self.subgroup and self.subgroup[0]
        return self.treatment, self.outcome, *self.covariates, *filter(None, optional)

    @property
    def effect_columns(self) -> tuple[str, ...]:
        """The outcome, the treatment and any time: what its correction and its count of events are about."""
        return self.outcome, self.treatment, *([self.time] if self.time else [])

    def treatment_terms(self, coverage: Coverage) -> list[Term]:
        return terms_of_column(coverage.schema, self.treatment) if self.arm is None else []

    def terms(self, coverage: Coverage) -> list[Term]:
        """The treatment's come first."""
        return self.treatment_terms(coverage) + [
            term for name in self.covariates for term in terms_of_column(coverage.schema, name)
        ]

    def units(self, coverage: Coverage, exponents: list[int], terms: list[Term] | None = None) -> Matrix:
        """Sites divide each term by this power of two, which brings numbers to about one size."""
        power = dict(zip(coverage.variables, exponents, strict=True))
        terms = self.terms(coverage) if terms is None else terms
        return np.array([2.0 ** (power[term.column] * (term.level is None)) for term in terms])

    def outcome_unit(self, coverage: Coverage, exponents: list[int]) -> float:
        return float(self.units(coverage, exponents, [Term(self.outcome)])[0]) if self.family == "linear" else 1.0

    def taking_part(self, rows: Rows) -> Flags:
        """Mark the rows of the subgroup, or none if the site lacks one of the model's columns or arms."""
        if not set(self.columns) <= set(rows.columns):
            return np.zeros(len(rows), bool)
        marked = rows.among([self.subgroup[0]], [self.subgroup[1]]) if self.subgroup else np.ones(len(rows), bool)
        return marked & all((rows[self.treatment][marked] == arm).any() for arm in self.arms)

    def sample(self, rows: Rows, exponents: list[int], marked: Flags | None = None) -> Sample | None:
        """Return the rows that the model is fitted to, or these, if there are any."""
        if len(exponents) != len(rows.held):
            raise not_allowed("a parameter does not have one entry for each variable")
        if marked is None:
            marked = self.taking_part(rows)
            if self.arm is not None and self.family == "linear" and marked.any():
                marked &= rows[self.treatment] == self.arm
        if not marked.any():
            return None
        terms = self.terms(rows.coverage)
        design = np.empty((int(marked.sum()), len(terms)), order="F")
        for column, term, unit in zip(design.T, terms, self.units(rows.coverage, exponents), strict=True):
            values = rows[term.column][marked]
            column[:] = (values if term.level is None else values == term.level) / unit
        is_chance = self.arm is not None and self.family == "logistic"
        outcome = 1.0 * (rows[self.treatment] == self.arm) if is_chance else rows[self.outcome]
        outcome = outcome[marked] / self.outcome_unit(rows.coverage, exponents)
        time = rows[self.time][marked] if self.time else None
        return Sample(self.family, design, outcome, rows.weights[marked], marked, time)


@dataclass(frozen=True, eq=False, repr=False)
class Sample:
    family: Family
    design: Matrix
    outcome: Matrix
    weights: Matrix
    marked: Flags
    """Which of the site's rows these are."""
    time: Matrix | None = None


def terms_of_column(schema: Schema, name: str) -> list[Term]:
    if schema.of(name).kind != "category":
        return [Term(name)]
    return [Term(name, level) for level in range(1, len(schema[name].levels))]


def column_or_levels(name: str, levels: Sequence[str]) -> str:
    """Name a column, or only some of its levels."""
    return f"{name} being {' or '.join(levels)}" if levels else name
