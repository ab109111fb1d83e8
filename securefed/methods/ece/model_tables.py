"""The tables that describe one fitted model: all its coefficients, its arms, and its test of proportional hazards."""

import math

import numpy as np
from scipy.special import chdtrc, stdtr, stdtrit

from securefed.analysis.profile import Profile
from securefed.analysis.terms import Term
from securefed.disclosure.small_counts import whole_numbers
from securefed.methods.ece import wording
from securefed.methods.ece.individual import ArmPredictor, OutcomeModel
from securefed.methods.ece.result import ALL_TERMS, ArmCount, Coefficient, ProportionalHazards
from securefed.methods.regression.fits import Fit, Slope
from securefed.methods.regression.model import Model
from securefed.methods.regression.predictions import Predictions
from securefed.results.remarks import Remark
from securefed.results.result import finite
from securefed.tables.coverage import Coverage
from securefed.tables.schema import Column

_NOT_PROPORTIONAL = 0.01
"""The p-value below which a result warns that the treatment's hazard ratio changes over time."""


def coefficients(
    coverage: Coverage, model: Model, fit: Fit, confidence: float, with_covariates: bool
) -> list[Coefficient]:
    """Return the treatment's coefficients, and then the covariates'."""
    terms = [Term(model.treatment, level) for level in fit.levels]
    slopes = list(map(Slope, terms, fit.effects.tolist(), fit.covariance.diagonal().tolist()))
    if with_covariates:
        slopes += fit.covariates
    quantile = stdtrit(fit.interval_freedom, (1 + confidence) / 2)
    rows = []
    for (name, level), estimate, variance in slopes:
        error = math.sqrt(variance)
        is_binary_with_levels = level is None and bool(coverage.schema.of(name).levels)
        in_words = coverage.label(name, 1 if is_binary_with_levels else level)
        rows.append(
            Coefficient(
                term=in_words if name in coverage.derived else coverage.label(name, level),
                estimate=finite(estimate),
                std_error=finite(error),
                ci_low=finite(estimate - quantile * error),
                ci_high=finite(estimate + quantile * error),
                p_value=finite(2 * stdtr(fit.interval_freedom, -abs(estimate) / error)) if error else None,
                in_words=in_words,
                treatment=model.treatment,
                outcome=model.outcome,
                subgroup=_subgroup(coverage, model),
            )
        )
    return rows


def arms(profile: Profile, model: Model, fit: Fit, has_events: bool) -> list[ArmCount]:
    """Return the patients and events at each level of the treatment. Under blurring, a few events are not shown."""
    if not fit.patients_by_arm:
        return []
    coverage, levels = profile.coverage, profile.present_levels(model.treatment)
    patients = np.rint(np.take(fit.patients_by_arm, levels)).astype(int)
    if not profile.has_repeats:  # otherwise a patient may be in several arms
        patients = whole_numbers(np.take(fit.patients_by_arm, levels), fit.rows)
    events: list[int | None] = [None] * len(levels)
    if has_events and fit.events is not None and fit.events_by_arm:
        counts = whole_numbers(np.take(fit.events_by_arm, levels), round(fit.events))
        few = [0 < count < coverage.study.rules.min_differing for count in (*counts, *(patients - counts))]
        if not (coverage.study.is_blurred and any(few)):
            events = counts.tolist()
    return [
        ArmCount(coverage.label(model.treatment, level), in_arm, events_in_arm, _subgroup(coverage, model))
        for level, in_arm, events_in_arm in zip(levels, patients.tolist(), events, strict=True)
    ]


def proportional_hazards(coverage: Coverage, model: Model, fit: Fit) -> tuple[list[ProportionalHazards], list[Remark]]:
    rows, remarks = [], []
    for columns, chi_squared, freedom in fit.hazards_tests:
        p_value = float(chdtrc(freedom, chi_squared))
        term = ":".join(columns) or ALL_TERMS
        rows.append(ProportionalHazards(term, chi_squared, freedom, p_value, model.outcome, _subgroup(coverage, model)))
        if columns == coverage.sources_of(model.treatment) and p_value < _NOT_PROPORTIONAL:
            remarks.append(wording.hazards_not_proportional(model.treatment, p_value))
    return rows, remarks


def outcome_model(profile: Profile, model: Model, predictions: Predictions) -> OutcomeModel:
    """Return what a result stores for the effects of single people."""
    coverage = profile.coverage
    labels = [coverage.label(model.treatment, arm) for arm in predictions.arms]
    unseen_levels = [
        (name, level)
        for name, level in coverage.levels
        if name in model.covariates and level not in profile.present_levels(name)
    ]
    return OutcomeModel(
        outcome=model.outcome,
        terms=[(term.column, term.level) for term in predictions.terms],
        arms=list(map(ArmPredictor, labels, predictions.intercepts.tolist(), predictions.slopes.tolist())),
        is_logistic=predictions.is_logistic,
        subgroup=model.subgroup,
        unseen_levels=unseen_levels,
    )


def columns_to_predict_from(coverage: Coverage, model: Model) -> dict[str, Column]:
    """Declare the table's columns that the covariates and the subgroup are made from."""
    variables = [*model.covariates, model.subgroup[0]] if model.subgroup else model.covariates
    return {name: coverage.schema.of(name) for name in coverage.sources_of(*variables)}


def _subgroup(coverage: Coverage, model: Model) -> str | None:
    return coverage.label(*model.subgroup) if model.subgroup else None
