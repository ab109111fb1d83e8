"""The families of regression. To add one, write its class here and list it in `FAMILIES`.

Each site has its own intercept, or its own baseline hazard. Given the common slopes, that part of the model involves
no other site, so the site solves for it and never sends it. What the sites then send adds up to the score and the
information of the same model on the stacked rows.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Literal

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from securefed.analysis.screening.needs import Range
from securefed.array_types import Matrix
from securefed.errors import InputError
from securefed.methods.regression import cox
from securefed.methods.regression.sample import Evaluation, Sample, centred
from securefed.option_text import option

_WIDEST = 600
"""Linear predictors are kept within this distance of the largest, so that their exponentials do not underflow to 0."""


class Family(ABC):
    """Everything that differs between two kinds of regression."""

    name: str
    """The value of `model=`, which is also how a question names the family."""
    label: str
    """The name in running text, as in "a Poisson model"."""
    description: str
    """How a result describes the model."""
    is_least_squares = False
    """Whether the outcome is a measurement, and effects are differences. Otherwise the outcome counts events, and
    effects are the logarithms of ratios."""
    is_robust_by_default = False
    """True if the family's own formula for the outcome's variance is seldom right."""
    has_intercept = True
    time: Literal["none", "optional", "required"] = "none"
    """Whether the model takes `time=`."""

    @abstractmethod
    def evaluate(self, sample: Sample, slopes: Matrix) -> Evaluation:
        """Return the site's share of the likelihood at these slopes."""

    @abstractmethod
    def scale(self, has_time: bool) -> str:
        """Return "effect" for a difference, or else the name of the ratio."""

    @abstractmethod
    def check_outcome(self, name: str, values: Range) -> None:
        """Raise `InputError` if the outcome has values that the family cannot model."""

    def check_time(self, name: str, values: Range) -> None:
        if values.has_negative:
            raise InputError(
                f"the time {name!r} is negative for someone; correct it or, if it is a code for a missing value, "
                "declare the code with " + option("missing")
            )

    def as_risk_ratio(self, ratio: float) -> float:
        """Convert the family's ratio to a risk ratio for a common outcome, as the E-value needs."""
        return ratio


class Linear(Family):
    name = label = "linear"
    description = "Linear regression"
    is_least_squares = True
    is_robust_by_default = True

    def evaluate(self, sample: Sample, slopes: Matrix) -> Evaluation:
        design = centred(sample.design, sample.weights)
        residuals = centred(sample.outcome, sample.weights) - design @ slopes
        likelihood = -float(sample.weights @ residuals**2) / 2
        return Evaluation.of_rows(sample, design, likelihood, residuals, curvatures=np.ones(len(design)))

    def scale(self, has_time: bool) -> str:
        return "effect"

    def check_outcome(self, name: str, values: Range) -> None:
        """Any number will do."""


class EventFamily(Family):
    """A family whose outcome counts events. By default a row has one event or none."""

    def evaluate(self, sample: Sample, slopes: Matrix) -> Evaluation:
        design = centred(sample.design, sample.weights)
        if not self.has_finite_intercept(sample.outcome):
            # An infinite intercept fits these rows whatever the slopes are, so the site says nothing about them.
            return Evaluation(0, np.zeros((design.shape[1],) * 2), np.zeros_like(design), sample.weights)
        return self.at_best_intercept(sample, design, _relative_predictor(design, slopes))

    @abstractmethod
    def at_best_intercept(self, sample: Sample, design: Matrix, predictor: Matrix) -> Evaluation:
        """Solve for the site's intercept, and evaluate the likelihood there.

        Args:
            design: The centred terms.
            predictor: Each row's linear predictor without an intercept. The largest is 0.
        """

    def has_finite_intercept(self, outcome: Matrix) -> bool:
        return bool(outcome.any())

    def check_outcome(self, name: str, values: Range) -> None:
        self.check_coding(name, values)
        if not values.has_positive:
            raise InputError(
                f"no events: {name!r} is 0 for everyone, so there is no ratio to estimate; check its coding"
            )

    def check_coding(self, name: str, values: Range) -> None:
        if values.is_not_binary:
            raise InputError(
                f"the outcome {name!r} of a {self.label} model must be 0 or 1, but has other values; recode it, or "
                "name the value that marks an event with " + option("event")
            )


