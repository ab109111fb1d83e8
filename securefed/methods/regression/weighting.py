"""A site's side of AIPW: each arm's mean outcome, from a model of the outcome and a model of who is in that arm.

A patient contributes  μ + [in a] (y − μ) / π  to the mean of arm a. Here y is the patient's outcome, μ the outcome that
is predicted for them in arm a, and π their propensity: their predicted probability of being in arm a.

The standard error is the sandwich estimator of the whole procedure, including the fitting of both models. So it holds
even if one of the two models is wrong.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from scipy.special import expit

from securefed.array_types import Flags, Matrix
from securefed.methods.regression import correction, counts
from securefed.methods.regression.families import LINEAR, LOGISTIC, Family
from securefed.methods.regression.model import Model
from securefed.methods.regression.sample import Sample, centred
from securefed.methods.regression.statistics import Coefficients, ModelStatistic, per_term, safe_slopes
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows, not_allowed

# Both limits are relative to the share of the site's patients who are in the arm.
LEAST_PROPENSITY = 0.02
"""A lower propensity is raised to this floor, so that no patient gets an enormous weight."""
UNLIKELY = 0.1
"""A patient with a lower propensity is counted as unlikely to be in the arm."""
_LEAST_VARIANCE = 1e-6
"""Keeps a site's precision within the encoding, even if the models predict its outcomes perfectly."""
_BORROWED_PATIENTS = 4
"""An arm's residual variance at a site is pulled up to that of the whole site, with the weight of so many patients."""


class Slopes(msgspec.Struct, forbid_unknown_fields=True):
    """One number for each arm and covariate term, in each of AIPW's two models."""

    outcome: Coefficients
    propensity: Coefficients = msgspec.field(name="chance")


@dataclass(frozen=True, eq=False)
class _Arm:
    """What each of a site's patients contributes to the mean of one arm."""

    is_in: Matrix
    weights: Matrix
    """The inverse of the propensity for a patient in the arm, and 0 for any other patient."""
    residuals: Matrix
    is_unlikely: Flags
    """[2, row]: whether the propensity is below `UNLIKELY`, and whether it is below `LEAST_PROPENSITY`."""
    contributions: Matrix
    by_intercepts: Matrix
    """How each patient moves the mean by way of the site's own two intercepts."""
    gradients: tuple[Matrix, Matrix]
    """The derivatives of the site's total contribution by the slopes of the outcome model and the propensity model."""
    scores: tuple[Matrix, Matrix]
    """Each patient's scores in those two models."""


