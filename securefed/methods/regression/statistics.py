"""What a site sends for a regression: steps of Newton's method, sums of residuals, or its own fit."""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.statistic import Statistic
from securefed.arithmetic.encoding import Encoding
from securefed.array_types import Indices, Matrix
from securefed.methods.regression import correction
from securefed.methods.regression.families import Evaluation, evaluate, fit_alone
from securefed.methods.regression.model import MAX_TERMS, Model, Sample, Term
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Exponents, Rows, not_allowed
from securefed.tables.tensor_cells import cells

MAX_SLOPE = 30
"""Per standard deviation. A steeper model would put all weight on a few patients, whose rows the sums would show."""

Coefficients = list[list[Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]]]

COUNTED = "rows", "sites", "events", "blurred counts"

_STARTING_RIDGE, _NO_RIDGE, _UNDETERMINED = 0.1, 1e-9, 1e-5


class ModelStatistic(Statistic):
    """Sums for several models at once."""

    encoding = Encoding(2.0**100, 2.0**-80)
    counted_with = (
        "regression",
        "residuals",
        "site fits",
        "weighted outcomes",
        "fit check",
        "entropies",
        "adjusted cumulants",
    )

    exponents: Exponents
    models: list[Model]

    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for model in self.models for name in model.columns))

    def subgroups(self) -> tuple[str, ...]:
        splits = {
            (*(model.subgroup or ())[:1], *[model.treatment] * bool(model.arms or model.arm is not None))
            for model in self.models
        }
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
            if (sample := model.sample(rows, self.exponents)) is not None:
                found = self._sums(number, sample, rows)
                answers[number] = {name: found[name] for name in answers[number]}
        return answers

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        raise NotImplementedError

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        raise NotImplementedError


