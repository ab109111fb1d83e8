"""Turns the fits of a plan's models into the rows, tests and conclusions of a result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.linalg import block_diag
from scipy.special import chdtrc, stdtr, stdtrit

from securefed.analysis.profile import Profile
from securefed.analysis.terms import column_or_levels
from securefed.methods.ece import model_tables, wording
from securefed.methods.ece.conclusions import Sentences
from securefed.methods.ece.fitting.fitter import Fitter
from securefed.methods.ece.individual import OutcomeModel
from securefed.methods.ece.learning.learner import Learned
from securefed.methods.ece.planning import Names, Pair
from securefed.methods.ece.result import (
    ArmCount,
    Coefficient,
    Conclusion,
    Heterogeneity,
    Interaction,
    ProportionalHazards,
)
from securefed.methods.ece.settings import Settings
from securefed.methods.regression import sensitivity
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model
from securefed.results.remarks import Remark
from securefed.results.result import finite
from securefed.results.sections import Estimate, as_ratio
from securefed.tables.schema import Column

Subgroup = tuple[str, int] | None
"""A column and one of its levels, or None for all the rows."""

SubgroupFits = Sequence[tuple[Model, Fit]]
"""The fits with one adjustment set: one for each subgroup."""


@dataclass
class Tables:
    """The rows of each table of a result."""

    estimates: list[Estimate] = field(default_factory=list)
    conclusions: list[Conclusion] = field(default_factory=list)
    heterogeneity: list[Heterogeneity] = field(default_factory=list)
    interaction: list[Interaction] = field(default_factory=list)
    balance: list[tuple[Any, ...]] = field(default_factory=list)
    overlap: list[tuple[Any, ...]] = field(default_factory=list)
    coefficients: list[Coefficient] = field(default_factory=list)
    arms: list[ArmCount] = field(default_factory=list)
    proportional_hazards: list[ProportionalHazards] = field(default_factory=list)
    outcome_models: list[OutcomeModel] = field(default_factory=list)
    covariates: dict[str, Column] = field(default_factory=dict)
    remarks: list[Remark] = field(default_factory=list)


class Tabulator:
    """Says which `models` a plan needs and, once they are fitted, makes the tables."""

    def __init__(
        self, profile: Profile, settings: Settings, learned: Learned, fitter: Fitter, sentences: Sentences
    ) -> None:
        self._profile, self._settings, self._learned, self._sentences = profile, settings, learned, sentences
        self._events, self._has_events, self._counts_arms = fitter.events, fitter.has_events, fitter.counts_arms
        self._subgroups: list[Subgroup] = [None]
        if settings.by:
            self._subgroups = [(settings.by, level) for level in profile.present_levels(settings.by)]
        models = []
        for pair in learned.plan.pairs:
            for adjustment in pair.adjustments:
                models += self._models(pair, adjustment)
        self.models = list(dict.fromkeys(models))

    def tabulate(self, fits: Mapping[Model, Fit]) -> Tables:
        tables = Tables()
        for pair in self._learned.plan.pairs:
            by_adjustment = {
                adjustment: [(model, fits[model]) for model in self._models(pair, adjustment)]
                for adjustment in pair.adjustments
            }
            self._add_estimates(tables, pair, by_adjustment)
            if by_adjustment:
                commonest = max(by_adjustment, key=lambda adjustment: pair.multiplicities.get(adjustment, 0))
                self._add_diagnostics(tables, pair, by_adjustment[commonest])
                self._add_model_tables(tables, by_adjustment[commonest])
                if tables.conclusions[-1].identified and commonest in pair.multiplicities:
                    self._add_outcome_models(tables, by_adjustment[commonest])
        return tables

    def _add_outcome_models(self, tables: Tables, fitted: SubgroupFits) -> None:
        for model, fit in fitted:
            if fit.predictions is not None:
                tables.outcome_models.append(model_tables.outcome_model(self._profile, model, fit.predictions))
                tables.covariates |= model_tables.columns_to_predict_from(self._profile.coverage, model)

    def _add_model_tables(self, tables: Tables, fitted: SubgroupFits) -> None:
        coverage, confidence = self._profile.coverage, self._settings.confidence
        is_only_pair = len(self._learned.plan.pairs) == 1
        for model, fit in fitted:
            tables.coefficients += model_tables.coefficients(coverage, model, fit, confidence, is_only_pair)
            tables.arms += model_tables.arms(self._profile, model, fit, self._has_events)
            tests, remarks = model_tables.proportional_hazards(coverage, model, fit)
            tables.proportional_hazards += tests
            tables.remarks += remarks

    def _models(self, pair: Pair, adjustment: Names) -> list[Model]:
        settings = self._settings
        covariates = tuple(name for name in adjustment if name != settings.by)
        model = Model(settings.family.name, pair.outcome, pair.treatment, covariates, settings.time)
        model = replace(model, start=settings.start, counts_arms=self._counts_arms)
        if event := self._events.get(pair.outcome):
            model = replace(model, event=event.value, no_event=event.other_value)
        return [replace(model, subgroup=subgroup) for subgroup in self._subgroups]

    def _add_estimates(self, tables: Tables, pair: Pair, by_adjustment: Mapping[Names, SubgroupFits]) -> None:
        rows = []
        for adjustment, multiplicity in pair.multiplicities.items():
            if adjustment is None:
                rows += self._zeros(pair, multiplicity)
            else:
                rows += self._rows(by_adjustment[adjustment], multiplicity)
        if_it_had_an_effect = []
        if pair.if_it_had_an_effect is not None:
            if_it_had_an_effect = self._rows(by_adjustment[pair.if_it_had_an_effect], multiplicity=0)

        resampled = self._resampled_interval(pair, by_adjustment)
        is_resampled = (pair.treatment, pair.outcome) in self._learned.intervals
        # A graph without a path, and with nothing else to go by, leaves the overall interval unknown.
        if is_resampled or if_it_had_an_effect or not all(row.is_undetected for row in rows):
            rows = _with_overall_intervals(rows, if_it_had_an_effect, resampled)
        rows = [self._with_ratios(row) for row in _in_order(rows)]

        unadjusted = []
        for fitted in by_adjustment.values():
            for _, fit in fitted:
                unadjusted += [column_or_levels(name, levels) for name, levels in fit.unadjusted.items()]
        tables.estimates += rows
        tables.conclusions.append(self._sentences.conclude(pair, rows, if_it_had_an_effect, is_resampled, unadjusted))

    def _labels(self, treatment: str, level: int | None, subgroup: Subgroup) -> dict[str, Any]:
        """Return the `level`, `subgroup` and `in_words` of an `Estimate`."""
        coverage = self._profile.coverage
        if level is None and subgroup is None and coverage.schema.of(treatment).levels:
            level = 1  # a binary treatment's effect is that of its second level
        parts = [] if level is None else [(treatment, level)]
        if subgroup is not None:
            parts.append(subgroup)
        return {
            "level": ", ".join(coverage.level_name(*part) for part in parts) or None,
            "subgroup": coverage.level_name(*subgroup) if subgroup else None,
            "in_words": ", ".join(coverage.label(*part) for part in parts) or None,
        }

    def _zeros(self, pair: Pair, multiplicity: int) -> list[Estimate]:
        """Return the rows for a graph without a causal path."""
        profile = self._profile
        levels: Sequence[int | None] = [None]
        if profile.coverage.schema.of(pair.treatment).kind == "category":
            levels = profile.present_levels(pair.treatment)[1:]
        return [
            Estimate(
                pair.treatment,
                pair.outcome,
                effect=0.0,
                std_error=0.0,
                multiplicity=multiplicity,
                adjustment_set=(),
                ci_low=0.0,
                ci_high=0.0,
                rows=None if subgroup else profile.rows,
                is_undetected=not pair.is_ruled_out,
                **self._labels(pair.treatment, level, subgroup),
            )
            for subgroup in self._subgroups
            for level in levels
        ]

    def _rows(self, fitted: SubgroupFits, multiplicity: int) -> list[Estimate]:
        return [self._row(model, fit, at, multiplicity) for model, fit in fitted for at in range(len(fit.levels))]

    def _row(self, model: Model, fit: Fit, at: int, multiplicity: int) -> Estimate:
        """Return the row for the effect at this position of the fit."""
        effect, error = float(fit.effects[at]), math.sqrt(fit.covariance[at, at])
        margin = error * stdtrit(fit.interval_freedom, (1 + self._settings.confidence) / 2)
        nearest_to_zero = math.copysign(max(abs(effect) - margin, 0), effect)
        classical_error = math.nan if fit.classical_errors is None else fit.classical_errors[at]
        wholly_unadjusted = [name for name, levels in fit.unadjusted.items() if not levels]
        return Estimate(
            model.treatment,
            model.outcome,
            effect=finite(effect),
            std_error=finite(error),
            multiplicity=multiplicity,
            adjustment_set=self._sentences.as_written(
                name for name in model.covariates if name not in wholly_unadjusted
            ),
            ci_low=finite(effect - margin),
            ci_high=finite(effect + margin),
            rows=fit.rows,
            p_value=finite(2 * stdtr(fit.interval_freedom, -abs(effect) / error)) if error else None,
            e_value=finite(sensitivity.e_value(effect, model.kind, fit)),
            e_value_ci=finite(sensitivity.e_value(nearest_to_zero, model.kind, fit)),
            robustness_value=finite(sensitivity.robustness_value(effect, classical_error, fit.freedom)),
            **self._labels(model.treatment, fit.levels[at], model.subgroup),
        )

    def _resampled_interval(self, pair: Pair, by_adjustment: Mapping[Names, SubgroupFits]) -> Sequence[float]:
        """Return the ends of the effect's interval over the resampled graphs, or nothing if there is none.

        Resampling knows only linear effects. For another model, the interval is taken to lie as many standard errors
        from that model's estimate as it does from the linear estimate.
        """
        names, learned = (pair.treatment, pair.outcome), self._learned
        direction = self._events[pair.outcome].direction if pair.outcome in self._events else 1
        if self._settings.is_linear:
            return [direction * end for end in learned.intervals.get(names, ())]
        if names not in learned.relative_intervals:
            return ()
        anchor = self._rows(by_adjustment[pair.adjustments[0]], multiplicity=0)[0]
        if anchor.effect is None or not anchor.std_error:
            return ()
        return [
            anchor.effect + direction * distance * anchor.std_error for distance in learned.relative_intervals[names]
        ]

    def _with_ratios(self, row: Estimate) -> Estimate:
        if self._settings.scale == "effect":
            return row
        row = replace(row, ratio=as_ratio(row.effect))
        if row.is_undetected:
            return row
        return replace(row, ratio_low=as_ratio(row.ci_low), ratio_high=as_ratio(row.ci_high))

    def _add_diagnostics(self, tables: Tables, pair: Pair, fitted: SubgroupFits) -> None:
        fits = [fit for _, fit in fitted]
        tested = [fit for fit in fits if fit.q_freedom > 0]
        if tested:
            q, freedom = sum(fit.q for fit in tested), sum(fit.q_freedom for fit in tested)
            i2 = max(1 - freedom / q, 0.0) if q else 0.0
            p_value = float(chdtrc(freedom, q))
            tables.heterogeneity.append(Heterogeneity(pair.treatment, pair.outcome, q, freedom, p_value, i2))
        if self._settings.by and _share_patients(self._profile, fits):
            tables.remarks.append(wording.subgroups_share_patients(self._settings.by))
        elif self._settings.by and (test := _interaction(fits)):
            tables.interaction.append(Interaction(pair.treatment, pair.outcome, self._settings.by, *test))
        for model, fit in fitted:
            subgroup = self._profile.coverage.level_name(*model.subgroup) if model.subgroup else None
            _add_new_rows(tables.balance, [(pair.treatment, subgroup, *row) for row in fit.balance])
            _add_new_rows(tables.overlap, [(pair.treatment, subgroup, *row) for row in fit.overlap])


def _with_overall_intervals(
    rows: list[Estimate], if_it_had_an_effect: list[Estimate], resampled: Sequence[float]
) -> list[Estimate]:
    """Give each level one interval that covers the intervals of all its possible values, and the resampled one."""
    ends: dict[str | None, list[float | None]] = {}
    for row in (*rows, *if_it_had_an_effect):
        ends.setdefault(row.level, []).extend((row.ci_low, row.ci_high))
    ends[rows[0].level] += resampled  # a graph is resampled only if the effect has a single level
    widened = []
    for row in rows:
        values = np.array(ends[row.level], float)  # an unknown end becomes NaN, and makes the interval unknown
        widened.append(replace(row, overall_low=finite(values.min()), overall_high=finite(values.max())))
    return widened


def _in_order(rows: list[Estimate]) -> list[Estimate]:
    """Group the rows by level, and sort each level's possible values from low to high."""
    levels = list(dict.fromkeys(row.level for row in rows))
    return sorted(rows, key=lambda row: (levels.index(row.level), math.inf if row.effect is None else row.effect))


