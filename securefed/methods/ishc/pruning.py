"""Turns a causal order into a sparse graph, by regression."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.linear.covariance import Covariance
from securefed.tables.collinearity import correlation


@dataclass(frozen=True, eq=False)
class WeightedGraph:
    """A causal order, with the edges' weights and standard errors indexed [effect, cause]. 0 is no edge."""

    order: list[int]
    weights: Matrix
    std_errors: Matrix

    @property
    def edges(self) -> Flags:
        """The edges, indexed [cause, effect] as the functions on graphs take them."""
        return np.asarray(self.weights.T != 0)

    def in_units(self, units: Matrix) -> "WeightedGraph":
        return WeightedGraph(self.order, self.weights * units, self.std_errors * units)


def prune(covariance: Covariance, order: Sequence[int], constraints: Constraints) -> WeightedGraph:
    """Regress each variable on all the earlier ones, and drop the weakest cause until each has z² above log n.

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
    return WeightedGraph(list(order), weights, np.sqrt(variances))


def _shortlist(covariance: Covariance, effect: int, causes: list[int], constraints: Constraints) -> list[int]:
    """Return the causes that `prune` will keep, much faster. It needs complete data.

    It updates one inverse matrix after each elimination, in place of running a new regression.
    """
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
