"""Fits a linear model of numeric columns, for which a covariance or the sites' own slopes are enough."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from securefed.analysis.profile import Profile
from securefed.analysis.screening.needs import Needs, RangeChecks
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.terms import Term
from securefed.disclosure.rule import Moment
from securefed.forking import cached_property
from securefed.methods.ece import wording
from securefed.methods.ece.fitting.fitter import ExactFitter, Fitted, partly_held
from securefed.methods.ece.least_squares import Regression, Slopes, slopes_from
from securefed.methods.ece.statistics import Scatter, SiteEstimates
from securefed.methods.graphs import pdag
from securefed.methods.linear import statistic as linear
from securefed.methods.regression.fits import Fit, Slope, small_sample_factor, with_counts, with_heterogeneity
from securefed.methods.regression.model import Model
from securefed.methods.regression.newton import unpacked
from securefed.methods.regression.statistics import Residuals
from securefed.option_text import option
from securefed.results.remarks import Remark

MOST_RESIDUALS = 500
"""With more estimates than this, errors are classical unless robust ones are asked for."""


class CovarianceFitter(ExactFitter):
    """Takes every slope from one summed covariance. One more sum, of residuals, gives the robust errors."""

    @cached_property
    def needs_whole_sites(self) -> bool:
        """Sites that lack a column are left out if enough others remain, unless a graph or the user needs them."""
        session = self.session
        if session.coverage.is_complete or self.settings.pairwise or self.is_learned:
            return False
        whole_sites = session.coverage.for_sites(partial_sites=False).sites_taking_part
        return whole_sites >= session.study.min_contributors

    def screen(self) -> list[Remark]:
        session, is_pooled, remarks = self.session, self.settings.is_pooled, []
        ranges = _range_of_outcome(self.outcomes)
        if len(self.pairs) == 1:
            ranges = dict.fromkeys(self.counted_exactly)  # a binary treatment has arms
        needs = Needs([Scatter], moments=self.moments, ranges=ranges, outcomes=self.counted_exactly)
        if self.needs_whole_sites:
            scales = ColumnScales(is_pooled, collinear=False, partial_sites=False)
            session.screen(replace(needs, scales=scales, partial_sites=False))
        else:
            if not session.coverage.is_complete:
                remarks.append(wording.pairwise_covariance(partly_held(session.coverage)))
            linear.screen(session, replace(needs, finds_discrete=self.checks_graph), pooled=is_pooled)
        if is_pooled:
            remarks.append(wording.POOLED_CAVEAT)
        return remarks

    def fit_models(self, models: Sequence[Model], corrects: bool) -> Fitted:
        session, covariance = self.session, self.covariance
        regressions = _as_regressions(models, session.variables)
        slopes = slopes_from(covariance, regressions)
        asked, remarks = self._allowed_residuals(models, regressions, corrects)
        totals: list[dict[str, Any]] = [{} for _ in models]
        if asked is not None and asked.uses:
            totals = session.sum(asked).value
        errors = "robust" if asked is not None and asked.robust else "classical"
        fits = _fits(session.profile, regressions, slopes, totals)
        if len(self.pairs) == 1:
            fits = [self._with_covariates(*each) for each in zip(fits, regressions, totals, strict=True)]
        return Fitted(fits, errors, [*covariance.remarks, *remarks])

    def _with_covariates(self, fit: Fit, regression: Regression, sums: Mapping[str, Any]) -> Fit:
        """Add the covariates' coefficients, unless the rules allowed robust errors for the treatment alone."""
        covariance, profile = self.covariance, self.session.profile
        terms = [regression.treatment, *regression.adjustment]
        if np.isnan(fit.freedom) or ("meat" in sums and "meat of all terms" not in sums):
            return fit
        estimates, variances = covariance.regress(regression.outcome, terms)
        variances = variances / covariance.inflation
        if "meat" in sums:
            inverse = np.linalg.inv(covariance.matrix[np.ix_(terms, terms)]) / covariance.unblurred_rows
            factor = small_sample_factor(profile.rows, profile.patients, fit.freedom)
            variances = (inverse @ unpacked(sums["meat of all terms"]) @ inverse).diagonal() * factor
        units = profile.scales.scale[regression.outcome] / profile.scales.scale[terms]
        names = [Term(profile.variables[at]) for at in terms]
        _, *slopes = map(Slope, names, (estimates * units).tolist(), (variances * units**2).tolist())
        return replace(fit, covariates=slopes)

    def _allowed_residuals(
        self, models: Sequence[Model], regressions: list[Regression], corrects: bool
    ) -> tuple[Residuals | None, list[Remark]]:
        """Return as much of the sum of residuals as is possible and allowed, and say why anything is missing."""
        session, settings = self.session, self.settings
        if not session.allows(Residuals):
            reason = "the study does not allow the sum of residuals"
        elif not self.covariance.is_complete:
            reason = "the entries of the covariance come from different sites"
        elif len(models) > MOST_RESIDUALS and settings.errors is None and not session.profile.has_repeats:
            reason = f"there are over {MOST_RESIDUALS} estimates; ask with " + option("errors", "robust")
        else:
            asked = self._residuals(models, regressions, corrects)
            asked.all_terms = asked.all_terms and session.may_release(asked)
            if session.may_release(asked):
                extreme = session.dominated(asked)
                asked.robust = settings.is_robust and not extreme.any()
                if settings.is_robust and extreme.any():
                    return asked, [self.fall_back_for_extreme_row(extreme)]
                return asked, []
            reason = "more would break the rule of released numbers"
        session.profile.check_one_row_each(
            "classical errors", "make clustered errors possible. Here they are not, since " + reason
        )
        return None, [wording.without_residuals(reason, was_asked_for=settings.errors == "robust")]

    def _residuals(self, models: Sequence[Model], regressions: list[Regression], corrects: bool) -> Residuals:
        covariance, scales = self.covariance, self.session.profile.scales
        coefficients, contrasts = [], []
        for regression in regressions:
            terms = [regression.treatment, *regression.adjustment]
            inverse = np.linalg.inv(covariance.matrix[np.ix_(terms, terms)])
            coefficients.append((inverse @ covariance.matrix[terms, regression.outcome]).tolist())
            contrasts.append((inverse[0] / covariance.unblurred_rows).tolist())
        return Residuals(
            scales.exponents,
            list(models),
            coefficients,
            contrasts,
            robust=True,
            centre=None if scales.centre is None else scales.centre.tolist(),
            counts_events=self.has_events,
            corrects=corrects,
            all_terms=len(self.pairs) == 1 and any(model.covariates for model in models),
        )


