"""`fed_ece` on linked tables: the graph and every linear model come from one covariance of all the sites' columns.

A robust error needs the sum of the squared residual times the squared treatment, both adjusted for the covariates. That
is a combination of fourth moments. The coordinator opens only that combination, and not the moments themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from securefed.analysis.linked import wording as link_wording
from securefed.analysis.linked.plan import Opening
from securefed.analysis.linked.session import LinkedSession
from securefed.analysis.terms import Term
from securefed.array_types import Matrix
from securefed.errors import InputError, quoted
from securefed.methods import meaning
from securefed.methods.ece import wording
from securefed.methods.ece.fitting.fitter import Fitted, Fitter
from securefed.methods.ece.learning.evidence import PooledEvidence
from securefed.methods.ece.learning.learner import GraphEvidence, Learner
from securefed.methods.ece.settings import Settings
from securefed.methods.linear.combinations import Nodes
from securefed.methods.regression.fits import Fit, Slope
from securefed.methods.regression.model import Model
from securefed.option_text import option
from securefed.results.remarks import Remark


def check_settings(settings: Settings) -> None:
    """Refuse the options that linked tables do not allow."""
    if not settings.is_linear:
        fix = "leave it out for a linear model, which for a binary outcome gives a difference in risk"
        raise link_wording.needs_more_than_moments(option("model", settings.model), fix)
    if settings.by:
        raise link_wording.needs_more_than_moments(option("by"))
    at_each_site = {"method": settings.is_vote, "one_sum": settings.one_sum, "pairwise": settings.pairwise}
    for name, is_given in at_each_site.items():
        if is_given:
            why = "since no site has all the columns of a model; leave it out"
            raise link_wording.cannot_be_linked(option(name, getattr(settings, name)), why)


@dataclass(frozen=True, eq=False)
class _Regression:
    """One model's least squares, on the scaled terms. The matrices have a row for each slope that is reported."""

    terms: list[Term]
    slopes: Matrix
    classical_variances: Matrix
    noise_variances: Matrix
    """What the noise in the counts of flags adds."""
    influences: Matrix
    """[slope, term]: the combination of the terms by which each patient's residual moves the slope."""
    residual: Matrix
    freedom: int


