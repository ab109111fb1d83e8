"""The coordinator's side of augmented inverse probability weighting (AIPW).

For each arm of the treatment, AIPW fits a linear or logistic model of the outcome, and a logistic model of the
propensity to be in that arm. One more sum gives the arms' means, and a last one their errors.
`weighting.py` has the sites' side.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from securefed.analysis.profile import Profile
from securefed.analysis.session import Session
from securefed.array_types import Matrix
from securefed.errors import InputError, quoted
from securefed.methods.regression import predictions
from securefed.methods.regression.families import LOGISTIC
from securefed.methods.regression.fits import (
    Balance,
    Fit,
    Overlap,
    small_sample_factor,
    with_counts,
    with_heterogeneity,
)
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import Iteration, solve
from securefed.methods.regression.weighting import Slopes, WeightedOutcomes
from securefed.option_text import option

_NO_OVERLAP = 0.25
"""If a larger share of the patients' propensities is at the floor, no effect is estimated."""


@dataclasses.dataclass(frozen=True)
class ArmModels:
    """The fitted models behind one effect."""

    model: Model
    outcomes: list[Iteration]
    propensities: list[Iteration]
    """With two arms there is only the second arm's model, since the first arm's is its mirror image."""

    def slopes(self) -> Slopes:
        propensities = [iteration.coefficients for iteration in self.propensities]
        if len(propensities) == 1:
            propensities = [-propensities[0], propensities[0]]
        outcomes = [iteration.coefficients for iteration in self.outcomes]
        return Slopes([slopes.tolist() for slopes in outcomes], [slopes.tolist() for slopes in propensities])

    def through_slopes(self, means: dict[str, Any]) -> Slopes:
        """Return how a patient's scores move each arm's mean, by way of the fitted slopes."""
        propensities = self.propensities
        if len(propensities) == 1:
            propensities = [propensities[0], propensities[0]]
        return Slopes(_times_inverse(self.outcomes, means["outcome"]), _times_inverse(propensities, means["chance"]))


def doubly_robust(session: Session, fitted: Sequence[ArmModels], *, corrects: bool) -> list[Fit]:
    """Estimate each average effect over all patients, from the models that `fit_arms` returned."""
    profile, models = session.profile, [arms.model for arms in fitted]
    asked = WeightedOutcomes(profile.scales.exponents, models, [arms.slopes() for arms in fitted])
    means = session.sum(asked).value
    for model, sums in zip(models, means, strict=True):
        if _share_clipped(sums) > _NO_OVERLAP:
            raise InputError(
                f"no overlap: {quoted(profile.coverage.sources_of(*model.covariates))} almost determine "
                f"{model.treatment!r} for {_share_clipped(sums):.0%} of the patients; select the patients who could "
                "get either treatment with " + option("where")
            )
    effects = [(sums["means"][1:] - sums["means"][0]) / sums["weighted people"].sum() for sums in means]
    predictors = [
        predictions.slopes_for_prediction(profile, arms.outcomes, sums["weighted people"], sums["sites"])
        for arms, sums in zip(fitted, means, strict=True)
    ]

    asked = replace(
        asked,
        through_slopes=[arms.through_slopes(sums) for arms, sums in zip(fitted, means, strict=True)],
        effects=[of_model.tolist() for of_model in effects],
        corrects=corrects,
        predictors=[slopes.tolist() for slopes in predictors],
    )
    errors = session.sum(asked).value
    return [_fit(profile, *of_model) for of_model in zip(models, effects, means, errors, predictors, strict=True)]


def check_errors_are_allowed(session: Session, fitted: Sequence[ArmModels]) -> None:
    """Raise if a rule would refuse the sum for the errors, which has higher products than the models' own sums."""
    models, slopes = [arms.model for arms in fitted], [arms.slopes() for arms in fitted]
    effects = [[0.0] * (len(model.arms) - 1) for model in models]
    asked = WeightedOutcomes(session.profile.scales.exponents, models, slopes, through_slopes=slopes, effects=effects)
    session.check_strictly(replace(asked, predictors=[each.outcome for each in slopes]))


