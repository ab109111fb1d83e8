"""Private `fed_ece`: the graph and every linear model come from one noisy covariance."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from securefed.advice import option
from securefed.analysis.private_session import PrivateSession, refuse_exact_only
from securefed.errors import InputError, quoted
from securefed.methods.ece.learning import Learned, Learner
from securefed.methods.ece.settings import Settings
from securefed.methods.private.noisy_tests import NoisyEvidence
from securefed.methods.private.summing import CLEAR, LESS_NOISE, Moments, sum_moments, warn_if_swamped
from securefed.methods.regression.design import Model
from securefed.methods.regression.fits import Fit


def check_settings(settings: Settings) -> None:
    refuse_exact_only(
        {
            option("method", "vote"): settings.method == "vote",
            option("model", settings.model): settings.model != "linear",
            option("errors", "robust"): settings.errors == "robust",
            option("by"): settings.by,
            option("one_sum", True): settings.one_sum,
            option("pairwise", True): settings.pairwise,
        }
    )


class PrivateFitter:
    """Stands in for `Fitter`."""

    errors, in_one_sum = "classical", False

    def __init__(self, session: PrivateSession, settings: Settings, outcomes: Sequence[str]) -> None:
        self._session, self._settings = session, settings
        if wrong := [name for name in outcomes if session.coverage.schema.of(name).kind == "category"]:
            raise InputError(f"{quoted(wrong)} is a category, and so no outcome; code it as a number or as two levels")

    def screen(self) -> None:
        self._session.notes.append(
            "Standard errors and intervals include the noise. Under privacy they are classical, and whether the sites "
            "agree is not tested."
        )
        _ = self._moments

    def learn(self, learner: Learner) -> Learned:
        self.screen()
        if learner.by_tiers:
            return learner.from_tiers()
        covariance = self._moments.given(self._session, learner.nodes, learner.fixed).covariance
        warn_if_swamped(self._session, covariance, learner.nodes)
        return learner.learn(NoisyEvidence(covariance.mended(), self._settings.alpha))

    def fit(self, models: Sequence[Model]) -> list[Fit]:
        fits = [*map(self._fit, models)]
        lost = [
            f"{m.treatment} → {m.outcome}" for m, fit in zip(models, fits, strict=True) if np.isnan(fit.effects).any()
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

    def _fit(self, model: Model) -> Fit:
        session, moments = self._session, self._moments
        covariance = moments.covariance.of_combinations(
            moments.combinations(session, [model.outcome, model.treatment], model.covariates)
        )
        predictors, levels = (
            range(1, len(covariance.matrix)),
            [moments.terms[at].level for at in moments.places[model.treatment]],
        )
        if covariance.part(predictors).swamped(CLEAR).any():
            return Fit(levels, np.full(len(levels), np.nan), np.full((len(levels),) * 2, np.nan), session.rows)
        slopes, sampling, noise = covariance.errors(0, predictors)
        scale = dict(zip(session.variables, session.scales.scale, strict=True))
        unit, own = scale[model.outcome] / scale[model.treatment], slice(len(levels))
        return Fit(levels, slopes[own] * unit, (sampling + noise)[own, own] * unit**2, session.rows)
