"""Turns AIPW's outcome models into models that predict without knowing a patient's site.

Each site has its own intercept in each arm, and keeps it. So each arm gets one new intercept, at which the mean
prediction over all the patients is AIPW's estimate for that arm. To find it, the sites sum their patients' linear
predictors. A logistic model also needs the sum of their squares, and takes the predictors to be normally distributed.

Summing the predicted risks themselves would be exact. But with steep slopes and an intercept of its own choice, the
coordinator could then make one patient's risk outweigh all the others, and read off that patient's values.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from securefed.analysis.profile import Profile
from securefed.analysis.terms import Term
from securefed.array_types import Matrix
from securefed.methods.regression import shrinkage
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import Iteration, unpacked

_LEAST_RESIDUAL_VARIANCE = 1e-9
_GAUSS_POINTS = 40


class Predictions(NamedTuple):
    """Each arm's linear predictor, in the columns' own units. A linear model has only differences from the first."""

    arms: Sequence[int]
    terms: Sequence[Term]
    intercepts: Matrix
    slopes: Matrix
    """[arm, term]"""
    is_logistic: bool


def slopes_for_prediction(profile: Profile, outcomes: Sequence[Iteration], rows: Matrix, sites: float) -> Matrix:
    """Return the shrunk slopes of the scaled terms, as [arm, term], given each arm's fitted model and its rows."""
    coverage, model = profile.coverage, outcomes[0].model
    # Blurring adds noise, and a patient's rows may tell no more than one row does.
    inflation = (1 + profile.scales.blur.typical) * profile.rows / profile.patients
    precisions = [
        unpacked(fit.sums["information"]) / (inflation * _dispersion(fit, in_arm - sites))
        for fit, in_arm in zip(outcomes, rows, strict=True)
    ]
    terms = model.terms(coverage)
    columns = [coverage.sources_of(term.column) for term in terms]
    is_curve = np.array(
        [
            term.column in coverage.derived and own in columns[:at]
            for at, (term, own) in enumerate(zip(terms, columns, strict=True))
        ],
        bool,
    )
    slopes = shrinkage.shrunk(np.array([fit.coefficients for fit in outcomes]), precisions, columns, is_curve)
    return slopes - slopes[0] if model.kind.is_least_squares else slopes


def _dispersion(fit: Iteration, freedom: float) -> float:
    """Return the residual variance of a linear model, whose only step was summed at slopes of 0. Otherwise 1."""
    if not fit.model.kind.is_least_squares:
        return 1.0
    squares, freedom = -2 * fit.sums["likelihood"], max(freedom, 1)
    if freedom - fit.kept.sum() >= 1:  # otherwise the model fits every row, and its residuals say nothing
        squares, freedom = squares - fit.sums["score"] @ fit.coefficients, freedom - fit.kept.sum()
    return max(float(squares / freedom), _LEAST_RESIDUAL_VARIANCE)


def with_intercepts(profile: Profile, model: Model, slopes: Matrix, powers: Matrix, arm_means: Matrix) -> Predictions:
    """Choose the intercepts at which the mean predictions are `arm_means`.

    Args:
        slopes: As `slopes_for_prediction` returned them.
        powers: [power, arm]: the sums of the linear predictors to the power of 0, 1 and, if logistic, 2.
    """
    coverage, exponents = profile.coverage, profile.scales.exponents
    terms = model.for_arm(0).terms(coverage)
    centres = powers[1] / powers[0]
    if model.kind.is_least_squares:
        at_centres = arm_means - arm_means[0]
    else:
        spreads = np.sqrt(np.maximum(powers[2] / powers[0] - centres**2, 0))
        # AIPW's estimate of a risk can lie just outside 0 to 1.
        risks = np.clip(arm_means, 0.1 / powers[0], 1 - 0.1 / powers[0])
        at_centres = np.array(list(map(_log_odds_at_centre, risks, spreads)))
    unit = model.outcome_unit(coverage, exponents)
    own_slopes = slopes * unit / model.units(coverage, exponents, terms)
    return Predictions(model.arms, terms, (at_centres - centres) * unit, own_slopes, not model.kind.is_least_squares)


def _log_odds_at_centre(risk: float, spread: float) -> float:
    """Return the mean that normal log odds with this standard deviation must have, for their mean risk to be `risk`."""
    from scipy.optimize import brentq  # slow to import, and seldom needed

    points, weights = np.polynomial.hermite_e.hermegauss(_GAUSS_POINTS)
    reach = 50 + spread * points.max()
    return float(brentq(lambda mean: np.average(expit(mean + spread * points), weights=weights) - risk, -reach, reach))
