"""A regression as the coordinator describes it to the sites, and the sample that a site makes of its rows for it."""

from __future__ import annotations

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed.analysis.terms import Term, terms_of_column
from securefed.array_types import Flags, Matrix, Position
from securefed.errors import unknown
from securefed.methods.regression.families import FAMILIES, LOGISTIC, Family
from securefed.methods.regression.sample import Sample
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Rows, not_allowed

_CODINGS = {0, 1}, {1, 2}


class Model(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One regression of an outcome on a treatment and covariates, with an intercept or baseline hazard for each site.

    Its `repr` labels the noise in a site's answers. Renaming the class or a field would give a repeated question new
    noise, which the coordinator could average away.
    """

    family: str
    """A name in `FAMILIES`."""
    outcome: str
    treatment: str
    covariates: tuple[str, ...] = ()
    time: str | None = None
    """The column of times to the event, or of times at risk, if the family takes one."""
    subgroup: tuple[str, Position] | None = None
    """A column and one of its levels. Only the rows with that level are used."""
    arm: Position | None = None
    """A level of the treatment, for the two models that AIPW fits for each arm. The linear one models the outcome of
    the patients in this arm, and the logistic one models whether a patient is in this arm."""
    arms: tuple[Position, ...] = ()
    """For AIPW: a site takes part only if it has patients at all these levels of the treatment."""
    event: Position | None = None
    """The outcome's level or number that counts as 1, while all others count as 0. None takes the outcome as it is."""
    no_event: Position | None = None
    """With `event`, for an outcome without declared levels: the only other number that it may hold."""
    start: str | None = None
    """The column of times after which each row is at risk. Without it, all rows are at risk from the beginning."""
    is_of_outcome: bool = False
    """With `arm`: a logistic model is of the outcome of the patients in this arm, as a linear one is."""
    counts_arms: bool = False
    """Whether the counts of patients and events are also wanted for each level of the treatment."""

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise ValueError(unknown("family", self.family, FAMILIES))
        if self.no_event is not None and {self.event, self.no_event} not in _CODINGS:
            raise ValueError("an outcome without levels must be coded as 0 and 1, or as 1 and 2")

    @property
    def kind(self) -> Family:
        """The object that `family` names."""
        return FAMILIES[self.family]

    @property
    def is_propensity_model(self) -> bool:
        """Whether this is AIPW's model of being in an arm."""
        return self.arm is not None and self.kind is LOGISTIC and not self.is_of_outcome

    def for_arm(self, arm: int) -> Model:
        """Return AIPW's model of the outcome in one arm."""
        return replace(self, arm=arm, is_of_outcome=self.kind is LOGISTIC)

    @property
    def columns(self) -> tuple[str, ...]:
        columns = [self.treatment, self.outcome, *self.covariates]
        columns += [name for name in (self.time, self.start) if name]
        if self.subgroup:
            columns.append(self.subgroup[0])
        return tuple(columns)

    @property
    def effect_columns(self) -> tuple[str, ...]:
        """The outcome, the treatment and any time: the columns that an exact correction or count of events reads."""
        if self.time:
            return self.outcome, self.treatment, self.time
        return self.outcome, self.treatment

    @property
    def splitting_columns(self) -> tuple[str, ...]:
        """The columns by whose levels the rows are split: that of the subgroup and, for AIPW, the treatment."""
        columns = []
        if self.subgroup:
            columns.append(self.subgroup[0])
        if self.arms or self.arm is not None:
            columns.append(self.treatment)
        return tuple(columns)

    def treatment_terms(self, coverage: Coverage) -> list[Term]:
        """In AIPW's models of one arm, the treatment is no term."""
        if self.arm is not None:
            return []
        return terms_of_column(coverage.schema, self.treatment)

    def terms(self, coverage: Coverage) -> list[Term]:
        """List the treatment's terms, and then the covariates' terms."""
        terms = self.treatment_terms(coverage)
        for name in self.covariates:
            terms += terms_of_column(coverage.schema, name)
        return terms

    def units(self, coverage: Coverage, exponents: list[int], terms: list[Term] | None = None) -> Matrix:
        """Return the power of two by which the sites divide each term, so that all terms are of about one size."""
        exponent = dict(zip(coverage.variables, exponents, strict=True))
        if terms is None:
            terms = self.terms(coverage)
        return np.array([2.0 ** exponent[term.column] if term.level is None else 1.0 for term in terms])

    def outcome_unit(self, coverage: Coverage, exponents: list[int]) -> float:
        """Return the power of two by which the sites divide the outcome. Events are not scaled."""
        if not self.kind.is_least_squares:
            return 1.0
        return float(self.units(coverage, exponents, [Term(self.outcome)])[0])

    def outcome_values(self, rows: Rows) -> Matrix:
        return event_values(rows, self.outcome, self.event, self.no_event)

    def taking_part(self, rows: Rows) -> Flags:
        """Mark the site's rows that are in the subgroup, or none if the site lacks a column or an arm of the model."""
        if not set(self.columns) <= set(rows.columns):
            return np.zeros(len(rows), bool)
        marked = np.ones(len(rows), bool)
        if self.subgroup:
            marked = rows[self.subgroup[0]] == self.subgroup[1]
        has_every_arm = all((rows[self.treatment][marked] == arm).any() for arm in self.arms)
        return marked & has_every_arm

    def sample(self, rows: Rows, exponents: list[int], marked: Flags | None = None) -> Sample | None:
        """Return the sample to which the model is fitted, or that of the `marked` rows. None if it would be empty."""
        if len(exponents) != len(rows.held):
            raise not_allowed("a parameter does not have one entry for each variable")
        if marked is None:
            marked = self.taking_part(rows)
            if self.arm is not None and not self.is_propensity_model and marked.any():
                marked &= rows[self.treatment] == self.arm
        if not marked.any():
            return None
        terms = self.terms(rows.coverage)
        design = np.empty((int(marked.sum()), len(terms)), order="F")
        for column, term, unit in zip(design.T, terms, self.units(rows.coverage, exponents), strict=True):
            values = rows[term.column][marked]
            column[:] = (values if term.level is None else values == term.level) / unit
        outcome = rows[self.treatment] == self.arm if self.is_propensity_model else self.outcome_values(rows)
        scaled_outcome = outcome[marked] / self.outcome_unit(rows.coverage, exponents)
        time, start = (rows[name][marked] if name else None for name in (self.time, self.start))
        return Sample(design, scaled_outcome, rows.weights[marked], marked, rows.patients.among(marked), time, start)


def event_values(rows: Rows, outcome: str, event: int | None, no_event: int | None) -> Matrix:
    """Return an outcome, as 0 and 1 if an event is named.

    The rules count the people at each declared level, but not at each value of a number. So a number must have just
    the two values. Otherwise the coordinator could make one person's value the event.
    """
    values = rows[outcome]
    if event is None:
        return values
    has_two_values = {event, no_event} in _CODINGS and np.isin(values, (event, no_event or 0)).all()
    if not (rows.coverage.schema.of(outcome).levels or has_two_values):
        raise not_allowed("an event needs an outcome with declared levels, or with only two values")
    return np.asarray(values == event, float)
