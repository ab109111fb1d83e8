"""From a causal order to a sparse graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.array_types import Matrix
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.covariance import Covariance
from securefed.tables.collinearity import correlation


@dataclass(frozen=True, eq=False)
class Fit:
    """A causal order, and matrices indexed [effect, cause]."""

    order: list[int]
    weights: Matrix
    std_errors: Matrix

    @property
    def edge_count(self) -> int:
        return int(np.count_nonzero(self.weights))


def prune(covariance: Covariance, order: Sequence[int], constraints: Constraints) -> Fit:
    """Regress each variable on those before it, and drop the weakest until each has z² above log n.

    On complete data that is backward elimination by BIC.
    """
    weights, variances = np.zeros((2, len(order), len(order)))
    for position, effect in enumerate(order):
        causes = [cause for cause in order[:position] if not constraints.forbidden[cause, effect]]
        if covariance.is_complete:
            causes = _shortlist(covariance, effect, causes, constraints)
        while causes:
            slopes, errors = covariance.regress(effect, causes)
            strength = np.where(constraints.required[causes, effect], np.inf, slopes**2 / errors)
            if strength.min() > math.log(covariance.rows):
                weights[effect, causes], variances[effect, causes] = slopes, errors
                break
            del causes[int(strength.argmin())]
    return Fit(list(order), weights, np.sqrt(variances))


def _shortlist(covariance: Covariance, effect: int, causes: list[int], constraints: Constraints) -> list[int]:
    """Make the same eliminations on complete data by updating one inverse, which spares a regression for each."""
    involved = [*causes, effect]
    precision = np.linalg.inv(correlation(covariance.matrix[np.ix_(involved, involved)]))
    passed_over = np.where(constraints.required[causes, effect], np.inf, 0)
    kept, limit = dict(enumerate(causes)), math.log(covariance.rows)
    while kept:
        partial = precision[-1, :-1] ** 2 / (precision.diagonal()[:-1] * precision[-1, -1]) + passed_over
        weakest = int(partial.argmin())
        # z² is r² / (1 − r²) times the degrees of freedom, where r is the partial correlation.
        if partial[weakest] * (covariance.rows - len(kept)) > limit * (1 - partial[weakest]):
            break
        precision -= np.outer(precision[weakest], precision[weakest] / precision[weakest, weakest])
        precision[weakest, weakest], passed_over[weakest] = 1, np.inf
        del kept[weakest]
    return list(kept.values())
