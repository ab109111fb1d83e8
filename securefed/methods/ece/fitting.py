"""Chooses the sums by which a question's models are fitted, screens for them, and fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np

from securefed.analysis.screening.scales import Screening
from securefed.analysis.session import Range, Session
from securefed.analysis.statistic import Statistic
from securefed.disclosure.rule import Moment
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError, quoted, whole_number
from securefed.methods.ece import blurring
from securefed.methods.ece.evidence import PooledEvidence, VotedEvidence
from securefed.methods.ece.learning import Learned, Learner
from securefed.methods.ece.least_squares import Regression
from securefed.methods.ece.settings import Settings, check_level
from securefed.methods.ece.statistics import Scatter, SiteEstimates
from securefed.methods.fit_check.statistics import FitSums
from securefed.methods.linear import statistic as linear
from securefed.methods.regression import fits
from securefed.methods.regression.aipw import doubly_robust
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import Residuals, SiteFits, Steps
from securefed.methods.regression.weighting import WeightedOutcomes
from securefed.option_text import Advice, option
from securefed.tables.coverage import Coverage

MOST_RESIDUALS, MOST_MODELS = 500, 200


class Fitter:
    """A linear model of numbers needs only a covariance, or the sites' own slopes. Others have sums of their own.

    Attributes:
        errors: "robust" or "classical": the kind that the fits have, which may not be the kind that was wanted.
    """

    def __init__(
        self, session: Session, settings: Settings, pairs: Sequence[tuple[str, str]], is_learned: bool
    ) -> None:
        self._session, self._settings, self._pairs, self._is_learned = session, settings, pairs, is_learned
        self.categories = [name for name in session.variables if session.coverage.schema.of(name).kind == "category"]
        outcomes = {outcome for _, outcome in pairs}
        self._outcome = outcomes.pop() if len(outcomes) == 1 else None
        is_vote = settings.method == "vote"
        self.is_plain = settings.model == "linear" and not (
            settings.by or self.categories or settings.one_sum or (is_vote and settings.errors == "robust")
        )
        self.in_one_sum = not self.is_plain and (settings.one_sum or is_vote)
        if self.in_one_sum:
            replace(settings, one_sum=True)  # checks the other settings against that
        self.errors = "robust" if settings.is_robust and not (is_vote and self.is_plain) else "classical"
        if not self.is_plain and (settings.center == "pooled" or settings.pairwise):
            raise InputError(
                option("center", "pooled")
                + " and "
                + option("pairwise")
                + " are for a linear model of numbers, without "
                "subgroups; in any other each site has its own intercept, and needs all the columns"
            )

    def screen(self) -> None:
        session, settings = self._session, self._settings
        self._whole_sites = self._choose_sites()
        is_checked = self._is_learned and settings.method != "vote" and session.allows(FitSums)
        moments = [Moment(2), *[Moment(3)] * (self.errors == "robust" or is_checked)]
        if settings.method == "vote":
            self._check_voting()
        outcome = dict.fromkeys([self._outcome] if self._outcome else [])
        outcomes = tuple(dict.fromkeys(name for _, name in self._pairs))
        if not self.is_plain:
            kinds: list[type[Statistic]] = [SiteFits] if self.in_one_sum else [Steps]
            split = Split(tuple(self._pairs), settings.by, "fits alone" if self.in_one_sum else "adds")
            if settings.model == "aipw":
                if len({treatment for treatment, _ in self._pairs}) > 1:
                    raise InputError("AIPW takes one treatment at a time")
                kinds, split = [Steps, WeightedOutcomes], Split(split.pairs, split.by, "has every arm")
            checks = self._range_checks()
            screening = Screening(False, False, False)
            session.screen(kinds, screening, False, moments, split, checks, is_checked, outcomes=outcomes)
            for treatment in (treatment for treatment, _ in self._pairs if session.present_levels(treatment)[0]):
                first = session.coverage.level_name(treatment, 0)
                raise InputError(
                    f"no one has {first!r}, the reference level of {treatment!r}; declare another one first"
                )
        elif settings.method == "vote":
            linear.screen(
                session, SiteEstimates, is_covariance=False, moments=[Moment(2)], ranges=outcome, outcomes=outcomes
            )
        elif self._whole_sites:
            screening = Screening(settings.center == "pooled", False, False)
            session.screen([Scatter], screening, False, moments, ranges=outcome, outcomes=outcomes)
        else:
            linear.screen(session, Scatter, settings.center == "pooled", True, moments, is_checked, outcome, outcomes)
        if settings.center == "pooled" and settings.method != "vote":
            session.caveats.append(
                "With a covariance about the sites' own means, this one shows how those means spread."
            )

    def learn(self, learner: Learner) -> Learned:
        self.screen()
        if learner.by_tiers:
            return learner.from_tiers()
        if self.categories:
            return learner.learn(learner.evidence(None))
        evidence = self.evidence
        return learner.learn(learner.evidence(evidence) if isinstance(evidence, PooledEvidence) else evidence)

    @cached_property
    def evidence(self) -> PooledEvidence | VotedEvidence:
        """Of all the variables, which must be numbers or binary."""
        session, settings = self._session, self._settings
        if settings.method != "vote":
            return PooledEvidence.summed(session, settings.alpha, self._whole_sites)
        session.caveats.append("A unanimous vote shows each site's vote.")
        session.caveats.append(
            "With a covariance of the same rows, the mean of the sites' slopes can show a small site's own."
        )
        return VotedEvidence(session, settings.alpha, self._beta, settings.site_weights == "rows")

    @property
    def has_events(self) -> bool:
        """Whether there is one outcome, and it is binary or a count."""
        if self._outcome is None:
            return False
        return self._settings.model in ("logistic", "poisson", "cox") or self._session.is_binary(self._outcome)

    def fit(self, models: Sequence[Model]) -> list[Fit]:
        return blurring.with_remaining_noise(self._session, models, self._fit(models)) if models else []

    def _fit(self, models: Sequence[Model]) -> list[Fit]:
        session, corrects = self._session, blurring.can_correct(self._session, models)
        if self.is_plain:
            return self._on_covariance(models, self.evidence, corrects)
        if len(models) > MOST_MODELS:
            raise InputError(f"these are {len(models):,} fits, and the limit is {MOST_MODELS}; ask for fewer at once")
        if self._settings.model == "aipw":
            return doubly_robust(session, models, corrects)
        if self.in_one_sum:
            session.caveats.append(
                "With other fits of the same rows, the weighted mean constrains each site's own estimate."
            )
            return fits.in_one_sum(session, models, corrects)
        self._step_down_for(Steps(session.scales.exponents, list(models), [], last=True, robust=True))
        return fits.by_newton(session, models, self.errors == "robust", corrects)

    def _choose_sites(self) -> bool:
        """Say whether only the sites that hold every column take part. Otherwise each adds the cells that it holds."""
        session, settings = self._session, self._settings
        if session.coverage.is_complete or not self.is_plain:
            return not self.is_plain
        whole = Coverage.of(session.study, session.variables, partial_sites=False).held.any(axis=1).sum()
        can_choose = whole >= session.study.min_contributors
        if can_choose and not (settings.pairwise or self._is_learned or settings.method == "vote"):
            return True
        lacking = session.coverage.names(session.coverage.held.sum(axis=0) < len(session.study.sites))
        session.notes.append(
            f"Some sites lack {lacking}, so each pair of columns comes from the sites that hold both. That is valid "
            "only if the sites' patients are alike."
        )
        return False

    def _check_voting(self) -> None:
        session, beta = self._session, self._settings.beta
        coverage, sites = session.coverage, len(session.study.sites)
        if not coverage.is_complete and (self.is_plain or self._is_learned):
            partial_columns = coverage.names(coverage.held.sum(axis=0) < sites)
            raise InputError(
                f"voting needs the same columns at every site, but not all hold {partial_columns}; leave those out, "
                "or use " + option("method", "score")
            )
        if isinstance(beta, Integral):
            beta = whole_number("beta", beta, 1, sites) / sites
        self._beta = beta if beta == 1 else check_level("beta", beta)
        if self._settings.center == "pooled":
            session.warnings.append(
                option("center", "pooled") + " does not apply to voting, where each site tests and fits alone"
            )

    def _range_checks(self) -> dict[str, Callable[[Range], None]]:
        settings, roles = self._settings, dict[str, list[str]]()
        for treatment, outcome in self._pairs:
            roles.setdefault(outcome, []).append("outcome")
            roles.setdefault(treatment, []).append("treatment")
        for name, role in ((settings.time, "time"), (settings.by, "by")):
            if name and roles.setdefault(name, [role]) != [role]:
                raise InputError(f"{name!r} is given as " + option(role) + " and in another part too; name it once")
        if wrong := [name for name in self.categories if {"outcome", "time"} & set(roles.get(name, ()))]:
            raise InputError(
                f"{quoted(wrong)} is a category, and so no outcome or time; code it as a number or as two levels"
            )
        return {
            name: partial(_check_range, name, own, settings.model)
            for name, own in roles.items()
            if name not in self.categories
        }

    def _on_covariance(
        self, models: Sequence[Model], evidence: PooledEvidence | VotedEvidence, corrects: bool
    ) -> list[Fit]:
        session, place = self._session, {name: at for at, name in enumerate(self._session.variables)}
        regressions = [
            Regression(place[model.outcome], place[model.treatment], tuple(place[name] for name in model.covariates))
            for model in models
        ]
        found, scale, totals = evidence.estimate(regressions), session.scales.scale, [dict[str, Any]()] * len(models)
        if isinstance(evidence, PooledEvidence) and (asked := self._residuals(models, regressions, evidence, corrects)):
            totals = session.sum(asked).value
        elif found.rows is not None and found.sites is not None:
            totals = [{"rows": rows, "sites": sites} for rows, sites in zip(found.rows, found.sites, strict=True)]
        fitted = []
        for at, (regression, sums) in enumerate(zip(regressions, totals, strict=True)):
            unit = scale[regression.outcome] / scale[regression.treatment]
            variance = sums["meat"] * session.rows / found.freedom[at] if "meat" in sums else found.variances[at]
            fitted.append(
                Fit(
                    [None],
                    (found.slopes[at : at + 1] + sums.get("correction", 0)) * unit,
                    np.array([[variance * unit**2]]),
                    int(sums.get("rows", session.rows)),
                    found.freedom[at],
                    classical_errors=np.array([np.sqrt(found.variances[at]) * unit]),
                    **fits.counted(sums, session.rows),
                    **(fits.heterogeneity(session, sums["q"], sums["rank"], 1) if "q" in sums else {}),
                )
            )
        return fitted

    def _residuals(
        self, models: Sequence[Model], regressions: list[Regression], evidence: PooledEvidence, corrects: bool
    ) -> Residuals | None:
        """Return the sum for robust errors, heterogeneity, events and the correction, or say why there is none."""
        session, covariance = self._session, evidence.covariance
        obstacles = {
            "the study does not allow the sum of residuals": not session.allows(Residuals),
            "the cells come from different sites": not covariance.is_complete,
            f"there are over {MOST_RESIDUALS} estimates; ask with " + option("errors", "robust"): (
                len(models) > MOST_RESIDUALS and self._settings.errors is None
            ),
        }
        for obstacle in (obstacle for obstacle, applies in obstacles.items() if applies):
            self._without_residuals(obstacle)
            return None
        coefficients, contrasts = [], []
        for one in regressions:
            terms = [one.treatment, *one.adjustment]
            inverse = np.linalg.inv(covariance.matrix[np.ix_(terms, terms)])
            coefficients.append((inverse @ covariance.matrix[terms, one.outcome]).tolist())
            contrasts.append((inverse[0] / covariance.unblurred_rows).tolist())
        centre = None if session.scales.centre is None else session.scales.centre.tolist()
        asked = Residuals(
            session.scales.exponents, list(models), coefficients, contrasts, True, centre, self.has_events, corrects
        )
        if not session.may_release(asked):
            self._without_residuals("more would break the rule of released numbers")
            return None
        self._step_down_for(asked)
        asked.robust = self.errors == "robust"
        return asked if asked.uses else None

    def _without_residuals(self, reason: str) -> None:
        note = Advice("Errors are classical, and heterogeneity was not tested, since ") + reason + "."
        (self._session.warnings if self._settings.errors == "robust" else self._session.notes).append(note)
        self.errors = "classical"

    def _step_down_for(self, robust: Statistic) -> None:
        session = self._session
        if self.errors == "robust" and (extreme := session.dominated(robust)).any():
            self.errors = "classical"
            session.warnings.append(
                f"errors are classical: one person is so far from the rest in {session.coverage.names(extreme)} that "
                "the sums for robust errors would show their residual; check the value, or take logarithms"
            )


def _check_range(name: str, roles: list[str], model: str, found: Range) -> None:
    recode = "; recode it, or name its two levels with " + option("categorical")
    if "outcome" in roles and model in ("logistic", "cox") and found.is_not_binary:
        raise InputError(f"the outcome {name!r} of a {model} model must be 0 or 1, but has other values" + recode)
    if "outcome" in roles and model == "poisson" and found.has_negative:
        raise InputError(f"the outcome {name!r} of a Poisson model counts events, but has a negative value; correct it")
    if "outcome" in roles and model in ("logistic", "cox", "poisson") and not found.has_positive:
        raise InputError(f"no events: {name!r} is 0 for everyone, so there is no ratio to estimate; check its coding")
    if "time" in roles and found.has_negative:
        raise InputError(
            f"the time {name!r} is negative for someone; correct it, or declare a code with " + option("missing")
        )
    if "time" in roles and model == "poisson" and found.has_zero:
        raise InputError(
            f"the time at risk {name!r} is 0 for someone; make it positive, or declare 0 with " + option("missing")
        )
    if found.is_not_binary and ("by" in roles or ("treatment" in roles and model == "aipw")):
        what = "Subgroups need" if "by" in roles else "AIPW needs"
        raise InputError(
            f"{name!r} has other values than 0 and 1. {what} levels: group it, and name it in " + option("categorical")
        )
