"""`fed_ece` under differential privacy: the graph and every linear model come from one noisy covariance."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from securefed.analysis.private_session import PrivateSession, cannot_be_private
from securefed.array_types import Matrix
from securefed.errors import InputError, quoted
from securefed.methods.ece import wording
from securefed.methods.ece.fitting.fitter import Fitted, Fitter
from securefed.methods.ece.learning.learner import GraphEvidence, Learner
from securefed.methods.ece.learning.noisy_tests import NoisyEvidence
from securefed.methods.ece.planning import Plan
from securefed.methods.ece.settings import Settings
from securefed.methods.noisy import wording as noise_wording
from securefed.methods.noisy.covariance import CLEAR
from securefed.methods.noisy.moments import Moments, sum_moments
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.option_text import option
from securefed.results.remarks import Remark
from securefed.tables.schema import Column


def check_settings(settings: Settings) -> None:
    """Refuse the options that have no private form."""
    if not settings.is_linear:
        fix = "leave it out for a linear model, which for a binary outcome gives a difference in risk"
        raise cannot_be_private(option("model", settings.model), fix)
    if settings.is_vote:
        raise cannot_be_private(option("method", "vote"))
    if settings.errors == "robust":
        raise cannot_be_private(option("errors", "robust"))
    if settings.event is not None:
        raise cannot_be_private(option("event"), "declare the outcome's two levels, with the event second")
    if settings.by:
        raise cannot_be_private(option("by"))
    if settings.one_sum:
        raise cannot_be_private(option("one_sum", True))
    if settings.pairwise:
        raise cannot_be_private(option("pairwise", True))


class PrivateFitter(Fitter):
    """Makes its one noisy sum in `screen`. Everything after that only reads the sum, and so costs no more budget."""

    _moments: Moments

    def __init__(
        self, session: PrivateSession, settings: Settings, pairs: Sequence[tuple[str, str]], plan: Plan | None
    ) -> None:
        self._session, self._settings = session, settings
        self._predictors = _predictors_of_every_model(pairs, plan)
        misplaced = [outcome for _, outcome in pairs if outcome in session.coverage.categories]
        if misplaced:
            raise InputError(
                f"{quoted(misplaced)} is a category, and so cannot be an outcome; code it as a number or as two levels"
            )

    def screen(self) -> list[Remark]:
        self._moments, remarks = sum_moments(
            self._session, pooled=self._settings.is_pooled, predictors=self._predictors
        )
        return [wording.PRIVATE_ERRORS, *remarks]

    def graph_evidence(self, learner: Learner) -> GraphEvidence:
        moments = self._moments
        if moments.is_lost:
            why = noise_wording.too_few_rows(self._session.variables)
            raise InputError("no graph can be learned, since " + why.text, "too-few-rows")
        covariance = moments.given(learner.nodes, learner.held_fixed).covariance
        remarks = [
            *noise_wording.about_unadjusted(moments.unadjusted(learner.held_fixed)),
            *noise_wording.about_swamped(covariance.swamped_among(learner.nodes)),
        ]
        return GraphEvidence(NoisyEvidence(covariance.regularised(), self._settings.alpha), remarks=remarks)

    def fit(self, models: Sequence[Model]) -> Fitted:
        fits, remarks, lost = [], [], []
        for model in models:
            fit = self._fit(model)
            fits.append(fit)
            remarks += noise_wording.about_unadjusted(fit.unadjusted)
            for level, effect in zip(fit.levels, fit.effects, strict=True):
                if np.isnan(effect):
                    lost.append(f"{self._session.coverage.label(model.treatment, level)} → {model.outcome}")
        if lost:
            remarks.append(wording.lost_in_noise(lost))
        return Fitted(fits, "classical", remarks)

    def _fit(self, model: Model) -> Fit:
        moments, profile = self._moments, self._session.profile
        levels = [moments.terms[at].level for at in moments.places[model.treatment]]
        effects, errors = np.full(len(levels), np.nan), np.full((len(levels),) * 2, np.nan)
        fit = Fit(levels, effects, errors, profile.rows, unadjusted=moments.unadjusted(model.covariates))

        # This covariance has the outcome first, then the treatment's terms, and then the covariates' terms.
        covariance = moments.covariance.of_combinations(
            moments.combinations([model.outcome, model.treatment], model.covariates)
        )
        # A level that hardly anyone has is left out, so that the other levels still get their estimates.
        clear = [at for at in range(len(levels)) if not covariance.part([1 + at]).swamped(CLEAR).any()]
        predictors = [*(1 + at for at in clear), *range(1 + len(levels), len(covariance.matrix))]
        if not clear or covariance.part(predictors).swamped(CLEAR).any():
            return fit

        slopes, sampling, noise = covariance.errors(0, predictors)
        scale = dict(zip(profile.variables, profile.scales.scale, strict=True))
        outcome_scale, treatment_scale = scale[model.outcome], scale[model.treatment]
        treatment = slice(len(clear))
        effects[clear] = slopes[treatment] * outcome_scale / treatment_scale
        widening: Matrix = np.ones(len(clear))
        schema = profile.coverage.schema
        if _has_levels(schema.of(model.outcome)) and _has_levels(schema.of(model.treatment)):
            variances = covariance.matrix.diagonal()
            arm_variances = variances[predictors[treatment]] * treatment_scale**2
            widening = _for_unequal_risks(arm_variances, variances[0] * outcome_scale**2, effects[clear])
        total = sampling[treatment, treatment] * np.outer(widening, widening) + noise[treatment, treatment]
        errors[np.ix_(clear, clear)] = total * (outcome_scale / treatment_scale) ** 2
        return fit


def _predictors_of_every_model(pairs: Sequence[tuple[str, str]], plan: Plan | None) -> set[str]:
    """Return the columns by which rows can be left out without biasing any effect.

    Any other column may be an outcome, or come after a treatment. Until a graph is learned, only a treatment is known
    to be a predictor.
    """
    if plan is None:
        predictors = [{treatment} for treatment, _ in pairs]
    else:
        predictors = [{pair.treatment, *adjustment} for pair in plan.pairs for adjustment in pair.adjustments]
    return set.intersection(*predictors) if predictors else set()


def _has_levels(column: Column) -> bool:
    """Say whether a column has declared levels, or is a number from 0 to 1, which may well be binary."""
    return column.bounds in (None, (0, 1))


def _for_unequal_risks(arm_variances: Matrix, outcome_variance: float, effects: Matrix) -> Matrix:
    """Return the factor by which each classical standard error may be too small, for a binary treatment and outcome.

    A classical error assumes that the outcome has one variance, but each arm has its own risk and so its own variance.
    The risks are worked out from the variances. Those do not say whether 0 or 1 is the rarer value, so both cases are
    tried and the worse is taken.
    """
    share, risk = _rarer_share(arm_variances), _rarer_share(outcome_variance)
    differences = np.outer([1, -1], effects)
    risks = risk + differences * (1 - share), risk - differences * share
    in_arm, in_others = (np.maximum(arm_risk * (1 - arm_risk), 1e-12) for arm_risk in risks)
    ratios = ((1 - share) * in_arm + share * in_others) / (share * in_arm + (1 - share) * in_others)
    return np.asarray(np.sqrt(np.maximum(ratios.max(axis=0), 1)))


def _rarer_share(variance: Matrix | float) -> Matrix:
    """Solve p(1 − p) = variance for the p below one half."""
    return np.asarray((1 - np.sqrt(np.clip(1 - 4 * variance, 0, 1))) / 2)