def fit_arms(session: Session, models: Sequence[Model]) -> list[ArmModels]:
    """Fit the models of the outcome and of the propensity. Each of `models` has the family of its outcome."""
    models = [replace(model, arms=tuple(session.profile.present_levels(model.treatment))) for model in models]

    def outcome_models(model: Model) -> list[Model]:
        return [model.for_arm(arm) for arm in model.arms]

    def propensity_models(model: Model) -> list[Model]:
        arms = model.arms[1:] if len(model.arms) == 2 else model.arms
        return [replace(model, family=LOGISTIC.name, arm=arm) for arm in arms]

    needed = list(dict.fromkeys(one for model in models for one in outcome_models(model) + propensity_models(model)))
    solved = dict(zip(needed, solve(session, needed, robust=False, with_errors=False), strict=True))
    return [
        ArmModels(
            model, [solved[one] for one in outcome_models(model)], [solved[one] for one in propensity_models(model)]
        )
        for model in models
    ]


def _times_inverse(iterations: list[Iteration], gradients: Matrix) -> list[list[float]]:
    return [(one.inverse @ gradient).tolist() for one, gradient in zip(iterations, gradients, strict=True)]


def _share_clipped(means: dict[str, Any]) -> float:
    return float(means["clipped"].sum() / means["patients"])


def _fit(
    profile: Profile, model: Model, effects: Matrix, means: dict[str, Any], errors: dict[str, Any], predictors: Matrix
) -> Fit:
    coverage = profile.coverage
    rows = float(means["weighted people"].sum())
    unit = model.outcome_unit(coverage, profile.scales.exponents)
    terms = [coverage.label(*term) for term in model.for_arm(0).terms(coverage)]
    arms = [coverage.level_name(model.treatment, arm) for arm in model.arms]
    *term_spreads, outcome_spread = np.sqrt(means["squares"] / (rows - means["sites"]))
    freedom = max(rows - len(arms) * len(terms), rows / 2)  # the sites allow for their own intercepts
    is_category = coverage.schema.of(model.treatment).kind == "category"
    is_risk = profile.is_binary(model.outcome) or model.event is not None
    corrected = effects + errors.get("correction", 0) / rows
    arm_means = means["means"][0] / rows + np.append(0, corrected)
    fit = Fit(
        list(model.arms[1:]) if is_category else [None],
        corrected * unit,
        errors["meat"]
        * (unit / rows) ** 2
        * small_sample_factor(rows, rows * means["patients"] / means["rows"], freedom),
        round(float(means["rows"])),
        risk=float(means["means"][0] / rows * unit) if is_risk else None,
        spread=float(outcome_spread * unit),
        balance=_balance(terms, term_spreads, arms, means),
        overlap=_overlap(arms, means),
        share_clipped=_share_clipped(means),
        predictions=predictions.with_intercepts(profile, model, predictors, errors["predictors"], arm_means),
    )
    fit = with_counts(fit, means | errors, rows)
    # The sites took their deviations from the average effect, but Q takes them from the mean weighted by precision.
    q = errors["q"] - errors["deviation"] @ np.linalg.solve(errors["precision"], errors["deviation"])
    return with_heterogeneity(fit, profile, max(q, 0), means["sites"] * len(effects))


def _balance(terms: list[str], spreads: list[float], arms: list[str], means: dict[str, Any]) -> list[Balance]:
    before = means["plain"] / means["weighted people"][:, None]
    after = means["weighted"] / means["weights"][:, None]
    balance = []
    for arm in range(1, len(arms)):
        for at, (term, spread) in enumerate(zip(terms, spreads, strict=True)):
            if spread > 0:
                differences = (float((table[arm, at] - table[0, at]) / spread) for table in (before, after))
                balance.append(Balance(term, arms[arm], *differences))
    return balance


def _overlap(arms: list[str], means: dict[str, Any]) -> list[Overlap]:
    effective_rows = means["weights"] ** 2 / means["squared weights"]
    return [
        Overlap(name, round(means["people"][arm]), float(effective_rows[arm]), round(max(means["unlikely"][arm], 0)))
        for arm, name in enumerate(arms)
    ]