class LinkedFitter(Fitter):
    def __init__(
        self, session: LinkedSession, settings: Settings, pairs: Sequence[tuple[str, str]], is_learned: bool
    ) -> None:
        self._session, self._settings, self._pairs = session, settings, pairs
        self._outcomes = list(dict.fromkeys(outcome for _, outcome in pairs))
        self._events: dict[str, meaning.Event] = {}
        self.events = self._events
        for outcome in self._outcomes:
            event = meaning.declared_event(outcome, session.coverage.schema.of(outcome), settings.event, is_learned)
            if event is not None:
                self._events[outcome] = event

    @property
    def has_events(self) -> bool:
        return len(self._outcomes) == 1 and (bool(self._events) or self._session.profile.is_binary(self._outcomes[0]))

    @property
    def counts_arms(self) -> bool:
        (treatment, _), *other_pairs = self._pairs
        profile = self._session.profile
        return not other_pairs and (treatment in profile.coverage.categories or profile.is_binary(treatment))

    def screen(self) -> list[Remark]:
        session, event = self._session, self._settings.event
        session.match(ranges=tuple(dict.fromkeys([self._pairs[0][0], *self._outcomes])))
        profile = session.profile
        for treatment, outcome in self._pairs:
            meaning.check_has_reference_level(treatment, profile)
            if event is not None and outcome not in self._events:
                self._events[outcome] = meaning.event_among_numbers(outcome, profile.ranges[outcome], event)
            is_category = outcome in session.coverage.categories
            if is_category and self._events[outcome].value not in profile.present_levels(outcome):
                raise InputError(f"no matched patient has the event {event!r} in {outcome!r}; name another level")
        plan = session.plan(order=2, allows_combinations=True)
        if objection := session.too_many_numbers(plan, Opening()):
            raise objection
        session.multiply(plan)
        session.open(Opening())
        label = "the fourth power of each column's residual, to check for extreme values"
        session.check_combinations(partial(session.combine, label=label), order=4, is_full=plan.is_full)
        if session.study.rules.max_row_share < 1:
            for outcome in self._outcomes:
                session.enforce(session.noise.objection(outcome))
        return []

    def graph_evidence(self, learner: Learner) -> GraphEvidence:
        session, all_terms, scatter = self._session, self._session.moments.terms, self._session.noise.scatter
        kept = [at for at, term in enumerate(all_terms) if term.column in (*learner.nodes, *learner.held_fixed)]
        nodes = Nodes.given_levels(session.profile, [all_terms[at] for at in kept], scatter[np.ix_(kept, kept)])
        return GraphEvidence(PooledEvidence(nodes.covariance, self._settings.alpha), nodes)

    def fit(self, models: Sequence[Model]) -> Fitted:
        if not models:
            return Fitted([], "robust" if self._settings.is_robust else "classical")
        regressions = list(map(self._regress, models))
        variances, remarks = self._robust_variances(models, regressions)
        errors = "classical" if variances is None else "robust"
        if variances is None:
            variances = [regression.classical_variances for regression in regressions]
        fits = [self._fit(*each) for each in zip(models, regressions, variances, strict=True)]
        if self._session.study.is_blurred:
            has_counts = self.has_events or self.counts_arms
            remarks.append(wording.blurred_linked_effects(self._session.profile.scales.blur.overall, has_counts))
        return Fitted(fits, errors, remarks)

    def _regress(self, model: Model) -> _Regression:
        all_terms, scatter = self._session.moments.terms, self._session.noise.scatter
        columns = model.treatment, *model.covariates
        predictors = [at for name in columns for at, term in enumerate(all_terms) if term.column == name]
        inverse = np.linalg.inv(scatter[np.ix_(predictors, predictors)])
        residual = self._outcome(model)[1:]
        slopes = inverse @ scatter[predictors] @ residual
        residual[predictors] -= slopes
        freedom = self._session.profile.rows - 1 - len(predictors)
        influences = np.zeros((len(predictors), len(all_terms)))
        influences[:, predictors] = inverse
        variances = inverse.diagonal() * (residual @ scatter @ residual) / freedom
        noise_variances = self._session.noise.variances(influences, residual)

        terms = [all_terms[at] for at in predictors]
        if len(self._pairs) > 1:  # the covariates' coefficients are reported only for a single effect
            terms = [term for term in terms if term.column == model.treatment]
        count = len(terms)
        return _Regression(
            terms, slopes[:count], variances[:count], noise_variances[:count], influences[:count], residual, freedom
        )

    def _outcome(self, model: Model) -> Matrix:
        """Return the outcome in its own units, or the indicator of its event, as a combination of the factors."""
        session, name = self._session, model.outcome
        if name in self._events:
            event = self._events[name]
            levels = session.profile.present_levels(name)
            level = levels.index(event.value) if name in session.coverage.categories else int(event.direction > 0)
            return np.array(session.flags.indicators(name)[level])
        combination = np.zeros(1 + len(session.moments.terms))
        combination[session.moments.factors_of([Term(name)])] = self._unit(Term(name))
        return combination

    def _unit(self, term: Term) -> float:
        return 1.0 if term.level else 2.0 ** self._session.moments.scale_exponents[term.column]

    def _robust_variances(
        self, models: Sequence[Model], regressions: Sequence[_Regression]
    ) -> tuple[list[Matrix] | None, list[Remark]]:
        """Return White's variances (HC1) for each regression's slopes, or say why errors are classical."""
        session, moments, settings = self._session, self._session.moments, self._settings
        if not settings.is_robust:
            return None, []
        slopes = [(term.column, model) for model, own in zip(models, regressions, strict=True) for term in own.terms]
        reason = session.why_not_full(moments.plan)
        if not (reason or session.can_combine(len(slopes))):
            reason = f"{len(slopes):,} robust errors would take too much traffic"
        if reason:
            return None, [wording.classical_for_linked(reason)]
        if extreme := [model.treatment for model in models if not session.allows_robust_error(model.treatment)]:
            return None, [wording.classical_for_extreme_row(quoted(dict.fromkeys(extreme)))]

        counts = [len(regression.terms) for regression in regressions]
        influences = np.vstack([regression.influences for regression in regressions])
        residuals = np.repeat([regression.residual for regression in regressions], counts, axis=0)
        is_shown = np.array([session.allows_robust_error(name) for name, _ in slopes])
        means = np.full(len(slopes), np.nan)
        factors = [moments.centred(influences[is_shown])] * 2 + [moments.centred(residuals[is_shown])] * 2
        means[is_shown] = session.combine(factors, "the sums behind the robust errors")
        means = session.noise.on_squares(
            means, influences, residuals, [(name, model.outcome) for name, model in slopes]
        )
        by_regression = np.split(means * moments.rows, np.cumsum(counts)[:-1])
        variances: list[Matrix] = [
            sums * moments.rows / own.freedom for sums, own in zip(by_regression, regressions, strict=True)
        ]
        hidden = list(dict.fromkeys(name for name, _ in compress(slopes, ~is_shown)))
        return variances, [wording.covariates_without_errors(hidden)] if hidden else []

    def _fit(self, model: Model, regression: _Regression, variances: Matrix) -> Fit:
        profile = self._session.profile
        units = np.array(list(map(self._unit, regression.terms)))
        slopes = regression.slopes / units
        variances = variances / units**2 * (1 + profile.scales.blur.overall) + regression.noise_variances / units**2
        levels = [term.level for term in regression.terms if term.column == model.treatment]
        of_treatment = slice(len(levels))
        fit = Fit(
            levels=levels,
            effects=slopes[of_treatment],
            covariance=np.diag(variances[of_treatment]),
            rows=profile.rows,
            freedom=regression.freedom,
            patients=profile.patients,
            classical_errors=(np.sqrt(regression.classical_variances) / units)[of_treatment],
            covariates=list(map(Slope, regression.terms, slopes.tolist(), variances.tolist()))[len(levels) :],
        )
        return self._with_counts(model, fit)

    def _with_counts(self, model: Model, fit: Fit) -> Fit:
        """Add the events, and each arm's patients and events. The counts of the flags have been opened anyway."""
        session, moments = self._session, self._session.moments
        outcome = self._outcome(model)
        if self.has_events:
            fit = replace(fit, events=moments.rows * float(moments.mean_products([outcome[None]])[0]))
        if not model.counts_arms:
            return fit
        arms, levels = session.flags.indicators(model.treatment), session.profile.present_levels(model.treatment)
        patients, events = np.zeros((2, session.coverage.level_count(model.treatment)))
        patients[levels] = moments.rows * moments.mean_products([arms])
        if self.has_events:
            events[levels] = moments.rows * moments.mean_products([arms, np.tile(outcome, (len(arms), 1))])
            events[levels] += session.noise.in_counts(arms[:, 1:], outcome[1:])
        # The treatment's site knows who is in each arm. So an arm without events would show it each one's outcome.
        fewest = min(events[levels].min(), (patients - events)[levels].min())
        shows_events = session.shows_everything or fewest >= session.study.rules.min_differing
        return replace(fit, patients_by_arm=patients.tolist(), events_by_arm=events.tolist() if shows_events else ())
