"""What a site sends for a regression: steps of Newton's method, sums of residuals, or its own fit."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
import numpy as np

from securefed.analysis.statistic import Statistic
from securefed.arrays import Indices, Matrix
from securefed.encoding import Encoding
from securefed.methods.regression.design import MAX_TERMS, Model, Sample, Term
from securefed.methods.regression.likelihoods import Evaluation, evaluate, fit_alone
from securefed.tables.coverage import Coverage
from securefed.tables.rows import Exponents, Rows, not_allowed
from securefed.tables.tensor_cells import cells

MAX_SLOPE = 30
"""Per standard deviation. A steeper model would put all weight on a few patients, whose rows the sums would show."""

Coefficients = list[list[Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]]]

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
            zeros |= dict.fromkeys(("rows", "sites", "q", "rank", *["events"] * (model.family != "linear")), 0)
        return zeros | ({"meat": zeros["information"]} if self.last and self.robust else {})

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        upper = np.triu_indices(size := sample.design.shape[1])
        if self.coefficients is None and sample.family != "linear":
            own, found = fit_alone(sample, _STARTING_RIDGE)
            return {"score": found.score + found.information @ own, "information": found.information[upper]} | (
                dict.fromkeys(("rows", "sites", "q", "rank", "events"), 0) | {"meat": 0 * upper[0]}
            )
        given = np.zeros(size) if self.coefficients is None else checked(self.coefficients, number, sample)
        found = evaluate(sample, given)
        sums = {"likelihood": found.likelihood, "score": found.score, "information": found.information[upper]}
        if self.last:
            sums |= _counts(sample) | {"meat": (found.scores.T @ found.scores)[upper]}
            sums |= _disagreement(sample, found, len(self.models[number].treatment_terms(rows.coverage)))
        return sums


class Residuals(ModelStatistic, omit_defaults=True):
    """For linear models that were fitted on a covariance: two numbers each, for the robust error and heterogeneity."""

    name = "residuals"

    coefficients: Coefficients
    contrasts: Coefficients | None
    """The combination of the terms that leaves the treatment's residual. Without it, errors are classical."""
    centre: list[float] | None = None
    """Of each variable, if the rows are treated as pooled. Heterogeneity is then not tested."""

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return "for each linear effect, one number for its robust error and one for heterogeneity between the sites"

    def label(self) -> str:
        uses = ["robust errors"] * (self.contrasts is not None) + ["heterogeneity"] * (self.centre is None)
        return f"sums of residuals, for {' and '.join(uses)}"

    def moment(self) -> tuple[int, int]:
        return (2 if self.contrasts is None else 3), 1

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        if self.models[number].family != "linear":
            raise not_allowed("residuals are for linear models")
        return dict.fromkeys([*["q", "rank"] * (self.centre is None), *["meat"] * (self.contrasts is not None)], 0)

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        model, coefficients = self.models[number], checked(self.coefficients, number, sample)
        scores = (found := evaluate(sample, coefficients)).scores
        if self.centre is not None:
            terms, means = model.terms(rows.coverage), dict(zip(rows.columns, rows.own(self.centre), strict=True))
            terms.append(Term(model.outcome))
            centre = np.array([means[term.column] for term in terms]) / model.units(
                rows.coverage, self.exponents, terms
            )
            design = sample.design - centre[:-1]
            scores = design * (sample.outcome - centre[-1] - design @ coefficients)[:, None]
        influence = 0 * scores[:, 0] if self.contrasts is None else scores @ checked(self.contrasts, number, sample)
        return {"meat": influence @ influence, **_disagreement(sample, found, 1)}


class SiteFits(ModelStatistic):
    """Each site's own estimate of the treatment's effect, weighted by its precision: a fit in a single sum."""

    name = "site fits"

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for a fit in one sum, the site's own estimate and its square, each weighted by its precision; that "
            "precision; and the counts of rows and events"
        )

    def label(self) -> str:
        return "the sites' estimates, weighted by their precision"

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model, size = self.models[number], len(self.models[number].treatment_terms(coverage))
        counts = dict.fromkeys(("rows", "sites", "square", "rank", *["events"] * (model.family != "linear")), 0)
        return counts | {"precision": np.zeros((size, size)), "weighted": np.zeros(size)}

    def _sums(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        size, count = len(self.models[number].treatment_terms(rows.coverage)), len(sample.outcome)
        coefficients, found = fit_alone(sample, _NO_RIDGE)
        information, scores = _for_treatment(found, size)
        precision, rank = _inverse(_inverse(information)[0], tolerance=0)
        left = count - 1 - np.linalg.matrix_rank(found.information)
        if is_robust(sample.family):
            inflation = count / max(left, 1) if sample.family == "linear" else 1
            precision = precision @ _inverse(scores.T @ scores * inflation, tolerance=0)[0] @ precision
        # An arm without events has an infinite effect. With hardly more rows than terms, a site would seem too precise.
        arms = len(np.unique(sample.design[:, :size], axis=0)) if size > 1 else 2
        if not 0 < rank == arms - 1 or left < rows.coverage.study.rules.min_rows / 2 or np.abs(precision).max() > 1e25:
            return self._zeros(number, rows.coverage)
        weighted = precision @ coefficients[:size]
        square = coefficients[:size] @ weighted
        return _counts(sample) | {"precision": precision, "weighted": weighted, "square": square, "rank": rank}


def is_robust(family: str) -> bool:
    """Whether errors are robust by default. A linear or Poisson model's own variance is seldom right."""
    return family not in ("logistic", "cox")


def checked(coefficients: list[list[float]], number: int, sample: Sample) -> Matrix:
    if number >= len(coefficients) or len(own := np.array(coefficients[number], float)) != sample.design.shape[1]:
        raise not_allowed("a model does not have one coefficient for each term")
    if sample.family != "linear" and np.abs(own).max(initial=0) > MAX_SLOPE:
        raise not_allowed("a model is so steep that it would single patients out")
    return own


def _counts(sample: Sample) -> dict[str, Any]:
    return {"rows": len(sample.outcome), "sites": 1, "events": sample.outcome.sum()}


def _disagreement(sample: Sample, found: Evaluation, size: int) -> dict[str, Any]:
    """The site's score test of its own effect against the common one. Summed over the sites, that is Cochran's Q."""
    if not size or len(sample.outcome) <= sample.design.shape[1] + 2:
        return {"q": 0, "rank": 0}
    information, scores = _for_treatment(found, size)
    inverse, rank = _inverse(information)
    if rank and is_robust(sample.family):
        inverse = _inverse(scores.T @ scores, tolerance=0)[0]
    return {"q": scores.sum(axis=0) @ inverse @ scores.sum(axis=0) if rank else 0, "rank": rank}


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
