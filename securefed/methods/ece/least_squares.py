"""Many least-squares regressions on one covariance matrix."""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from securefed.array_types import Matrix, Position
from securefed.methods.linear.covariance import Covariance
from securefed.tables.collinearity import SINGULAR, correlation


class Regression(msgspec.Struct, frozen=True, array_like=True):
    """An outcome on a treatment and an adjustment set, each given by its position among the variables."""

    outcome: Position
    treatment: Position
    adjustment: tuple[Position, ...]


@dataclass(frozen=True, eq=False)
class Slopes:
    """The treatment's slope in each regression, with its variance and degrees of freedom. NaN if it has no solution."""

    values: Matrix
    variances: Matrix
    freedom: Matrix


def least_squares(covariance: Matrix, freedom: float, regressions: Sequence[Regression]) -> Slopes:
    """Solve the regressions on a covariance of complete rows, which has `freedom` degrees of freedom."""
    # Regressions with the same predictors are solved together.
    groups: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for index, regression in enumerate(regressions):
        groups.setdefault((regression.treatment, regression.adjustment), []).append(index)
    slopes = Slopes(*np.full((3, len(regressions)), np.nan))
    variances = covariance.diagonal()
    for (treatment, adjustment), indices in groups.items():
        # A covariate that is constant in these rows is part of the intercept.
        predictors = [treatment, *(column for column in adjustment if variances[column])]
        block = covariance[predictors][:, predictors]
        residual_freedom = freedom - len(predictors)
        if residual_freedom <= 0 or not variances[treatment] or np.linalg.eigvalsh(correlation(block))[0] < SINGULAR:
            continue
        indices = [index for index in indices if variances[regressions[index].outcome]]
        outcomes = [regressions[index].outcome for index in indices]
        cross = covariance[predictors][:, outcomes]
        weights = np.linalg.solve(block, cross)
        residual_variances = np.maximum(variances[outcomes] - (weights * cross).sum(axis=0), 0)
        slopes.values[indices] = weights[0]
        slopes.variances[indices] = np.linalg.inv(block)[0, 0] * residual_variances / residual_freedom
        slopes.freedom[indices] = residual_freedom
    return slopes


def slopes_from(covariance: Covariance, regressions: Sequence[Regression]) -> Slopes:
    """Solve the regressions on a summed covariance, whose entries may come from different sites.

    The variances are those of sampling alone. What blurring adds depends on whether the effect is corrected.
    """
    rows = covariance.unblurred_rows
    if covariance.is_complete:
        return least_squares(covariance.matrix, rows, regressions)
    values, variances, freedom = np.zeros((3, len(regressions)))
    for index, regression in enumerate(regressions):
        weights, errors = covariance.regress(regression.outcome, [regression.treatment, *regression.adjustment])
        values[index], variances[index], freedom[index] = weights[0], errors[0], rows - len(weights)
    return Slopes(values, variances / covariance.inflation, freedom)