class Steps(ModelStatistic, omit_defaults=True):
    """The score and information at the coordinator's coefficients."""

    name = "regression"

    coefficients: Coefficients | None = None
    """Without them, each site expands its likelihood about its own rough fit, which gives a good start."""
    last: bool = False
    """Add what is needed at the solution."""
    robust: bool = False
    contrasts: list[Coefficients] | None = None
    """To have the effects corrected: for each model, the treatment's rows of the inverse information."""

    def __post_init__(self) -> None:
        correction.check_count(sum(map(len, self.contrasts or ())))

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for each step of a linear, logistic, Poisson or Cox fit, its likelihood, score and information; at the "
            "last also the counts of rows and events, the sums for robust errors, and one number for heterogeneity. A "
            "fit usually takes two to six steps. A site's intercept or baseline hazard stays there"
        )

    def label(self) -> str:
        return "a model's score and information" + ", with its errors and heterogeneity" * self.last

    def moment(self) -> tuple[int, int]:
        return (3 if self.last and self.robust else 2), 1

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model, size = self.models[number], len(self.models[number].terms(coverage))
        zeros = {"likelihood": 0, "score": np.zeros(size), "information": np.zeros(size * (size + 1) // 2)}
        if self.coefficients is None and model.family != "linear":
            del zeros["likelihood"]
        if self.last:
            zeros |= dict.fromkeys((*COUNTED, "q", "rank"), 0)
        if self.contrasts is not None:
            if not self.last or self.coefficients is None or len(self.contrasts) != len(self.models):
                raise not_allowed("only the last step is corrected, with contrasts for each model")
            zeros |= correction.zeros(len(self.contrasts[number]))
        return zeros | ({"meat": zeros["information"]} if self.last and self.robust else {})

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        upper = np.triu_indices(size := sample.design.shape[1])
        if self.coefficients is None and sample.family != "linear":
            own, found = fit_alone(sample, _STARTING_RIDGE)
            return {"score": found.score + found.information @ own, "information": found.information[upper]} | (
                dict.fromkeys((*COUNTED, "q", "rank"), 0) | {"meat": 0 * upper[0]}
            )
        given = np.zeros(size) if self.coefficients is None else checked(self.coefficients, number, sample)
        found = evaluate(sample, given)
        sums = {"likelihood": found.likelihood, "score": found.score, "information": found.information[upper]}
        if self.last:
            sums |= counts(self.models[number], sample, rows) | {"meat": squared(found.scores, sample.weights)[upper]}
            sums |= _disagreement(sample, found, len(self.models[number].treatment_terms(rows.coverage)))
        if self.contrasts is not None:
            given_rows = self.contrasts[number]
            contrasts = np.array(
                [checked(given_rows, at, replace(sample, family="linear")) for at in range(len(given_rows))]
            )
            sums |= correction.of_site(
                self.models[number], sample, rows, lambda weighted: evaluate(weighted, given).scores @ contrasts.T
            )
        return sums


class Residuals(ModelStatistic, omit_defaults=True):
    """For linear models that were fitted on a covariance: the robust error, heterogeneity, events and correction."""

    name = "residuals"

    coefficients: Coefficients
    contrasts: Coefficients
    """For each model, the treatment's row of the inverse information."""
    robust: bool
    centre: list[float] | None = None
    """Of each variable, if the rows are treated as pooled. Heterogeneity is then not tested."""
    counts_events: bool = False
    corrects: bool = False

    def __post_init__(self) -> None:
        correction.check_count(len(self.models) if self.corrects else 0)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for each linear effect, one number for its robust error and one for heterogeneity between the sites; and "
            "the count of events, if the outcome is binary"
        )

    @property
    def uses(self) -> list[str]:
        wanted = {
            "robust errors": self.robust,
            "heterogeneity": self.centre is None,
            "the count of events": self.counts_events,
            "the correction": self.corrects,
        }
        return [use for use, is_wanted in wanted.items() if is_wanted]

    def label(self) -> str:
        return f"sums of residuals, for {' and '.join(self.uses)}"

    def moment(self) -> tuple[int, int]:
        return (3 if self.robust else 2), 1

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        if self.models[number].family != "linear":
            raise not_allowed("residuals are for linear models")
        wanted = {"q": self.centre is None, "rank": self.centre is None, "meat": self.robust}
        wanted |= {"events": self.counts_events, "blurred counts": self.counts_events}
        zeros: dict[str, Any] = {name: 0 for name, is_wanted in wanted.items() if is_wanted}
        return zeros | (correction.zeros(1) if self.corrects else {})

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        model, coefficients = self.models[number], checked(self.coefficients, number, sample)
        contrast, found = checked(self.contrasts, number, sample), evaluate(sample, coefficients)

        def influence(weighted: Sample) -> Matrix:
            if self.centre is None:
                scores = (found if weighted is sample else evaluate(weighted, coefficients)).scores
            else:
                scores = self._pooled_scores(model, sample, rows, coefficients)
            return np.asarray(scores @ contrast)[:, None]

        sums = {"meat": squared(influence(sample), sample.weights)[0, 0], **_disagreement(sample, found, 1)}
        if self.counts_events:
            sums |= counts(model, sample, rows)
        if self.corrects:
            sums |= correction.of_site(model, sample, rows, influence)
        return sums

    def _pooled_scores(self, model: Model, sample: Sample, rows: Rows, coefficients: Matrix) -> Matrix:
        assert self.centre is not None
        terms = [*model.terms(rows.coverage), Term(model.outcome)]
        means = dict(zip(rows.columns, rows.own(self.centre), strict=True))
        centre = np.array([means[term.column] for term in terms]) / model.units(rows.coverage, self.exponents, terms)
        design = sample.design - centre[:-1]
        return np.asarray(design * (sample.outcome - centre[-1] - design @ coefficients)[:, None])


class SiteFits(ModelStatistic):
    """Each site's own estimate of the treatment's effect, weighted by its precision: a fit in a single sum."""

    name = "site fits"

    corrects: bool = False
    """Where totals are blurred, take each site's estimate from its unweighted rows, and only its precision not."""

    def __post_init__(self) -> None:
        correction.check_count(len(self.models) if self.corrects else 0)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a fit in one sum, the site's own estimate and its square, each weighted by its precision; that "
            "precision; and the counts of rows and events"
        )

    def label(self) -> str:
        return "the sites' estimates, weighted by their precision"

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        size = len(self.models[number].treatment_terms(coverage))
        numbers = dict.fromkeys((*COUNTED, "square", "rank", *(["remaining blur"] if self.corrects else [])), 0)
        return numbers | {"precision": np.zeros((size, size)), "weighted": np.zeros(size)}

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        size, count = len(self.models[number].treatment_terms(rows.coverage)), len(sample.outcome)
        coefficients, found = fit_alone(sample, _NO_RIDGE)
        information, scores = _for_treatment(found, size)
        precision, rank = _inverse(_inverse(information)[0], tolerance=0)
        left = count - 1 - np.linalg.matrix_rank(found.information)
        if is_robust(sample.family):
            inflation = count / max(left, 1) if sample.family == "linear" else 1
            precision = precision @ _inverse(squared(scores, sample.weights) * inflation, tolerance=0)[0] @ precision
        # An arm without events has an infinite effect. With hardly more rows than terms, a site would seem too precise.
        arms = len(np.unique(sample.design[:, :size], axis=0)) if size > 1 else 2
        if not 0 < rank == arms - 1 or left < rows.coverage.study.rules.min_rows / 2 or np.abs(precision).max() > 1e25:
            return self._zeros(number, rows.coverage)
        model = self.models[number]
        sums = counts(model, sample, rows) | {"precision": precision, "rank": rank}
        if self.corrects:
            exact = rows.blur.for_exact_number(*model.effect_columns)
            coefficients = fit_alone(replace(sample, weights=exact.values[sample.marked]), _NO_RIDGE)[0]
            sums["remaining blur"] = correction.remaining_blur(sample, scores, exact)
        weighted = precision @ coefficients[:size]
        return sums | {"weighted": weighted, "square": coefficients[:size] @ weighted}


