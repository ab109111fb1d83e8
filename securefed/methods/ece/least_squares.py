"""Many least-squares regressions on one covariance matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from securefed.array_types import Matrix, Position
from securefed.tables.collinearity import SINGULAR, correlation


class Regression(msgspec.Struct, frozen=True, array_like=True):
    outcome: Position
    treatment: Position
    adjustment: tuple[Position, ...]


@dataclass(frozen=True, eq=False)
class Estimates:
    """The treatment's slope in each regression, or NaN where it cannot be fitted."""

    slopes: Matrix
    variances: Matrix
    freedom: Matrix
    rows: Matrix | None = None
    sites: Matrix | None = None
    """Both behind each slope, where sites fit alone and may abstain."""


def fit(covariance: Matrix, freedom: float, regressions: Sequence[Regression]) -> Estimates:
    """Fit all outcomes that share their predictors at once. `freedom` is that of the covariance."""
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for index, regression in enumerate(regressions):
        groups.setdefault((regression.treatment, regression.adjustment), []).append(index)
    found, own = Estimates(*(np.full(len(regressions), np.nan) for _ in range(3))), covariance.diagonal()
    for (treatment, adjustment), indices in groups.items():
        # A covariate that is constant in these rows is part of the intercept.
        predictors = [treatment, *(column for column in adjustment if own[column])]
        block, left = covariance[predictors][:, predictors], freedom - len(predictors)
        if left <= 0 or not own[treatment] or np.linalg.eigvalsh(correlation(block))[0] < SINGULAR:
            continue
        indices = [index for index in indices if own[regressions[index].outcome]]
        outcomes = [regressions[index].outcome for index in indices]
        cross = covariance[predictors][:, outcomes]
        weights = np.linalg.solve(block, cross)
        residuals = np.maximum(own[outcomes] - (weights * cross).sum(axis=0), 0)
        found.slopes[indices], found.freedom[indices] = weights[0], left
        found.variances[indices] = np.linalg.inv(block)[0, 0] * residuals / left
    return found
