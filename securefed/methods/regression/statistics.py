"""What a site sends for a regression: its part of a step of Newton's method, sums of residuals, or its own fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.statistic import Statistic
from securefed.analysis.terms import MAX_TERMS, Term
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Indices, Matrix
from securefed.methods.linear.statistic import FURTHER_EQUATIONS
from securefed.methods.regression import correction, counts
from securefed.methods.regression.families import COX, LINEAR, Family
from securefed.methods.regression.model import Model
from securefed.methods.regression.sample import Sample
from securefed.methods.regression.site_fit import disagreement, fit_alone, for_treatment, pseudo_inverse
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Exponents, Rows, not_allowed
from securefed.tables.tensor_cells import cells

MAX_SLOPE = 30
"""The steepest slope, per standard deviation, at which a site evaluates a model of events.

A steeper model would put nearly all weight on a few patients, and the sums would then reveal their rows.
"""

Coefficients = list[list[Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]]]

_STARTING_RIDGE, _NO_RIDGE = 0.1, 1e-9


class ModelStatistic(Statistic):
    """A statistic with one dict of sums for each of several models, so that one secure sum serves them all."""

    encoding = Encoding(2.0**100, 2.0**-80)
    counted_with = FURTHER_EQUATIONS

    exponents: Exponents
    models: list[Model]

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.columns))

    def subgroups(self) -> tuple[str, ...]:
        splits = {model.splitting_columns for model in self.models}
        if len(splits) > 1:
            raise not_allowed("its models split the rows by different columns")
        return splits.pop() if splits else ()

    def moment(self) -> tuple[int, int]:
        return 2, 1

    def cells(self, coverage: Coverage) -> list[Indices]:
        return [cells(len(coverage.variables), 2)]

    def shape(self, coverage: Coverage) -> list[dict[str, Any]]:
        if any(len(model.terms(coverage)) > MAX_TERMS for model in self.models):
            raise not_allowed(f"a model has more than the limit of {MAX_TERMS} terms")
        return [self._zeros(number, coverage) for number in range(len(self.models))]

    def compute(self, rows: Rows) -> list[dict[str, Any]]:
        answers = self.shape(rows.coverage)
        for number, model in enumerate(self.models):
            sample = model.sample(rows, self.exponents)
            if sample is not None:
                sums = self._sums(number, sample, rows)
                answers[number] = {name: sums.get(name, zeros) for name, zeros in answers[number].items()}
        return answers

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        """Return zeros for the entries that are sent for the model at this position."""
        raise NotImplementedError

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        """Return the site's sums for that model. Only the entries that `_zeros` has are sent."""
        raise NotImplementedError


