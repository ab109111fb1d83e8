"""Fits any model that a covariance cannot give: other families, categories, subgroups and AIPW."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from securefed.analysis.screening.needs import Needs, Range, RangeChecks
from securefed.analysis.screening.scales import ColumnScales
from securefed.analysis.session import Session
from securefed.analysis.statistic import Statistic
from securefed.disclosure.subgroups import Split
from securefed.errors import InputError
from securefed.methods import meaning
from securefed.methods.ece import wording
from securefed.methods.ece.fitting import flexible_aipw
from securefed.methods.ece.fitting.fitter import ExactFitter, Fitted
from securefed.methods.ece.settings import Settings
from securefed.methods.regression import fits
from securefed.methods.regression.model import Model
from securefed.methods.regression.statistics import SiteFits, Steps
from securefed.methods.regression.weighting import WeightedOutcomes
from securefed.option_text import option
from securefed.results.remarks import Remark

MOST_MODELS = 200


class ModelFitter(ExactFitter):
    """Fits by Newton's method, by AIPW, or by averaging the sites' own fits in one sum."""

    def __init__(
        self, session: Session, settings: Settings, pairs: Sequence[tuple[str, str]], is_learned: bool
    ) -> None:
        super().__init__(session, settings, pairs, is_learned)
        self.averages_sites = settings.one_sum or settings.is_vote
        if self.averages_sites:
            settings.check_default_errors()
        if settings.is_pooled or settings.pairwise:
            raise InputError(
                option("center", "pooled")
                + " and "
                + option("pairwise")
                + " are for a linear model of numbers, without subgroups or a named event. In any other model each "
                "site has its own intercept, and needs all the columns; leave these options out"
            )
        self._events: dict[str, meaning.Event] = {}
        self.events = self._events
        for outcome in self.outcomes:
            self._settle_event(outcome)

    @property
    def needs_whole_sites(self) -> bool:
        return True

    def screen(self) -> list[Remark]:
        session, settings = self.session, self.settings
        remarks = self.check_voting(needs_same_columns=self.is_learned) if settings.is_vote else []
        treatments = list(dict.fromkeys(treatment for treatment, _ in self.pairs))
        if settings.is_aipw and len(treatments) > 1:
            raise InputError("AIPW takes one treatment at a time; run one analysis for each treatment")
        session.screen(self._needs())
        for outcome in self._events:
            meaning.check_sites_code_alike(outcome, session.profile, session.has_declared_levels(outcome))
        for treatment in treatments:
            meaning.check_has_reference_level(treatment, session.profile)
        return remarks

    def _needs(self) -> Needs:
        settings, pairs = self.settings, tuple(self.pairs)
        statistics: list[type[Statistic]]
        if settings.is_aipw:
            statistics, split = [Steps, WeightedOutcomes], Split(pairs, settings.by, "has every arm")
        elif self.averages_sites:
            statistics, split = [SiteFits], Split(pairs, settings.by, "fits alone")
        else:
            statistics, split = [Steps], Split(pairs, settings.by, "adds")
        return Needs(
            statistics,
            # AIPW chooses its models and knots by the columns' means.
            scales=ColumnScales(pooled=settings.is_aipw, collinear=False, partial_sites=False),
            partial_sites=False,
            moments=self.moments,
            split=split,
            ranges=self._range_checks(),
            finds_discrete=self.checks_graph or settings.is_aipw,
            outcomes=self.counted_exactly,
            interval=(settings.start, settings.time) if settings.start and settings.time else None,
        )

    def fit_models(self, models: Sequence[Model], corrects: bool) -> Fitted:
        session, profile = self.session, self.session.profile
        if len(models) > MOST_MODELS:
            raise InputError(
                f"these effects take {len(models):,} fits, and the limit is {MOST_MODELS}; ask for fewer at once"
            )
        if self.settings.is_aipw:
            found, remarks = flexible_aipw.fit(
                session, models, self._needs(), uses_splines=self.settings.splines, corrects=corrects
            )
            return Fitted(found, "robust", [*remarks, *wording.about_weighting(models, found, profile.sites)])
        if self.averages_sites:
            found = fits.in_one_sum(session, models, corrects=corrects)
            return Fitted(found, self.wanted_errors, wording.about_one_sum(models, found, profile.sites))

        errors, remarks = self.wanted_errors, []
        extreme = session.dominated(Steps(profile.scales.exponents, list(models), [], last=True, robust=True))
        if errors == "robust" and extreme.any():
            errors = "classical"
            remarks.append(self.fall_back_for_extreme_row(extreme))
        only_for_spells = self.may_have_one_spell_each and profile.has_repeats and not self.settings.is_robust
        found = fits.by_newton(
            session, models, robust=errors == "robust", corrects=corrects, only_for_spells=only_for_spells
        )
        if all(fit.has_one_spell_each for fit in found):
            errors = "classical"
        elif self.settings.errors == "classical":
            profile.check_one_row_each("classical errors", "leave " + option("errors") + " out")
        return Fitted(found, errors, remarks)

    def _settle_event(self, outcome: str) -> None:
        """Do what needs no data, so that a mistake releases nothing. `_check_outcome` does the rest."""
        settings, column = self.settings, self.session.coverage.schema.of(outcome)
        if settings.event is None and settings.time:
            meaning.check_event_is_plain(outcome, column, self.session.has_declared_levels(outcome))
        event = meaning.declared_event(outcome, column, settings.event, self.is_learned)
        if event is not None:
            self._events[outcome] = event

    def _check_outcome(self, name: str, values: Range) -> None:
        settings, column = self.settings, self.session.coverage.schema.of(name)
        if settings.event is None:
            settings.family.check_outcome(name, values)
            if not settings.family.is_least_squares:
                meaning.check_not_coded_one_and_two(name, column, values)
        elif not column.levels:
            self._events[name] = meaning.event_among_numbers(name, values, settings.event)

    def _range_checks(self) -> RangeChecks:
        """Give each column that has a role in the model a check of its values."""
        roles: dict[str, list[str]] = {}
        for treatment, outcome in self.pairs:
            roles.setdefault(outcome, []).append("outcome")
            roles.setdefault(treatment, []).append("treatment")
        for role, name in (("time", self.settings.time), ("start", self.settings.start), ("by", self.settings.by)):
            if name is None:
                continue
            if name in roles:
                raise InputError(f"{name!r} is given as " + option(role) + " and in another role too; name it once")
            roles[name] = [role]
        coverage = self.session.coverage
        for time in filter(None, (self.settings.time, self.settings.start)):
            meaning.check_has_no_levels(time, coverage.schema.of(time))
        return {
            name: partial(self._check_range, name, roles[name]) for name in roles if name not in coverage.categories
        }

    def _check_range(self, name: str, roles: list[str], values: Range) -> None:
        if "outcome" in roles:
            self._check_outcome(name, values)
        if "time" in roles or "start" in roles:
            meaning.check_not_dates(name, self.session.coverage.schema.of(name), values)
        if "time" in roles:
            self.settings.family.check_time(name, values)
        if "by" in roles or ("treatment" in roles and self.settings.is_aipw):
            meaning.check_has_arms(name, values)
