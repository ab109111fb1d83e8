"""A site's side of AIPW: each arm's mean outcome, from a model of that outcome and a model of who gets that arm.

A patient's part in the mean of arm a is  μ + [in a] (y − μ) / π,  with μ the predicted outcome and π the chance of a.
Its error is the sandwich of the whole procedure, with the fitting of both models, so it holds when either is wrong.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed.array_types import Matrix
from securefed.methods.regression import correction
from securefed.methods.regression.families import centred, evaluate
from securefed.methods.regression.model import Model, Sample
from securefed.methods.regression.statistics import COUNTED, Coefficients, ModelStatistic, checked, counts, squared
from securefed.tables.coverage import Coverage
from securefed.tables.noise import noise_labels
from securefed.tables.rows import Rows, not_allowed

LEAST_CHANCE, UNLIKELY = 0.02, 0.1
"""As shares of an arm's share at the site. No one is weighted as if their chance were below the first."""


class Slopes(msgspec.Struct, forbid_unknown_fields=True):
    """For each arm, a number for each covariate's term, in the model of the outcome and in that of the arm."""

    outcome: Coefficients
    chance: Coefficients


@dataclass(frozen=True, eq=False)
class _Arm:
    """One site's patients, for the mean of one arm."""

    is_in: Matrix
    weights: Matrix
    """The inverse of each patient's chance of the arm, or 0 for those in another."""
    is_unlikely: Matrix
    parts: Matrix
    by_intercepts: Matrix
    """How each patient moves the mean through the site's own two intercepts."""
    gradients: tuple[Matrix, Matrix]
    """Of the site's sum of parts, by the slopes of the two models."""
    scores: tuple[Matrix, Matrix]


class WeightedOutcomes(ModelStatistic, omit_defaults=True):
    """Asked twice: for the means, and then for their errors. Each of `models` names the columns, with no `arm`."""

    name = "weighted outcomes"

    slopes: list[Slopes]
    through_slopes: list[Slopes] | None = None
    """The summed gradients times the inverse information, for the errors."""
    effects: Coefficients | None = None
    corrects: bool = False

    def __post_init__(self) -> None:
        correction.check_count(sum(map(len, self.effects or ())) if self.corrects else 0)

    @classmethod
    def describe(cls, coverage: Coverage) -> str:
        return (
            "for AIPW, by arm: the weighted sums of the outcome and the covariates, the weights and their squares, and "
            "how many patients were unlikely to be in it; then the sums for the errors, and one for heterogeneity"
        )

    def label(self) -> str:
        return "weighted sums by arm, " + (
            "for the means, balance and overlap" if self.effects is None else "for the errors"
        )

    def moment(self) -> tuple[int, int]:
        return (2 if self.effects is None else 3), 1

    def compute(self, rows: Rows) -> list[dict[str, Any]]:
        answers = self.shape(rows.coverage)
        for number, model in enumerate(self.models):
            sample = replace(model, arm=0).sample(rows, self.exponents, model.taking_part(rows))
            if sample is not None and self.effects is None:
                answers[number] = _means(model, sample, rows, self._arms(number, sample, rows))
            elif sample is not None:
                answers[number] = self._errors(number, sample, rows)
        return answers

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model = self.models[number]
        arms, size = len(model.arms), len(replace(model, arm=0).terms(coverage))
        given: list[Any] = [self.slopes, *filter(None, (self.through_slopes, self.effects))]
        if model.family != "linear" or arms < 2 or any(len(each) != len(self.models) for each in given):
            raise not_allowed("AIPW takes a linear model, two arms or more, and its slopes")
        if self.effects is not None:
            errors = {"meat": np.zeros((arms - 1, arms - 1)), "q": 0}
            return errors | (correction.zeros(arms - 1) if self.corrects else {})
        of_arms = "people", "weighted people", "means", "weights", "squared weights", "unlikely", "clipped"
        by_arm = dict.fromkeys(of_arms, np.zeros(arms))
        by_term = dict.fromkeys(("plain", "weighted", "outcome", "chance"), np.zeros((arms, size)))
        return {**dict.fromkeys(COUNTED, 0), "squares": np.zeros(size + 1), **by_arm, **by_term}

    def _arms(self, number: int, sample: Sample, rows: Rows) -> list[_Arm]:
        model = self.models[number]
        members = [1.0 * (rows[model.treatment][sample.marked] == arm) for arm in model.arms]
        return [_arm(sample, is_in, self.slopes[number], at) for at, is_in in enumerate(members)]

    def _errors(self, number: int, sample: Sample, rows: Rows) -> dict[str, Any]:
        own, by_slopes = self._influence(number, sample, rows)
        total, variance = sample.weights @ own, squared(own, np.square(sample.weights))
        sums = {
            "meat": squared(own + by_slopes, sample.weights),
            "q": total @ np.linalg.pinv(variance, hermitian=True) @ total,
        }
        if self.corrects:
            sums |= correction.of_site(
                self.models[number], sample, rows, lambda weighted: self._influence(number, weighted, rows).sum(axis=0)
            )
        return sums

    def _influence(self, number: int, sample: Sample, rows: Rows) -> Matrix:
        """Return [2, row, effect]: how each patient moves the effects directly, and through the common slopes."""
        arms = self._arms(number, sample, rows)
        if self.through_slopes is None or self.effects is None or len(self.effects[number]) != len(arms) - 1:
            raise not_allowed("the errors of AIPW take its effects, and how those depend on the slopes")
        through, moved = self.through_slopes[number], []
        for at, arm in enumerate(arms):
            by_slopes = sum(
                scores @ checked(slopes, at, sample)
                for scores, slopes in zip(arm.scores, (through.outcome, through.chance), strict=True)
            )
            moved.append(np.stack([arm.parts + arm.by_intercepts, by_slopes]))
        influence = np.stack([each - moved[0] for each in moved[1:]], axis=-1)
        influence[0] -= self.effects[number]
        return influence