class Steps(ModelStatistic, omit_defaults=True):
    """One step of Newton's method: each model's score and information at the coordinator's coefficients."""

    name = "regression"

    coefficients: Coefficients | None = None
    """None in the first step. Each site then expands its likelihood about its own rough fit, which starts Newton's
    method close to the solution."""
    last: bool = False
    """Also send what is needed only at the solution: the counts of rows and events, and the heterogeneity."""
    robust: bool = False
    """In the last step, also send the sums for robust standard errors."""
    contrasts: list[Coefficients] | None = None
    """For each model, the treatment's rows of the inverse information. Given only to ask for `correction`."""
    tests_hazards: bool = False
    """In the last step of a Cox model, also send the sums for the test of proportional hazards."""

    def __post_init__(self) -> None:
        correction.check_count(sum(map(len, self.contrasts or ())))

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for each step in fitting a regression: its likelihood, score and information. The last step adds the "
            "counts of rows, and of patients and events by arm; the sums for robust errors; one number for "
            "heterogeneity; and for a Cox model, the same score and information weighted by the rank of time, to test "
            "proportional hazards. A fit usually takes two to six steps. A site's intercept, baseline hazard and event "
            "times never leave the site"
        )

    def label(self) -> str:
        if self.last:
            return "a model's score and information, with its errors and heterogeneity"
        return "a model's score and information"

    def moment(self) -> tuple[int, int]:
        return (3 if self.last and self.robust else 2), 1

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model = self.models[number]
        size = len(model.terms(coverage))
        zeros = {"likelihood": 0, "score": np.zeros(size), "information": np.zeros(size * (size + 1) // 2)}
        if self._starts_from_own_fit(model):
            del zeros["likelihood"]
        if self.last:
            zeros |= counts.zeros(model, coverage) | {"q": 0, "rank": 0}
        if self.last and self.tests_hazards:
            if model.kind is not COX:
                raise not_allowed("only a Cox model has proportional hazards")
            zeros |= {"trend": zeros["score"], "trend information": np.array([zeros["information"]] * 2)}
        if self.contrasts is not None:
            if not self.last or self.coefficients is None or len(self.contrasts) != len(self.models):
                raise not_allowed("only the last step is corrected, and it needs contrasts for each model")
            zeros |= correction.zeros(len(self.contrasts[number]))
        if self.last and self.robust:
            zeros["meat"] = zeros["information"]
        return zeros

    def _starts_from_own_fit(self, model: Model) -> bool:
        """Least squares needs no good start, since one step from anywhere solves it."""
        return self.coefficients is None and not model.kind.is_least_squares

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        model = self.models[number]
        family, size = model.kind, sample.design.shape[1]
        upper = np.triu_indices(size)
        if self._starts_from_own_fit(model):
            own_slopes, evaluation = fit_alone(family, sample, _STARTING_RIDGE)
            score_at_zero = evaluation.score + evaluation.information @ own_slopes
            start = {"score": score_at_zero, "information": evaluation.information[upper]}
            return self._zeros(number, rows.coverage) | start

        slopes: Matrix = np.zeros(size)
        if self.coefficients is not None:
            slopes = safe_slopes(family, self.coefficients, number, sample)
        evaluation = family.evaluate(sample, slopes)
        sums: dict[str, Any] = {
            "likelihood": evaluation.likelihood,
            "score": evaluation.score,
            "information": evaluation.information[upper],
        }
        if self.last:
            sums["meat"] = sample.meat(evaluation.scores)[upper]
            sums |= counts.of_site(model, sample, rows)
            sums |= disagreement(family, sample, evaluation, len(model.treatment_terms(rows.coverage)))
        if self.last and self.tests_hazards and sample.outcome.any():
            trend = COX.trend(sample, slopes)
            sums["trend"] = trend.score
            sums["trend information"] = np.array([trend.with_slopes[upper], trend.information[upper]])
        if self.contrasts is not None:
            given = self.contrasts[number]
            contrasts = np.array([per_term(given, effect, sample) for effect in range(len(given))])

            def influence(weighted: Sample) -> Matrix:
                return np.asarray(family.evaluate(weighted, slopes).scores @ contrasts.T)

            sums |= correction.of_site(model, sample, rows, influence)
        return sums


class Residuals(ModelStatistic, omit_defaults=True):
    """What a covariance cannot give for a linear model that was fitted on it.

    That is the robust standard error, the heterogeneity between sites, the count of events, and the correction for
    blurring. All four come from the rows' residuals at the fitted coefficients.
    """

    name = "residuals"

    coefficients: Coefficients
    contrasts: Coefficients
    """For each model, the treatment's row of the inverse information."""
    robust: bool
    centre: list[float] | None = None
    """Each variable's mean over all sites, if the rows are treated as one table. Heterogeneity is then not tested."""
    counts_events: bool = False
    corrects: bool = False
    all_terms: bool = False
    """Also send the sums for the robust errors of the covariates."""

    def __post_init__(self) -> None:
        correction.check_count(len(self.models) if self.corrects else 0)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for each linear effect, one number for its robust error and one for heterogeneity between the sites; the "
            "count of events, if the outcome is binary; and for a single effect, the patients and events by arm, and "
            "the sums for the covariates' robust errors"
        )

    @property
    def uses(self) -> list[str]:
        """What this sum is asked for. If the list is empty, there is no need to ask."""
        wanted = {
            "robust errors": self.robust,
            "heterogeneity": self.centre is None,
            "the count of events": self.counts_events,
            "the sizes of the arms": any(model.counts_arms for model in self.models),
            "the correction": self.corrects,
        }
        return [use for use, is_wanted in wanted.items() if is_wanted]

    def label(self) -> str:
        return f"sums of residuals, for {' and '.join(self.uses)}"

    def moment(self) -> tuple[int, int]:
        return (3 if self.robust else 2), 1

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model = self.models[number]
        if model.kind is not LINEAR:
            raise not_allowed("residuals are for linear models")
        wanted = {"q": self.centre is None, "rank": self.centre is None, "meat": self.robust}
        wanted |= {"events": self.counts_events, "blurred counts": self.counts_events or model.counts_arms}
        zeros: dict[str, Any] = {name: 0 for name, is_wanted in wanted.items() if is_wanted}
        if self.corrects:
            zeros |= correction.zeros(1)
        if self.robust and self.all_terms:
            size = len(model.terms(coverage))
            zeros["meat of all terms"] = np.zeros(size * (size + 1) // 2)
        return zeros | counts.zeros_by_arm(model, coverage)

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        model = self.models[number]
        coefficients = per_term(self.coefficients, number, sample)
        contrast = per_term(self.contrasts, number, sample)
        evaluation = LINEAR.evaluate(sample, coefficients)

        def scores(weighted: Sample) -> Matrix:
            if self.centre is not None:
                return self._pooled_scores(model, sample, rows, coefficients)
            return evaluation.scores if weighted is sample else LINEAR.evaluate(weighted, coefficients).scores

        def influence(weighted: Sample) -> Matrix:
            return np.asarray(scores(weighted) @ contrast)[:, None]

        sums = disagreement(LINEAR, sample, evaluation, treatment_terms=1)
        sums["meat"] = sample.meat(influence(sample))[0, 0]
        if self.all_terms:
            sums["meat of all terms"] = sample.meat(scores(sample))[np.triu_indices(len(coefficients))]
        if self.counts_events or model.counts_arms:
            sums |= counts.of_site(model, sample, rows)
        if self.corrects:
            sums |= correction.of_site(model, sample, rows, influence)
        return sums

    def _pooled_scores(self, model: Model, sample: Sample, rows: Rows, coefficients: Matrix) -> Matrix:
        """Return the rows' scores with one intercept for all sites."""
        assert self.centre is not None
        terms = [*model.terms(rows.coverage), Term(model.outcome)]
        means = dict(zip(rows.columns, rows.own(self.centre), strict=True))
        centre = np.array([means[term.column] for term in terms]) / model.units(rows.coverage, self.exponents, terms)
        design = sample.design - centre[:-1]
        return np.asarray(design * (sample.outcome - centre[-1] - design @ coefficients)[:, None])


class SiteFits(ModelStatistic):
    """Each site's own estimate of the treatment's effect, weighted by its precision, for a fit in a single sum.

    A site that cannot fit the model alone abstains, and sends zeros.
    """

    name = "site fits"
    needs_independent_rows = True

    corrects: bool = False
    """If totals are blurred: take the site's estimate from its unweighted rows. Its precision stays blurred."""

    def __post_init__(self) -> None:
        correction.check_count(len(self.models) if self.corrects else 0)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a fit in one sum, the site's own estimate and its square, each weighted by its precision; that "
            "precision; and the counts of rows, and of patients and events by arm"
        )

    def label(self) -> str:
        return "the sites' estimates, weighted by their precision"

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        size = len(self.models[number].treatment_terms(coverage))
        numbers = counts.zeros(self.models[number], coverage) | {"square": 0, "rank": 0}
        if self.corrects:
            numbers["remaining blur"] = 0
        return numbers | {"precision": np.zeros((size, size)), "weighted": np.zeros(size)}

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        model = self.models[number]
        family, size, count = model.kind, len(model.treatment_terms(rows.coverage)), len(sample.outcome)
        slopes, evaluation = fit_alone(family, sample, _NO_RIDGE)
        information, scores = for_treatment(evaluation, size)
        covariance, _ = pseudo_inverse(information)
        precision, rank = pseudo_inverse(covariance, tolerance=0)
        freedom = count - 1 - np.linalg.matrix_rank(evaluation.information)
        if family.is_robust_by_default:
            small_sample_factor = count / max(freedom, 1) if family.is_least_squares else 1
            inverse_meat, _ = pseudo_inverse(sample.meat(scores) * small_sample_factor, tolerance=0)
            precision = precision @ inverse_meat @ precision

        arms = len(np.unique(sample.design[:, :size], axis=0)) if size > 1 else 2
        has_finite_effects = 0 < rank == arms - 1  # an arm without events has an infinite effect
        # With hardly more rows than terms, a site would seem far too precise.
        is_overfitted = freedom < rows.coverage.study.rules.min_rows / 2 or np.abs(precision).max() > 1e25
        if is_overfitted or not has_finite_effects:
            return self._zeros(number, rows.coverage)

        sums = counts.of_site(model, sample, rows) | {"precision": precision, "rank": rank}
        if self.corrects:
            exact = rows.blur.for_exact_number(*model.effect_columns)
            slopes, _ = fit_alone(family, replace(sample, weights=exact.values[sample.marked]), _NO_RIDGE)
            sums["remaining blur"] = correction.remaining_blur(sample, scores, exact)
        weighted = precision @ slopes[:size]
        return sums | {"weighted": weighted, "square": slopes[:size] @ weighted}


def per_term(lists: list[list[float]], number: int, sample: Sample) -> Matrix:
    """Return one of the coordinator's lists, or refuse it unless it has a number for each of the sample's terms."""
    if number >= len(lists) or len(lists[number]) != sample.design.shape[1]:
        raise not_allowed("a model does not have one coefficient for each term")
    return np.array(lists[number], float)


def safe_slopes(family: Family, lists: list[list[float]], number: int, sample: Sample) -> Matrix:
    """Like `per_term`, and also refuse slopes above `MAX_SLOPE`."""
    slopes = per_term(lists, number, sample)
    if not family.is_least_squares and np.abs(slopes).max(initial=0) > MAX_SLOPE:
        raise not_allowed("a model is so steep that it would single patients out")
    return slopes