class Logistic(EventFamily):
    name = label = "logistic"
    description = "Logistic regression"

    def scale(self, has_time: bool) -> str:
        return "odds ratio"

    def has_finite_intercept(self, outcome: Matrix) -> bool:
        return bool(outcome.any() and not outcome.all())

    def at_best_intercept(self, sample: Sample, design: Matrix, predictor: Matrix) -> Evaluation:
        outcome, weights = sample.outcome, sample.weights
        predictor = predictor + self.best_intercept(outcome, weights, predictor)
        risks = expit(predictor)
        likelihood = float(weights @ (outcome * predictor - np.logaddexp(0, predictor)))
        return Evaluation.of_rows(sample, design, likelihood, outcome - risks, risks * expit(-predictor))

    def best_intercept(self, outcome: Matrix, weights: Matrix, predictor: Matrix) -> float:
        """Return the intercept that predicts as many events as there are."""
        events = weights @ outcome

        def surplus_of_events(intercept: float) -> float:
            return float(weights @ expit(intercept + predictor) - events)

        log_odds = logit(events / weights.sum())
        low, high = log_odds - 1 - predictor.max(), log_odds + 1 - predictor.min()
        return float(brentq(surplus_of_events, low, high, xtol=1e-14))

    def as_risk_ratio(self, ratio: float) -> float:
        return math.sqrt(ratio)


class Poisson(EventFamily):
    name = "poisson"
    label = "Poisson"
    description = "Poisson regression"
    is_robust_by_default = True
    time = "optional"

    def scale(self, has_time: bool) -> str:
        return "rate ratio" if has_time else "risk ratio"

    def at_best_intercept(self, sample: Sample, design: Matrix, predictor: Matrix) -> Evaluation:
        outcome, weights = sample.outcome, sample.weights
        relative_means = np.exp(predictor)
        if sample.time is not None:
            relative_means = relative_means * (sample.time if sample.start is None else sample.time - sample.start)
        # The best intercept predicts as many events as there are.
        means = relative_means * (weights @ outcome) / (weights @ relative_means)
        likelihood = float((weights * outcome) @ np.log(means))
        return Evaluation.of_rows(sample, design, likelihood, outcome - means, means)

    def check_coding(self, name: str, values: Range) -> None:
        if values.has_negative:
            raise InputError(
                f"the outcome {name!r} of a Poisson model counts events, but has a negative value; correct it"
            )

    def check_time(self, name: str, values: Range) -> None:
        super().check_time(name, values)
        if values.has_zero:
            raise InputError(
                f"the time at risk {name!r} is 0 for someone; make it positive or, to drop such rows, declare 0 as a "
                "missing value with " + option("missing")
            )


class Cox(EventFamily):
    name = "cox"
    label = "Cox"
    description = "Cox regression, stratified by site, with Efron's rule for ties"
    has_intercept = False
    time = "required"

    def scale(self, has_time: bool) -> str:
        return "hazard ratio"

    def at_best_intercept(self, sample: Sample, design: Matrix, predictor: Matrix) -> Evaluation:
        return cox.RiskSets(sample, design, predictor).evaluate()

    def trend(self, sample: Sample, slopes: Matrix) -> cox.Trend:
        """Return the site's share of the test of proportional hazards. The sample must have an event."""
        design = centred(sample.design, sample.weights)
        return cox.RiskSets(sample, design, _relative_predictor(design, slopes)).trend()

    def as_risk_ratio(self, ratio: float) -> float:
        return float((1 - 0.5 ** math.sqrt(ratio)) / (1 - 0.5 ** math.sqrt(1 / ratio)))


def _relative_predictor(design: Matrix, slopes: Matrix) -> Matrix:
    predictor = design @ slopes
    return np.asarray(np.maximum(predictor - predictor.max(), -_WIDEST))


LINEAR, LOGISTIC, COX = Linear(), Logistic(), Cox()

FAMILIES: dict[str, Family] = {family.name: family for family in (LINEAR, LOGISTIC, Poisson(), COX)}
