"""Fits models, and returns the treatment's effects in the columns' own units."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.session import Session
from securefed.analysis.terms import Term
from securefed.array_types import Flags, Matrix
from securefed.errors import InputError
from securefed.methods.regression.cox import Trend
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import Iteration, solve, unpacked
from securefed.methods.regression.predictions import Predictions
from securefed.methods.regression.statistics import SiteFits
from securefed.option_text import option
from securefed.tables.expressions.syntax import MERGE_LEVELS


class Balance(NamedTuple):
    """How far one covariate's mean in one arm is from its mean in the reference arm, in standard deviations."""

    covariate: str
    arm: str
    difference_before: float
    difference_after: float
    """After weighting by the inverse propensities."""


class Overlap(NamedTuple):
    """How well one arm's patients can stand for everyone."""

    arm: str
    rows: int
    effective_rows: float
    """How many rows without propensity weights would be as precise."""
    unlikely: int
    """How many patients, in any arm, were very unlikely to be in this one."""


class Slope(NamedTuple):
    """A covariate's coefficient, in the columns' own units."""

    term: Term
    estimate: float
    variance: float


class HazardsTest(NamedTuple):
    """The test that the hazard ratios of some columns stay the same over time. Without columns, it is of all."""

    columns: tuple[str, ...]
    chi_squared: float
    freedom: int


@dataclass(frozen=True, eq=False)
class Fit:
    """One model's estimates of the treatment's effect."""

    levels: Sequence[int | None]
    """The treatment's level for each effect, which compares it with the first level. None stands for one unit more."""
    effects: Matrix
    covariance: Matrix
    rows: int
    freedom: float = np.inf
    """The residuals' degrees of freedom. Infinity if intervals come from the normal distribution."""
    patients: int | None = None
    """How many patients the rows are of, if that is known."""
    sites: int | None = None
    """How many sites contributed, if the sum counted them. A site with rows may have abstained."""
    events: float | None = None
    """The total of the outcome, which is the number of events if the outcome is binary or a count."""
    has_blurred_counts: bool = False
    """Whether `events`, or the rows of a subgroup or arm, are blurred."""
    remaining_blur: float | None = None
    """The variance that blurring leaves after the correction, as a share of the sampling variance. None if there was
    no correction."""
    q: float = np.nan
    """Cochran's Q for heterogeneity between the sites, or NaN if too few sites could add to it."""
    q_freedom: int = 0
    classical_errors: Matrix | None = None
    """For a linear model: the classical standard errors, which the robustness value needs."""
    risk: float | None = None
    """The share of patients with an event. Under AIPW, that share if everyone were in the reference arm."""
    unadjusted: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Under differential privacy: the covariates that vary too little to be adjusted for. Each has the levels that were
    left out, or an empty list if the whole covariate was."""
    covariates: Sequence[Slope] = ()
    """The covariates' coefficients, if the sites fitted one model together."""
    patients_by_arm: Sequence[float] = ()
    events_by_arm: Sequence[float] = ()
    """For each level of the treatment, if `Model.counts_arms` asked for them."""
    has_one_spell_each: bool = False
    """Whether each patient's rows are known to be parts of one time at risk, so that errors need no clustering."""
    hazards_tests: Sequence[HazardsTest] = ()

    # The rest is known only under AIPW.
    spread: float | None = None
    """The outcome's standard deviation."""
    balance: Sequence[Balance] = ()
    overlap: Sequence[Overlap] = ()
    share_clipped: float = 0
    """The share of patients whose propensity was so low that it was raised to a floor."""
    predictions: Predictions | None = None

    @property
    def interval_freedom(self) -> float:
        """The degrees of freedom of the t distribution for intervals. Clustered errors rest on the patients alone."""
        if self.patients is None or self.freedom == np.inf:
            return self.freedom
        return min(self.freedom, self.patients - 1)


def small_sample_factor(rows: float, patients: float, freedom: float) -> float:
    """Return the factor for a sandwich estimator that is known as CR1. With one row for each patient it is HC1."""
    return patients / max(patients - 1, 1) * (rows - 1) / freedom


def by_newton(
    session: Session, models: Sequence[Model], *, robust: bool, corrects: bool, only_for_spells: bool = False
) -> list[Fit]:
    """Fit each model as on the stacked rows.

    Args:
        only_for_spells: Use the robust errors only if some patient turns out to be at risk more than once.
    """
    iterations = solve(session, models, robust=robust, corrects=corrects)
    has_one_spell_each = only_for_spells and not any(iteration.sums["several spells"] for iteration in iterations)
    fits = [_from_iteration(session.profile, iteration, robust and not has_one_spell_each) for iteration in iterations]
    return [replace(fit, has_one_spell_each=has_one_spell_each) for fit in fits]


def in_one_sum(session: Session, models: Sequence[Model], *, corrects: bool) -> list[Fit]:
    """Average the sites' own fits, each weighted by its precision."""
    totals = session.sum(SiteFits(session.profile.scales.exponents, list(models), corrects)).value
    return [_from_site_fits(session.profile, model, sums) for model, sums in zip(models, totals, strict=True)]


def with_counts(fit: Fit, sums: Mapping[str, Any], rows: float) -> Fit:
    """Fill in whatever these totals say of the sites, the events and the correction."""
    return replace(
        fit,
        patients=round(float(sums["patients"])) if "patients" in sums else fit.patients,
        sites=int(sums["sites"]) if "sites" in sums else None,
        events=float(sums["events"]) if "events" in sums else None,
        patients_by_arm=list(sums.get("patients by arm", ())),
        events_by_arm=list(sums.get("events by arm", ())),
        has_blurred_counts=bool(sums.get("blurred counts")),
        remaining_blur=float(sums["remaining blur"] / rows) if "remaining blur" in sums else None,
    )


