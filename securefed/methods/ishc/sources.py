"""What the searches by cumulants and by entropies share: choosing a source, and noticing Gaussian noise."""

from collections.abc import Sequence

import numpy as np

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.ishc.pruning import WeightedGraph

# The level of the test for Gaussian noise. It is strict, because the search favours orders whose noise
# looks least Gaussian.
GAUSSIAN_LEVEL = 1e-4


def best_source(own: Matrix, residual: Matrix, constraints: Constraints, remaining: Sequence[int]) -> int:
    """Return the position, among the remaining variables, of the one with the least evidence against being a source.

    Args:
        own: Each variable's negentropy, which measures how far it is from Gaussian.
        residual: [a, b]: the negentropy of the residual of b on a.
    """
    # [a, b] estimates the log-likelihood ratio of a → b to b → a.
    evidence = (own[:, None] + residual) - (own[:, None] + residual).T
    against = np.minimum(evidence, 0) * ~constraints.precedes[np.ix_(remaining, remaining)]
    return int(np.where(constraints.ready(remaining), (against**2).sum(axis=1), np.inf).argmin())


def unsettled(graph: WeightedGraph, gaussian: Flags, constraints: Constraints) -> Flags:
    """Mark the ends of the edges whose direction is unreliable, because the noise at both ends looks Gaussian."""
    edges = graph.edges & np.outer(gaussian, gaussian) & ~constraints.precedes
    return np.asarray(pdag.adjacent(edges).any(axis=0))
