"""A site's share of each model's likelihood, once its own intercept or baseline hazard has been fitted.

Given the common slopes, that part of the model involves no other site. So it is solved here and never leaves, and the
sums of what remains are the score and information of the model on the stacked rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

from securefed.array_types import Matrix
from securefed.methods.regression.model import Sample

_WIDEST = 600
"""Linear predictors are kept this close to the largest, so that their exponentials do not vanish."""


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    likelihood: float
    """Its logarithm. For a linear model, minus half the sum of squared residuals."""
    information: Matrix
    scores: Matrix
    """[row, term]: each patient's part of the score, before it is multiplied by their weight."""
    weights: Matrix
    fitted: Matrix | None = None
    centre: Matrix | None = None
    """The design's means, under the model's working weights."""

    @property
    def score(self) -> Matrix:
        return np.asarray(self.weights @ self.scores)


def evaluate(sample: Sample, coefficients: Matrix) -> Evaluation:
    design, outcome, weights = centred(sample.design, sample.weights), sample.outcome, sample.weights
    predictor = design @ coefficients
    if sample.family == "linear":
        residuals = centred(outcome, weights) - predictor
        return _profiled(sample, design, -float(weights @ residuals**2) / 2, residuals, np.ones(len(design)))
    if not outcome.any() or (sample.family == "logistic" and outcome.all()):
        # The intercept is then infinite, and fits these rows whatever the slopes.
        return Evaluation(0, np.zeros((design.shape[1],) * 2), np.zeros_like(design), weights)
    predictor = np.maximum(predictor - predictor.max(), -_WIDEST)
    if sample.family == "cox":
        assert sample.time is not None
        return _cox(design, outcome > 0, sample.time, predictor, weights)
    events = weights @ outcome
    if sample.family == "poisson":
        relative = np.exp(predictor) * (1 if sample.time is None else sample.time)
        means = relative * events / (weights @ relative)
        return _profiled(sample, design, (weights * outcome) @ np.log(means), outcome - means, means)
    # The intercept is the one that predicts as many events as there are.
    low = logit(events / weights.sum())
    predictor += brentq(
        lambda at: weights @ expit(at + predictor) - events, low - 1, low + 1 - predictor.min(), xtol=1e-14
    )
    chances, likelihood = expit(predictor), weights @ (outcome * predictor - np.logaddexp(0, predictor))
    return _profiled(sample, design, likelihood, outcome - chances, chances * expit(-predictor))


def fit_alone(sample: Sample, ridge: float) -> tuple[Matrix, Evaluation]:
    """Fit the model to one site's rows. The ridge keeps finite the slopes that these rows do not determine."""
    coefficients, penalty = np.zeros(size := sample.design.shape[1]), ridge * np.eye(size)
    found = evaluate(sample, coefficients)
    for _ in range(100):
        gradient = found.score - ridge * coefficients
        step = np.linalg.solve(found.information + penalty, gradient)
        if step @ gradient < 1e-20:
            break
        reached = found.likelihood - ridge * coefficients @ coefficients / 2
        for moved in (coefficients + step / 2**halvings for halvings in range(30)):
            if (found := evaluate(sample, moved)).likelihood - ridge * moved @ moved / 2 >= reached - 1e-12 * abs(
                reached
            ):
                break
        coefficients = moved
    return coefficients, found


def centred(values: Matrix, weights: Matrix) -> Matrix:
    """From the first row, so that a large offset costs no digits and a constant becomes exactly 0."""
    shifted = values - values[0]
    return np.asarray(shifted - weights @ shifted / weights.sum())


def _profiled(sample: Sample, design: Matrix, likelihood: float, residuals: Matrix, variances: Matrix) -> Evaluation:
    working = sample.weights * variances
    centre = working @ design / max(working.sum(), 1e-300)
    design = design - centre
    information, scores = (design.T * working) @ design, design * residuals[:, None]
    return Evaluation(float(likelihood), information, scores, sample.weights, sample.outcome - residuals, centre)


def _cox(design: Matrix, is_event: np.ndarray, time: Matrix, predictor: Matrix, weights: Matrix) -> Evaluation:
    """The partial likelihood, with Efron's rule: of d tied events, the k-th has k/d of each of them out of risk.

    Each of the d counts with their mean weight.
    """
    times, at = np.unique(time, return_inverse=True)
    risks = np.exp(predictor)
    weighted = np.column_stack([risks, design * risks[:, None]]) * weights[:, None]

    def by_time(values: Matrix, places: np.ndarray) -> Matrix:
        return np.column_stack([np.bincount(places, column, len(times)) for column in values.T])

    events = np.sort(at[is_event])
    tied = np.bincount(events, minlength=len(times))
    gone = ((np.arange(len(events)) - (tied.cumsum() - tied)[events]) / tied[events])[:, None]
    at_risk = by_time(weighted, at)[::-1].cumsum(axis=0)[::-1][events]
    at_risk -= gone * by_time(weighted[is_event], at[is_event])[events]
    means = at_risk[:, 1:] / at_risk[:, :1]
    counted = np.bincount(at[is_event], weights[is_event], len(times))[events] / tied[events]

    # Each row's cumulative hazard, and the same with each step weighted by the risk set's means.
    steps = np.column_stack([np.ones(len(events)), means]) * counted[:, None] / at_risk[:, :1]
    hazards = by_time(steps, events).cumsum(axis=0)[at] - is_event[:, None] * by_time(steps * gone, events)[at]
    hazards *= risks[:, None]
    observed = is_event[:, None] * (design - (by_time(means, events) / np.maximum(tied, 1)[:, None])[at])
    return Evaluation(
        float(weights[is_event] @ predictor[is_event] - counted @ np.log(at_risk[:, 0])),
        (design.T * (weights * hazards[:, 0])) @ design - (means.T * counted) @ means,
        observed - (design * hazards[:, :1] - hazards[:, 1:]),
        weights,
    )
