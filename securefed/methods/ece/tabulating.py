"""Turns a plan's fits into the rows, tests and conclusions of a result."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.linalg import block_diag
from scipy.special import chdtrc, stdtr, stdtrit

from securefed.analysis.session import Session
from securefed.methods.ece.learning import Learned
from securefed.methods.ece.planning import Names, Pair
from securefed.methods.ece.result import Conclusion, Heterogeneity, Interaction
from securefed.methods.ece.settings import Settings
from securefed.methods.ece.wording import RATIOS, Wording
from securefed.methods.regression import sensitivity
from securefed.methods.regression.fits import Fit
from securefed.methods.regression.model import Model, column_or_levels
from securefed.results.result import finite
from securefed.results.sections import Estimate

_SITES_DIFFER = 0.001


class Findings:
    """First says which models a plan needs, and then takes their fits."""

    def __init__(self, session: Session, settings: Settings, learned: Learned) -> None:
        self._session, self._settings, self._learned = session, settings, learned
        self._groups = [(settings.by, at) for at in session.present_levels(settings.by)] if settings.by else [None]
        self.models = list(
            dict.fromkeys(
                model
                for pair in learned.plan.pairs
                for names in pair.adjustments
                for model in self._models(pair, names)
            )
        )
        self.estimates, self.conclusions = list[Estimate](), list[Conclusion]()
        self.heterogeneity, self.interaction = list[Heterogeneity](), list[Interaction]()
        self.balance, self.overlap = list[tuple[Any, ...]](), list[tuple[Any, ...]]()

    def take(self, fits: Mapping[Model, Fit]) -> None:
        wording = Wording(self._session.coverage, self._settings, self._learned.plan.basis)
        for pair in self._learned.plan.pairs:
            by_set = {
                names: [(model, fits[model]) for model in self._models(pair, names)] for names in pair.adjustments
            }
            own = [
                row
                for names, count in pair.multiplicities.items()
                for row in (self._zeros(pair, count) if names is None else self._rows(by_set[names], count))
            ]
            otherwise = [] if pair.if_it_had_an_effect is None else self._rows(by_set[pair.if_it_had_an_effect], 0)
            first = self._rows(by_set[pair.adjustments[0]], 0) if self._learned.reaches and by_set else []
            own = self._with_overall(pair, own, otherwise, first)
            self.estimates += own
            unadjusted = [
                column_or_levels(*hidden)
                for one in by_set.values()
                for _, fit in one
                for hidden in fit.unadjusted.items()
            ]
            is_resampled = (pair.treatment, pair.outcome) in self._learned.intervals
            self.conclusions.append(wording.conclude(pair, own, otherwise, is_resampled, unadjusted))
            if by_set:
                self._diagnose(pair, by_set[max(by_set, key=lambda names: pair.multiplicities.get(names, 0))])

    def _models(self, pair: Pair, names: Names) -> list[Model]:
        settings = self._settings
        family: Any = "linear" if settings.model == "aipw" else settings.model
        covariates = tuple(name for name in names if name != settings.by)
        return [Model(family, pair.outcome, pair.treatment, covariates, settings.time, group) for group in self._groups]

    def _labels(self, treatment: str, level: int | None, group: tuple[str, int] | None) -> dict[str, Any]:
        coverage = self._session.coverage
        subgroup = coverage.level_name(*group) if group else None
        if level is None and not group and coverage.schema.of(treatment).levels:
            level = 1
        parts = [*([] if level is None else [coverage.level_name(treatment, level)]), *filter(None, [subgroup])]
        return {"level": ", ".join(parts) or None, "subgroup": subgroup}

    def _zeros(self, pair: Pair, count: int) -> list[Estimate]:
        is_category = self._session.coverage.schema.of(pair.treatment).kind == "category"
        levels: Sequence[int | None] = self._session.present_levels(pair.treatment)[1:] if is_category else [None]
        zero = Estimate(
            pair.treatment, pair.outcome, 0.0, 0.0, count, (), 0.0, 0.0, is_undetected=not pair.is_ruled_out
        )
        return [
            replace(zero, rows=None if group else self._session.rows, **self._labels(pair.treatment, level, group))
            for group in self._groups
            for level in levels
        ]

    def _rows(self, fitted: Sequence[tuple[Model, Fit]], count: int) -> list[Estimate]:
        rows, kind = [], self._settings.model
        for model, fit in fitted:
            lost = [name for name, levels in fit.unadjusted.items() if not levels]
            for at, level in enumerate(fit.levels):
                effect, error = float(fit.effects[at]), math.sqrt(fit.covariance[at, at])
                margin = error * stdtrit(fit.freedom, (1 + self._settings.confidence) / 2)
                nearest = math.copysign(max(abs(effect) - margin, 0), effect)
                classical = math.nan if fit.classical_errors is None else fit.classical_errors[at]
                numbers = {
                    "effect": effect,
                    "std_error": error,
                    "ci_low": effect - margin,
                    "ci_high": effect + margin,
                    "p_value": 2 * stdtr(fit.freedom, -abs(effect) / error) if error else math.nan,
                    "e_value": sensitivity.e_value(effect, kind, fit),
                    "e_value_ci": sensitivity.e_value(nearest, kind, fit),
                    "robustness_value": sensitivity.robustness_value(effect, classical, fit.freedom)
                    if fit.freedom < math.inf
                    else math.nan,
                }
                rows.append(
                    Estimate(
                        model.treatment,
                        model.outcome,
                        multiplicity=count,
                        adjustment_set=tuple(name for name in model.covariates if name not in lost),
                        rows=fit.rows,
                        **{name: finite(number) for name, number in numbers.items()},  # type: ignore[arg-type]
                        **self._labels(model.treatment, level, model.subgroup),
                    )
                )
        return rows

    def _with_overall(
        self, pair: Pair, own: list[Estimate], otherwise: list[Estimate], first: list[Estimate]
    ) -> list[Estimate]:
        """One interval for each level holds every value that the graph allows, and those that the resamples did."""
        ends: dict[str | None, list[float | None]] = {}
        for row in (*own, *otherwise):
            ends.setdefault(row.level, []).extend((row.ci_low, row.ci_high))
        asked = pair.treatment, pair.outcome
        if self._settings.model == "linear" and asked in self._learned.intervals:
            ends[own[0].level] += self._learned.intervals[asked]
        elif asked in self._learned.reaches and (anchor := first[0]).effect is not None and anchor.std_error:
            ends[anchor.level] += [anchor.effect + reach * anchor.std_error for reach in self._learned.reaches[asked]]
        # A missing path, with nothing else to go by, leaves the interval unknown.
        is_unknown = all(row.is_undetected for row in own) and not otherwise and asked not in self._learned.intervals
        known = {level: np.array(values, float) * (np.nan if is_unknown else 1) for level, values in ends.items()}
        spans = {level: (finite(values.min()), finite(values.max())) for level, values in known.items()}
        order = list(ends)
        own = sorted(own, key=lambda row: (order.index(row.level), math.inf if row.effect is None else row.effect))
        return [
            self._with_ratios(replace(row, overall_low=spans[row.level][0], overall_high=spans[row.level][1]))
            for row in own
        ]

    def _with_ratios(self, row: Estimate) -> Estimate:
        if self._settings.model not in RATIOS:
            return row
        ratios = [None if log is None else math.exp(min(log, 700)) for log in (row.effect, row.ci_low, row.ci_high)]
        if row.is_undetected:
            return replace(row, ratio=ratios[0])
        return replace(row, ratio=ratios[0], ratio_low=ratios[1], ratio_high=ratios[2])

    def _diagnose(self, pair: Pair, fitted: Sequence[tuple[Model, Fit]]) -> None:
        names, fits = (pair.treatment, pair.outcome), [fit for _, fit in fitted]
        if tested := [fit for fit in fits if fit.q_freedom > 0]:
            q, freedom = sum(fit.q for fit in tested), sum(fit.q_freedom for fit in tested)
            found = Heterogeneity(
                *names, q, freedom, float(chdtrc(freedom, q)), max(1 - freedom / q, 0.0) if q else 0.0
            )
            self.heterogeneity.append(found)
            if found.p_value < _SITES_DIFFER / len(self._learned.plan.pairs):
                self._session.warnings.append(
                    f"the sites disagree on the effect of {pair.treatment!r} on {pair.outcome!r} (Q = {q:.3g} on "
                    f"{freedom} degrees of freedom, I² = {found.i2:.0%}); check that every site codes both alike, and "
                    "in the same units"
                )
        if self._settings.by and (test := _interaction(fits)):
            self.interaction.append(Interaction(pair.treatment, pair.outcome, self._settings.by, *test))
        for model, fit in fitted:
            group = self._session.coverage.level_name(*model.subgroup) if model.subgroup else None
            for table, found_rows in ((self.balance, fit.balance), (self.overlap, fit.overlap)):
                table += [row for one in found_rows if (row := (pair.treatment, group, *one)) not in table]


def _interaction(fits: Sequence[Fit]) -> tuple[float, int, float] | None:
    """Wald's test that each level of the treatment has one effect in all the subgroups that have it."""
    levels = [level for fit in fits for level in fit.levels]
    if not (freedom := len(levels) - len(set(levels))):
        return None
    unit = np.eye(len(levels))
    contrasts = np.array(
        [unit[at] - unit[levels.index(level)] for at, level in enumerate(levels) if at != levels.index(level)]
    )
    differences = contrasts @ np.concatenate([fit.effects for fit in fits])
    covariance = contrasts @ block_diag(*(fit.covariance for fit in fits)) @ contrasts.T
    statistic = float(differences @ np.linalg.pinv(covariance, hermitian=True) @ differences)
    return statistic, freedom, float(chdtrc(freedom, statistic))
