"""What the searches by cumulants and by entropies share: the choice of a source, and the doubt of Gaussian noise."""

from collections.abc import Sequence

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc.pruning import Fit

# Strict, because the search itself favours orders whose noise looks least Gaussian.
GAUSSIAN_LEVEL = 1e-4


def best_source(own: Matrix, residual: Matrix, constraints: Constraints, remaining: Sequence[int]) -> int:
    """Take the negentropy of each remaining variable a, and [a, b] that of b's residual on a."""
    # [a, b] estimates the log-likelihood ratio of a → b to b → a.
    evidence = (own[:, None] + residual) - (own[:, None] + residual).T
    against = np.minimum(evidence, 0) * ~constraints.precedes[np.ix_(remaining, remaining)]
    return int(np.where(constraints.ready(remaining), (against**2).sum(axis=1), np.inf).argmin())


def unsettled(fit: Fit, gaussian: Flags, constraints: Constraints) -> Flags:
    """Mark the ends of edges between two variables whose noise could pass for Gaussian."""
    edges = (fit.weights.T != 0) & np.outer(gaussian, gaussian) & ~constraints.precedes
    return np.asarray(pdag.adjacent(edges).any(axis=0))
