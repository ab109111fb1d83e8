"""A site's side of AIPW: each arm's mean outcome, from a model of that outcome and a model of who gets that arm.

A patient's part in the mean of arm a is  μ + [in a] (y − μ) / π,  with μ the predicted outcome and π the chance of a.
Its error is the sandwich of the whole procedure, with the fitting of both models, so it holds when either is wrong.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from securefed.arrays import Matrix
from securefed.methods.regression.design import Sample
from securefed.methods.regression.likelihoods import centred, evaluate
from securefed.methods.regression.statistics import Coefficients, ModelStatistic, checked
from securefed.tables.coverage import Coverage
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
    corrections: list[Slopes] | None = None
    """The summed gradients times the inverse information, for the errors."""
    effects: Coefficients | None = None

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
            sample = replace(model, arm=0).sample(rows, self.exponents, marked := model.taking_part(rows))
            if sample is not None:
                members = [1.0 * (rows[model.treatment][marked] == arm) for arm in model.arms]
                arms = [_arm(sample, is_in, self.slopes[number], at) for at, is_in in enumerate(members)]
                answers[number] = _means(sample, arms) if self.effects is None else self._errors(number, sample, arms)
        return answers

    def _zeros(self, number: int, coverage: Coverage) -> dict[str, Any]:
        model = self.models[number]
        arms, size = len(model.arms), len(replace(model, arm=0).terms(coverage))
        given: list[Any] = [self.slopes, *filter(None, (self.corrections, self.effects))]
        if model.family != "linear" or arms < 2 or any(len(each) != len(self.models) for each in given):
            raise not_allowed("AIPW takes a linear model, two arms or more, and its slopes")
        if self.effects is not None:
            return {"meat": np.zeros((arms - 1, arms - 1)), "q": 0}
        by_arm = dict.fromkeys(("rows", "means", "weights", "squared weights", "unlikely", "clipped"), np.zeros(arms))
        by_term = dict.fromkeys(("plain", "weighted", "outcome", "chance"), np.zeros((arms, size)))
        return {"sites": 0, "squares": np.zeros(size + 1), **by_arm, **by_term}

    def _errors(self, number: int, sample: Sample, arms: list[_Arm]) -> dict[str, Any]:
        if self.corrections is None or self.effects is None or len(self.effects[number]) != len(arms) - 1:
            raise not_allowed("the errors of AIPW take its corrections and effects")
        corrections, moved = self.corrections[number], []
        for at, arm in enumerate(arms):
            by_slopes = sum(
                scores @ checked(slopes, at, sample)
                for scores, slopes in zip(arm.scores, (corrections.outcome, corrections.chance), strict=True)
            )
            moved.append(np.stack([arm.parts + arm.by_intercepts, by_slopes]))
        own, by_slopes = np.stack([each - moved[0] for each in moved[1:]], axis=-1)
        own = own - self.effects[number]
        influence, total = own + by_slopes, own.sum(axis=0)
        return {"meat": influence.T @ influence, "q": total @ np.linalg.pinv(own.T @ own, hermitian=True) @ total}


def _arm(sample: Sample, is_in: Matrix, slopes: Slopes, at: int) -> _Arm:
    design, share = centred(sample.design), is_in.mean()
    from_arm = design - is_in @ design / is_in.sum()
    residuals = centred(sample.outcome) - from_arm @ checked(slopes.outcome, at, sample)
    residuals -= is_in @ residuals / is_in.sum()

    of_arm = Sample("logistic", sample.design, is_in)
    chance = evaluate(of_arm, checked(slopes.chance, at, of_arm))
    assert chance.fitted is not None
    assert chance.centre is not None
    weights = is_in / np.maximum(chance.fitted, LEAST_CHANCE * share)
    # How a patient's part changes with their predicted outcome, and with the log odds of their arm.
    by_outcome = 1 - weights
    by_odds = -weights * residuals * (1 - chance.fitted) * (chance.fitted > LEAST_CHANCE * share)
    return _Arm(
        is_in,
        weights,
        np.array([chance.fitted < limit * share for limit in (UNLIKELY, LEAST_CHANCE)], float),
        sample.outcome - residuals + weights * residuals,
        by_outcome.sum() * is_in * residuals / is_in.sum()
        + by_odds.sum() * (is_in - chance.fitted) / max(chance.fitted @ (1 - chance.fitted), 1e-12),
        (by_outcome @ from_arm, by_odds @ (design - chance.centre)),
        (from_arm * (is_in * residuals)[:, None], chance.scores),
    )


def _means(sample: Sample, arms: list[_Arm]) -> dict[str, Any]:
    design = centred(sample.design)
    return {
        "sites": 1,
        "squares": np.append(np.square(design).sum(axis=0), np.square(centred(sample.outcome)).sum()),
        "rows": np.array([arm.is_in.sum() for arm in arms]),
        "means": np.array([arm.parts.sum() for arm in arms]),
        "weights": np.array([arm.weights.sum() for arm in arms]),
        "squared weights": np.array([arm.weights @ arm.weights for arm in arms]),
        "unlikely": np.array([arm.is_unlikely[0].sum() for arm in arms]),
        "clipped": np.array([arm.is_unlikely[1].sum() for arm in arms]),
        "plain": np.array([arm.is_in @ design for arm in arms]),
        "weighted": np.array([arm.weights @ design for arm in arms]),
        "outcome": np.array([arm.gradients[0] for arm in arms]),
        "chance": np.array([arm.gradients[1] for arm in arms]),
    }
