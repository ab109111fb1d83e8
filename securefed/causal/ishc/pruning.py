"""From a causal order to a sparse graph."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from securefed.causal.arrays import Matrix
from securefed.causal.covariance import Covariance
from securefed.causal.knowledge import Constraints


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
        while causes:
            slopes, errors = covariance.regress(effect, causes)
            strength = np.where(constraints.required[causes, effect], np.inf, slopes**2 / errors)
            if strength.min() > math.log(covariance.rows):
                weights[effect, causes], variances[effect, causes] = slopes, errors
                break
            del causes[int(strength.argmin())]
    return Fit(list(order), weights, np.sqrt(variances))