def _add_new_rows(table: list[tuple[Any, ...]], rows: list[tuple[Any, ...]]) -> None:
    """Two outcomes of one treatment can have the same propensity model, whose rows are shown only once."""
    table += [row for row in rows if row not in table]


def _share_patients(profile: Profile, fits: Sequence[Fit]) -> bool:
    """Say whether some patients have rows in several subgroups, whose estimates are then correlated."""
    surplus = sum(fit.patients or 0 for fit in fits) - profile.patients
    from_blurring = len(fits) if any(fit.has_blurred_counts for fit in fits) else 0
    return profile.has_repeats and surplus > from_blurring


def _interaction(fits: Sequence[Fit]) -> tuple[float, int, float] | None:
    """Test by Wald's test that each level of the treatment has the same effect in all the subgroups that have it.

    Return the statistic, its degrees of freedom and its p-value, or None if no level is in two subgroups.
    """
    levels = [level for fit in fits for level in fit.levels]
    freedom = len(levels) - len(set(levels))
    if not freedom:
        return None
    # Each effect is compared with the first effect of the same level.
    unit = np.eye(len(levels))
    contrasts = np.array(
        [unit[at] - unit[levels.index(level)] for at, level in enumerate(levels) if at != levels.index(level)]
    )
    differences = contrasts @ np.concatenate([fit.effects for fit in fits])
    covariance = contrasts @ block_diag(*(fit.covariance for fit in fits)) @ contrasts.T
    statistic = float(differences @ np.linalg.pinv(covariance, hermitian=True) @ differences)
    return statistic, freedom, float(chdtrc(freedom, statistic))