def with_heterogeneity(fit: Fit, profile: Profile, q: float, site_effects: float) -> Fit:
    """Fill in Cochran's Q, if enough sites added to it.

    Args:
        site_effects: How many effects the sites could estimate alone, summed over the sites.
    """
    effects = len(fit.levels)
    has_enough_sites = site_effects >= max(profile.study.min_contributors, 2) * effects
    # With several levels, a site may lack some of them, and over two sites' worth of effects is enough.
    if has_enough_sites or (effects > 1 and site_effects > 2 * effects):
        return replace(fit, q=float(q), q_freedom=round(site_effects) - effects)
    return fit


def _from_site_fits(profile: Profile, model: Model, sums: dict[str, Any]) -> Fit:
    least = profile.study.min_contributors
    if sums["sites"] < least:
        raise InputError(
            f"only {sums['sites']:.0f} sites could fit the {model.kind.label} model of {model.outcome!r} on "
            f"{model.treatment!r} alone, and {least} must; leave "
            + option("one_sum")
            + " out, so that the sites fit one model together"
        )
    kept = sums["precision"].diagonal() > 1e-9 * sums["precision"].max()
    precision = sums["precision"][np.ix_(kept, kept)]
    if np.linalg.matrix_rank(precision, rtol=1e-9) < kept.sum():
        raise InputError(
            f"no overlap: no site that could fit the model has the first level of {model.treatment!r}, with which the "
            f"other levels are compared; {MERGE_LEVELS}"
        )
    covariance = np.linalg.inv(precision)
    effects = covariance @ sums["weighted"][kept]
    q = max(sums["square"] - effects @ sums["weighted"][kept], 0)
    return _in_own_units(profile, model, kept, effects, covariance, sums | {"q": q})


def _from_iteration(profile: Profile, iteration: Iteration, robust: bool) -> Fit:
    model, sums, inverse = iteration.model, iteration.sums, iteration.inverse
    classical, factor = inverse, 1.0
    freedom = float(sums["rows"] - sums["sites"] - iteration.kept.sum())
    if model.kind.is_least_squares or (profile.has_repeats and model.kind.has_intercept):
        if freedom < 1:
            raise InputError(f"{sums['rows']:.0f} rows are too few for {iteration.subject}; use fewer covariates")
        factor = small_sample_factor(sums["rows"], sums["patients"], freedom)
    if model.kind.is_least_squares:
        classical = inverse * -2 * sums["likelihood"] / freedom
    covariance = inverse @ unpacked(sums["meat"]) @ inverse * factor if robust else classical

    size = len(model.treatment_terms(profile.coverage))
    kept = iteration.kept[:size]
    effects = iteration.coefficients[:size] + sums.get("correction", 0)
    classical_errors = np.sqrt(classical.diagonal())[:size][kept] if model.kind.is_least_squares else None
    of_treatment = covariance[:size, :size][np.ix_(kept, kept)]
    fit = _in_own_units(profile, model, kept, effects[kept], of_treatment, sums, classical_errors)

    terms, exponents = model.terms(profile.coverage), profile.scales.exponents
    units = model.outcome_unit(profile.coverage, exponents) / model.units(profile.coverage, exponents)
    slopes = map(Slope, terms, (iteration.coefficients * units).tolist(), (covariance.diagonal() * units**2).tolist())
    fit = replace(fit, covariates=list(compress(list(slopes)[size:], iteration.kept[size:])))
    if "trend" in sums and not (robust and profile.has_repeats):
        fit = replace(fit, hazards_tests=_hazards_tests(profile, iteration))
    return replace(fit, freedom=freedom) if model.kind.is_least_squares else fit


def _hazards_tests(profile: Profile, iteration: Iteration) -> list[HazardsTest]:
    """Test each column with all its levels and terms together, and then the whole model if it has several columns."""
    trend = Trend(iteration.sums["trend"], *map(unpacked, iteration.sums["trend information"]))
    columns = [profile.coverage.sources_of(term.column) for term in iteration.model.terms(profile.coverage)]
    tested = {own: iteration.kept & [other == own for other in columns] for own in columns}
    if len(tested) > 1:
        tested[()] = iteration.kept
    return [
        HazardsTest(own, trend.chi_squared(iteration.inverse, marked), int(marked.sum()))
        for own, marked in tested.items()
        if marked.any()
    ]


def _in_own_units(
    profile: Profile,
    model: Model,
    kept: Flags,
    effects: Matrix,
    covariance: Matrix,
    sums: dict[str, Any],
    classical_errors: Matrix | None = None,
) -> Fit:
    """Undo the scaling of the columns. `kept` marks the treatment's terms that have an effect."""
    coverage, exponents = profile.coverage, profile.scales.exponents
    terms = list(compress(model.treatment_terms(coverage), kept))
    if not terms:
        raise InputError(
            f"no overlap: in one subgroup, {model.treatment!r} does not vary within any site; merge subgroups"
        )
    units = model.outcome_unit(coverage, exponents) / model.units(coverage, exponents, terms)
    fit = Fit(
        [term.level for term in terms],
        effects * units,
        covariance * np.outer(units, units),
        round(float(sums["rows"])),
        classical_errors=None if classical_errors is None else classical_errors * units,
        risk=None if model.kind.is_least_squares else float(sums["events"] / sums["rows"]),
    )
    return with_heterogeneity(with_counts(fit, sums, sums["rows"]), profile, sums["q"], sums["rank"])