def _arm(sample: Sample, is_in: Matrix, slopes: Slopes, at: int) -> _Arm:
    secret, members = sample.weights, sample.weights * is_in
    design, share = centred(sample.design, secret), is_in.mean()
    from_arm = design - members @ design / members.sum()
    residuals = centred(sample.outcome, secret) - from_arm @ checked(slopes.outcome, at, sample)
    residuals -= members @ residuals / members.sum()

    of_arm = dataclasses.replace(sample, family="logistic", outcome=is_in)
    chance = evaluate(of_arm, checked(slopes.chance, at, of_arm))
    assert chance.fitted is not None
    assert chance.centre is not None
    weights = is_in / np.maximum(chance.fitted, LEAST_CHANCE * share)
    # How a patient's part changes with their predicted outcome, and with the log odds of their arm.
    by_outcome = secret * (1 - weights)
    by_odds = -secret * weights * residuals * (1 - chance.fitted) * (chance.fitted > LEAST_CHANCE * share)
    return _Arm(
        is_in,
        weights,
        np.array([chance.fitted < limit * share for limit in (UNLIKELY, LEAST_CHANCE)], float),
        sample.outcome - residuals + weights * residuals,
        by_outcome.sum() * is_in * residuals / members.sum()
        + by_odds.sum() * (is_in - chance.fitted) / max((secret * chance.fitted) @ (1 - chance.fitted), 1e-12),
        (by_outcome @ from_arm, by_odds @ (design - chance.centre)),
        (from_arm * (is_in * residuals)[:, None], chance.scores),
    )


def _means(model: Model, sample: Sample, rows: Rows, arms: list[_Arm]) -> dict[str, Any]:
    secret, for_sizes = sample.weights, rows.blur.for_exact_count(model.treatment)
    design = centred(sample.design, secret)
    few = np.array([arm.is_unlikely.sum(axis=1) for arm in arms]).T
    labels = [noise_labels(model.treatment, model.arms, f"{what} {model!r}") for what in range(2)]
    # Most sites have no such patient, and add no noise. So each site that has one adds all the noise.
    few += (few > 0) * rows.blur.count_noise(np.array(labels, np.uint64), is_shared=False)
    sums = counts(model, sample, rows)
    return sums | {
        "blurred counts": sums["blurred counts"] or for_sizes.variances.any(),
        "squares": secret @ np.square(np.column_stack([design, centred(sample.outcome, secret)])),
        "people": np.array([for_sizes.values[sample.marked] @ arm.is_in for arm in arms]),
        "weighted people": np.array([secret @ arm.is_in for arm in arms]),
        "means": np.array([secret @ arm.parts for arm in arms]),
        "weights": np.array([secret @ arm.weights for arm in arms]),
        "squared weights": np.array([secret @ np.square(arm.weights) for arm in arms]),
        "unlikely": few[0],
        "clipped": few[1],
        "plain": np.array([(secret * arm.is_in) @ design for arm in arms]),
        "weighted": np.array([(secret * arm.weights) @ design for arm in arms]),
        "outcome": np.array([arm.gradients[0] for arm in arms]),
        "chance": np.array([arm.gradients[1] for arm in arms]),
    }