def is_robust(family: str) -> bool:
    """Whether errors are robust by default. A linear or Poisson model's own variance is seldom right."""
    return family not in ("logistic", "cox")


def checked(coefficients: list[list[float]], number: int, sample: Sample) -> Matrix:
    if number >= len(coefficients) or len(own := np.array(coefficients[number], float)) != sample.design.shape[1]:
        raise not_allowed("a model does not have one coefficient for each term")
    if sample.family != "linear" and np.abs(own).max(initial=0) > MAX_SLOPE:
        raise not_allowed("a model is so steep that it would single patients out")
    return own


def counts(model: Model, sample: Sample, rows: Rows) -> dict[str, Any]:
    """Return what `COUNTED` names. Where totals are blurred, the counts are exact unless they would show a person."""
    used = [rows.blur.for_exact_count(model.subgroup[0])] if model.subgroup else []
    people = used[0].values[sample.marked].sum() if used else len(sample.outcome)
    events = 0.0
    if model.family != "linear" or rows.has_levels(model.outcome):
        used.append(rows.blur.for_exact_count(*model.effect_columns))
        events = float(used[-1].values[sample.marked] @ rows[model.outcome][sample.marked])
    is_blurred = any(weights.variances.any() for weights in used)
    return {"rows": people, "sites": 1, "events": events, "blurred counts": is_blurred}


def squared(scores: Matrix, weights: Matrix) -> Matrix:
    """Sum the products of each patient's scores."""
    return np.asarray((scores.T * weights) @ scores)


def _disagreement(sample: Sample, found: Evaluation, size: int) -> dict[str, Any]:
    """The site's score test of its own effect against the common one. Summed over the sites, that is Cochran's Q."""
    if not size or len(sample.outcome) <= sample.design.shape[1] + 2:
        return {"q": 0, "rank": 0}
    information, scores = _for_treatment(found, size)
    inverse, rank = _inverse(information)
    if not rank:
        return {"q": 0, "rank": 0}
    # The variance of a weighted score has the squares of the weights in it.
    total, variance = sample.weights @ scores, squared(scores, np.square(sample.weights))
    if is_robust(sample.family):
        inverse = _inverse(variance, tolerance=0)[0]
    elif variance.any():
        inverse = inverse * squared(scores, sample.weights).trace() / variance.trace()
    return {"q": total @ inverse @ total, "rank": rank}


def _for_treatment(found: Evaluation, size: int) -> tuple[Matrix, Matrix]:
    """Return the information and the patients' scores for the first terms, once the others have been fitted."""
    information = found.information
    through = np.linalg.lstsq(information[size:, size:], information[size:, :size], rcond=1e-12)[0]
    return information[:size, :size] - information[:size, size:] @ through, found.scores[:, :size] - found.scores[
        :, size:
    ] @ through


def _inverse(matrix: Matrix, tolerance: float = _UNDETERMINED) -> tuple[Matrix, int]:
    """Invert in the directions that the site's rows determine, and count those."""
    values, vectors = np.linalg.eigh(matrix)
    kept = values > max(tolerance, 1e-10 * values.max(initial=0))
    return (vectors[:, kept] / values[kept]) @ vectors[:, kept].T, int(kept.sum())