class WeightedOutcomes(ModelStatistic, omit_defaults=True):
    """AIPW's sums. They are asked for twice: first for the arms' means, and then, with `effects`, for the errors.

    Each of `models` names the columns and the `arms`, and has no single `arm`.
    """

    name = "weighted outcomes"

    slopes: list[Slopes]
    through_slopes: list[Slopes] | None = None
    """For the errors: the summed gradients times the inverse information."""
    effects: Coefficients | None = None
    """For the errors: the effects that the first sum gave."""
    corrects: bool = False
    predictors: list[Coefficients] | None = None
    """With the errors: for each model and arm, the slopes of a linear predictor to sum. See `predictions.py`."""

    def __post_init__(self) -> None:
        if self.corrects:
            correction.check_count(sum(map(len, self.effects or ())))

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for AIPW, by arm: the weighted sums of the outcome and the covariates, the weights and their squares, and "
            "how many patients were unlikely to be in it; then the sums for the errors, and for heterogeneity; and "
            "for the effects of single people, the sums of each arm's linear predictor and of its square"
        )

    def label(self) -> str:
        if self.effects is None:
            return "weighted sums by arm, for the means, balance and overlap"
        return "weighted sums by arm, for the errors"

    def moment(self) -> tuple[int, int]:
        return (2 if self.effects is None else 3), 1

    def compute(self, rows: Rows) -> list[dict[str, Any]]:
        answers = self.shape(rows.coverage)
        for number, model in enumerate(self.models):
            sample = model.for_arm(0).sample(rows, self.exponents, model.taking_part(rows))
            if sample is not None and self.effects is None:
                answers[number] |= _means(model, sample, rows, self._arms(number, sample, rows))
            elif sample is not None:
                answers[number] |= self._errors(number, sample, rows)
            if "predictors" in answers[number]:
                answers[number]["predictors"] += self._powers_of_predictors(number, rows)
        return answers

    def _powers_of_predictors(self, number: int, rows: Rows) -> Matrix | float:
        """Return [power, arm]: the sums of the linear predictors to the power of 0, 1 and, if logistic, 2.

        A site that lacks an arm adds to these sums too. The screening gave the columns' means over all the sites, and
        a mean without one site could be subtracted from those to give that site's own mean.
        """
        assert self.predictors is not None
        model = self.models[number]
        everyone = msgspec.structs.replace(model, arms=()).taking_part(rows)
        sample = model.for_arm(0).sample(rows, self.exponents, everyone)
        if sample is None:
            return 0.0
        slopes = np.array([per_term(self.predictors[number], at, sample) for at in range(len(model.arms))])
        predictors = sample.design @ slopes.T
        return np.array([sample.weights @ predictors**power for power in range(_powers(model))])

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model = self.models[number]
        arms, size = len(model.arms), len(model.for_arm(0).terms(coverage))
        given: list[Any] = [self.slopes, *filter(None, (self.through_slopes, self.effects))]
        if self.predictors is not None:
            given.append(self.predictors)
        if model.kind not in (LINEAR, LOGISTIC) or arms < 2 or any(len(each) != len(self.models) for each in given):
            raise not_allowed("AIPW takes a linear or logistic model, two arms or more, and its slopes")
        if self.effects is not None:
            square = np.zeros((arms - 1, arms - 1))
            errors = {"meat": square, "q": 0, "precision": square, "deviation": np.zeros(arms - 1)}
            if self.predictors is not None:
                errors["predictors"] = np.zeros((_powers(model), arms))
            return errors | (correction.zeros(arms - 1) if self.corrects else {})
        of_arms = "people", "weighted people", "means", "weights", "squared weights", "unlikely", "clipped"
        by_arm = dict.fromkeys(of_arms, np.zeros(arms))
        by_term = dict.fromkeys(("plain", "weighted", "outcome", "chance"), np.zeros((arms, size)))
        return {**counts.zeros(model, coverage), "squares": np.zeros(size + 1), **by_arm, **by_term}

    def _arms(self, number: int, sample: Sample, rows: Rows) -> list[_Arm]:
        model = self.models[number]
        members = [1.0 * (rows[model.treatment][sample.marked] == arm) for arm in model.arms]
        return [_arm(model.kind, sample, is_in, self.slopes[number], at) for at, is_in in enumerate(members)]

    def _errors(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        arms = self._arms(number, sample, rows)
        direct, by_slopes = self._influence(number, sample, arms)
        total = sample.weights @ direct
        # If the effect is the same everywhere, the site's deviation belongs to the residuals of its smallest arm.
        in_smallest_arm = min(sample.patients.count(arm.is_in > 0) for arm in arms)
        unseen = _unseen_variance(sample, arms) + np.outer(total, total) / in_smallest_arm
        size = sample.weights.sum()
        variance = sample.meat(direct, weight_power=2) + unseen + _LEAST_VARIANCE * size * np.eye(len(total))
        inverse = np.linalg.inv(variance)
        sums = {
            "meat": sample.meat(direct + by_slopes) + unseen,
            "q": total @ inverse @ total,
            "precision": size**2 * inverse,
            "deviation": size * inverse @ total,
        }
        if self.corrects:

            def whole_influence(weighted: Sample) -> Matrix:
                return np.asarray(self._influence(number, weighted, self._arms(number, weighted, rows)).sum(axis=0))

            sums |= correction.of_site(self.models[number], sample, rows, whole_influence)
        return sums

    def _influence(self, number: int, sample: Sample, arms: list[_Arm]) -> Matrix:
        """Return [2, row, effect]: how each patient moves the effects directly, and through the common slopes."""
        if self.through_slopes is None or self.effects is None or len(self.effects[number]) != len(arms) - 1:
            raise not_allowed("the errors of AIPW take its effects, and how those depend on the slopes")
        through, moved = self.through_slopes[number], []
        for at, arm in enumerate(arms):
            outcome_scores, propensity_scores = arm.scores
            by_slopes = outcome_scores @ per_term(through.outcome, at, sample)
            by_slopes += propensity_scores @ per_term(through.propensity, at, sample)
            moved.append(np.stack([arm.contributions + arm.by_intercepts, by_slopes]))
        influence = np.stack([each - moved[0] for each in moved[1:]], axis=-1)
        influence[0] -= self.effects[number]
        return influence


def _powers(model: Model) -> int:
    return 2 if model.kind is LINEAR else 3


def _predicted_outcomes(family: Family, sample: Sample, members: Matrix, slopes: Matrix) -> tuple[Matrix, Matrix]:
    """Predict everyone's outcome, with the intercept that fits this site's patients in one arm.

    Return the residuals, and the derivative of each prediction by its linear predictor.
    """
    predictor = centred(sample.design, sample.weights) @ slopes
    if family is LINEAR:
        residuals = centred(sample.outcome, sample.weights) - predictor
        return residuals - members @ residuals / members.sum(), np.ones(len(residuals))
    in_arm = sample.outcome[members > 0]
    risks = np.full(len(predictor), in_arm[0])
    if LOGISTIC.has_finite_intercept(in_arm):
        risks = expit(predictor + LOGISTIC.best_intercept(sample.outcome, members, predictor))
    return sample.outcome - risks, risks * (1 - risks)


def _arm(family: Family, sample: Sample, is_in: Matrix, slopes: Slopes, at: int) -> _Arm:
    secret = sample.weights
    members = secret * is_in
    design = centred(sample.design, secret)

    # The outcome model.
    residuals, steepness = _predicted_outcomes(family, sample, members, safe_slopes(family, slopes.outcome, at, sample))
    outcome_information = max(float(members @ steepness), 1e-12)
    design_from_arm = design - (members * steepness) @ design / outcome_information

    # The propensity model.
    membership = dataclasses.replace(sample, outcome=is_in)
    evaluation = LOGISTIC.evaluate(membership, safe_slopes(LOGISTIC, slopes.propensity, at, membership))
    assert evaluation.fitted is not None
    assert evaluation.centre is not None
    propensities, share = evaluation.fitted, is_in.mean()
    weights = is_in / np.maximum(propensities, LEAST_PROPENSITY * share)

    # How a patient's contribution changes with the linear predictors of their outcome and of their propensity.
    by_outcome = secret * (1 - weights) * steepness
    by_odds = -secret * weights * residuals * (1 - propensities) * (propensities > LEAST_PROPENSITY * share)
    by_outcome_intercept = by_outcome.sum() * is_in * residuals / outcome_information
    intercept_information = max((secret * propensities) @ (1 - propensities), 1e-12)
    by_odds_intercept = by_odds.sum() * (is_in - propensities) / intercept_information
    return _Arm(
        is_in,
        weights,
        residuals,
        is_unlikely=np.array([propensities < limit * share for limit in (UNLIKELY, LEAST_PROPENSITY)]),
        contributions=sample.outcome - residuals + weights * residuals,
        by_intercepts=by_outcome_intercept + by_odds_intercept,
        gradients=(by_outcome @ design_from_arm, by_odds @ (design - evaluation.centre)),
        scores=(design_from_arm * (is_in * residuals)[:, None], evaluation.scores),
    )


def _unseen_variance(sample: Sample, arms: list[_Arm]) -> Matrix:
    """Return what the sandwich misses of the effects' covariance, because a site has few patients in some arm.

    Those patients have large weights, and the site's intercept is fitted to them. If they happen to have the same
    outcome, their residuals vanish, and the least certain part of the estimate would look certain.
    """
    by_patient, secret = sample.patients.sum, sample.patients.first(sample.weights)
    members = [secret * (by_patient(arm.is_in) > 0) for arm in arms]
    residuals = [by_patient(arm.is_in * arm.residuals) / np.maximum(by_patient(arm.is_in), 1) for arm in arms]
    patients, squares = np.sum(members, axis=1), np.square(residuals) @ secret

    own_variances = squares / patients
    borrowed_squares = _BORROWED_PATIENTS * squares.sum() / patients.sum()
    pulled_variances = (squares + borrowed_squares) / (patients - 1 + _BORROWED_PATIENTS)
    squared_weights = np.square([by_patient(arm.weights) for arm in arms]) @ secret
    unseen = np.maximum(pulled_variances - own_variances, 0) * squared_weights
    # Every effect is a difference from the first arm, so all share that arm's part.
    return np.asarray(unseen[0] + np.diag(unseen[1:]))


def _means(model: Model, sample: Sample, rows: Rows, arms: list[_Arm]) -> dict[str, Any]:
    secret = sample.weights
    for_sizes = rows.blur.for_exact_count(model.treatment)
    design = centred(sample.design, secret)
    few = np.array([[sample.patients.count(marked) for marked in arm.is_unlikely] for arm in arms], float).T
    labels = [noise_labels(model.treatment, model.arms, f"{what} {model!r}") for what in range(2)]
    # Most sites have no unlikely patient, and add no noise. So a site that has one adds all the noise, not a share.
    few += (few > 0) * rows.blur.count_noise(np.array(labels, np.uint64), is_shared=False)
    sums = counts.of_site(model, sample, rows)
    return sums | {
        "blurred counts": sums["blurred counts"] or for_sizes.variances.any(),
        "squares": secret @ np.square(np.column_stack([design, centred(sample.outcome, secret)])),
        "people": np.array([for_sizes.values[sample.marked] @ arm.is_in for arm in arms]),
        "weighted people": np.array([secret @ arm.is_in for arm in arms]),
        "means": np.array([secret @ arm.contributions for arm in arms]),
        "weights": np.array([secret @ arm.weights for arm in arms]),
        "squared weights": np.array([secret @ np.square(arm.weights) for arm in arms]),
        "unlikely": few[0],
        "clipped": few[1],
        "plain": np.array([(secret * arm.is_in) @ design for arm in arms]),
        "weighted": np.array([(secret * arm.weights) @ design for arm in arms]),
        "outcome": np.array([arm.gradients[0] for arm in arms]),
        "chance": np.array([arm.gradients[1] for arm in arms]),
    }
