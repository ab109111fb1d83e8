"""What blurring means for effects: which of them are corrected, and how much noise is left in them."""

import math
from collections.abc import Sequence
from dataclasses import replace

from securefed.analysis.profile import Profile
from securefed.methods.regression.correction import MOST_CORRECTED
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.tables.coverage import Coverage


def can_correct(coverage: Coverage, models: Sequence[Model]) -> bool:
    """Say whether to ask for the correction for blurring.

    It is for a few effects only. Exact effects of several treatments on several outcomes would come close to an exact
    covariance.
    """
    effects = sum(len(model.treatment_terms(coverage)) for model in models)
    has_several_treatments = len({model.treatment for model in models}) > 1
    has_several_outcomes = len({model.outcome for model in models}) > 1
    if has_several_treatments and has_several_outcomes:
        return False
    return coverage.study.is_blurred and effects <= MOST_CORRECTED


def added_variance(profile: Profile, model: Model, fit: Fit) -> float:
    """Return the variance that blurring leaves in an effect, as a share of its sampling variance."""
    uncorrected = profile.scales.blur.of_slope(model.treatment, model.outcome)
    if fit.remaining_blur is None:
        return uncorrected
    # The correction uses the blurred information, which is itself off by about sqrt(uncorrected × terms / rows).
    terms = len(model.terms(profile.coverage)) + 2
    rows = max(fit.patients or fit.rows, 1)
    if fit.events and not model.kind.is_least_squares:
        rows = min(rows, 2 * math.ceil(fit.events))
    return fit.remaining_blur + (uncorrected**2 * terms + 0.01) / rows


def widened(profile: Profile, model: Model, fit: Fit, of_effects: float) -> Fit:
    """Add the variance of the blurring to the effects, and to the coefficients and tests, which are not corrected."""
    blur = profile.scales.blur
    return replace(
        fit,
        covariance=fit.covariance * (1 + of_effects),
        covariates=[
            slope._replace(variance=slope.variance * (1 + blur.of_slope(slope.term.column, model.outcome)))
            for slope in fit.covariates
        ],
        hazards_tests=[test._replace(chi_squared=test.chi_squared / (1 + blur.typical)) for test in fit.hazards_tests],
    )
