"""Private `fed_ece`: the graph and every linear model come from one noisy covariance."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from securefed.analysis.private_session import PrivateSession, refuse_exact_only
from securefed.array_types import Matrix
from securefed.errors import InputError, quoted
from securefed.methods.ece.learning import Learned, Learner
from securefed.methods.ece.noisy_tests import NoisyEvidence
from securefed.methods.ece.settings import Settings
from securefed.methods.noisy.moments import CLEAR, LESS_NOISE, Moments, name_swamped, sum_moments
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.option_text import option
from securefed.tables.schema import Column


def check_settings(settings: Settings) -> None:
    refuse_exact_only(
        {option("model", settings.model): settings.model != "linear"},
        "leave it out for a linear model, which for a binary outcome gives a difference in risk",
    )
    refuse_exact_only(
        {
            option("method", "vote"): settings.method == "vote",
            option("errors", "robust"): settings.errors == "robust",
            option("by"): settings.by,
            option("one_sum", True): settings.one_sum,
            option("pairwise", True): settings.pairwise,
        }
    )


class PrivateFitter:
    """Stands in for `Fitter`."""

    errors, in_one_sum, has_events = "classical", False, False

    def __init__(self, session: PrivateSession, settings: Settings, outcomes: Sequence[str]) -> None:
        self._session, self._settings = session, settings
        if wrong := [name for name in outcomes if session.coverage.schema.of(name).kind == "category"]:
            raise InputError(f"{quoted(wrong)} is a category, and so no outcome; code it as a number or as two levels")

    def screen(self) -> None:
        self._session.notes.append(
            "Standard errors and intervals include the noise. They take the outcome to vary alike at every value of "
            "the treatment, but are widened for unequal risks if both are binary. Whether the sites agree is not "
            "tested."
        )
        _ = self._moments

    def learn(self, learner: Learner) -> Learned:
        self.screen()
        if learner.by_tiers:
            return learner.from_tiers()
        if self._moments.is_lost:
            raise InputError("no graph can be learned, since " + self._session.warnings[-1], "too-few-rows")
        covariance = self._moments.given(self._session, learner.nodes, learner.fixed).covariance
        name_swamped(self._session, covariance, learner.nodes)
        return learner.learn(NoisyEvidence(covariance.mended(), self._settings.alpha))

    def fit(self, models: Sequence[Model]) -> list[Fit]:
        fits = [*map(self._fit, models)]
        lost = [
            f"{model.treatment}{self._level(model, level)} → {model.outcome}"
            for model, fit in zip(models, fits, strict=True)
            for level, effect in zip(fit.levels, fit.effects, strict=True)
            if np.isnan(effect)
        ]
        if lost:
            self._session.warnings.append(
                f"the effect {quoted(dict.fromkeys(lost), 8)} is left out, since the noise is about as large as the "
                "variation of the treatment or of what is adjusted for; " + LESS_NOISE
            )
        return fits

    @cached_property
    def _moments(self) -> Moments:
        return sum_moments(self._session, pooled=self._settings.center == "pooled")

    def _level(self, model: Model, level: int | None) -> str:
        return "" if level is None else f" = {self._session.coverage.level_name(model.treatment, level)}"

    def _fit(self, model: Model) -> Fit:
        session, moments = self._session, self._moments
        covariance = moments.covariance.of_combinations(
            moments.combinations(session, [model.outcome, model.treatment], model.covariates)
        )
        levels = [moments.terms[at].level for at in moments.places[model.treatment]]
        effects, errors = np.full(len(levels), np.nan), np.full((len(levels),) * 2, np.nan)
        # A level that hardly anyone has is left out, so that it does not cost the others their estimates.
        clear = [at for at in range(len(levels)) if not covariance.part([1 + at]).swamped(CLEAR).any()]
        predictors = [*(1 + at for at in clear), *range(1 + len(levels), len(covariance.matrix))]
        if clear and not covariance.part(predictors).swamped(CLEAR).any():
            slopes, sampling, noise = covariance.errors(0, predictors)
            scale = dict(zip(session.variables, session.scales.scale, strict=True))
            of_outcome, of_treatment, own = scale[model.outcome], scale[model.treatment], slice(len(clear))
            effects[clear] = slopes[own] * of_outcome / of_treatment
            wider: Matrix = np.ones(len(clear))
            if all(_has_levels(session.coverage.schema.of(name)) for name in (model.outcome, model.treatment)):
                variances = covariance.matrix.diagonal()
                of_arms = variances[predictors[own]] * of_treatment**2
                wider = _for_unequal_risks(of_arms, variances[0] * of_outcome**2, effects[clear])
            summed = sampling[own, own] * np.outer(wider, wider) + noise[own, own]
            errors[np.ix_(clear, clear)] = summed * (of_outcome / of_treatment) ** 2
        return Fit(levels, effects, errors, session.rows, unadjusted=moments.hidden(session, model.covariates))


def _has_levels(column: Column) -> bool:
    return column.bounds in (None, (0, 1))


def _for_unequal_risks(of_arms: Matrix, of_outcome: float, effects: Matrix) -> Matrix:
    """Take variances of flags. Return by how much a classical error may be too small, as each arm's risk is its own.

    A flag's variance does not say whether 0 or 1 is the rare value, so take the worse case.
    """
    share, risk = ((1 - np.sqrt(np.clip(1 - 4 * own, 0, 1))) / 2 for own in (of_arms, of_outcome))
    gap = np.outer([1, -1], effects)
    treated, others = (np.maximum(own * (1 - own), 1e-12) for own in (risk + gap * (1 - share), risk - gap * share))
    ratios = ((1 - share) * treated + share * others) / (share * treated + (1 - share) * others)
    return np.asarray(np.sqrt(np.maximum(ratios.max(axis=0), 1)))