class VotingFitter(ExactFitter):
    """The paper's method: each site fits each regression alone, and the slopes are averaged."""

    averages_sites = True

    @property
    def needs_whole_sites(self) -> bool:
        return False

    @property
    def wanted_errors(self) -> str:
        return "classical"

    def screen(self) -> list[Remark]:
        remarks = self.check_voting(needs_same_columns=True)
        ranges = _range_of_outcome(self.outcomes)
        if self.is_learned and len(self.pairs) == 1:
            ranges = dict.fromkeys(self.counted_exactly)  # a binary treatment comes before its outcome
        needs = Needs([SiteEstimates], moments=[Moment(2)], ranges=ranges, outcomes=self.outcomes)
        linear.screen(self.session, needs, sums_covariance=False)
        return remarks

    def fit_models(self, models: Sequence[Model], corrects: bool) -> Fitted:
        profile, by_rows = self.session.profile, self.settings.site_weights == "rows"
        regressions = _as_regressions(models, profile.variables)
        sums = self.session.sum(SiteEstimates(profile.scales.exponents, regressions, by_rows)).value
        least = profile.study.min_contributors
        is_withheld = sums["sites"] < least
        weights = np.where(is_withheld, np.nan, sums["rows" if by_rows else "sites"])
        slopes = Slopes(sums["slopes"] / weights, sums["variances"] / weights**2, np.full(len(weights), np.inf))
        totals = [{"rows": rows, "sites": sites} for rows, sites in zip(sums["rows"], sums["sites"], strict=True)]

        remarks = list(wording.VOTING_CAVEATS)
        with_abstentions = [models[at] for at in pdag.members(sums["sites"] < profile.sites)]
        if with_abstentions:
            remarks.append(wording.voters_abstained(with_abstentions, least))
        if (is_withheld & (sums["sites"] > 0)).any():
            remarks.append(wording.coordinator_withheld(least))
        return Fitted(_fits(profile, regressions, slopes, totals), "classical", remarks)


def _range_of_outcome(outcomes: Sequence[str]) -> RangeChecks:
    """A single outcome's range shows whether it is binary, in which case the result counts events."""
    return {outcomes[0]: None} if len(outcomes) == 1 else {}


def _as_regressions(models: Sequence[Model], variables: Sequence[str]) -> list[Regression]:
    place = {name: at for at, name in enumerate(variables)}
    return [
        Regression(place[model.outcome], place[model.treatment], tuple(place[name] for name in model.covariates))
        for model in models
    ]


def _fits(
    profile: Profile, regressions: Sequence[Regression], slopes: Slopes, totals: Sequence[Mapping[str, Any]]
) -> list[Fit]:
    """Put each slope into the columns' own units, with whatever else was summed for it."""
    scale, fits = profile.scales.scale, []
    for at, (regression, sums) in enumerate(zip(regressions, totals, strict=True)):
        unit = scale[regression.outcome] / scale[regression.treatment]
        variance = slopes.variances[at]
        if "meat" in sums:
            variance = sums["meat"] * small_sample_factor(profile.rows, profile.patients, slopes.freedom[at])
        fit = Fit(
            levels=[None],
            effects=(slopes.values[at : at + 1] + sums.get("correction", 0)) * unit,
            covariance=np.array([[variance * unit**2]]),
            rows=int(sums.get("rows", profile.rows)),
            freedom=slopes.freedom[at],
            patients=int(sums.get("rows", profile.patients)),
            classical_errors=np.array([np.sqrt(slopes.variances[at]) * unit]),
        )
        fit = with_counts(fit, sums, profile.rows)
        if "q" in sums:
            fit = with_heterogeneity(fit, profile, sums["q"], sums["rank"])
        fits.append(fit)
    return fits
