"""The search for the causal order, on third and fourth cumulants. Its result does not depend on units."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.graphs.order_search import OrderSearch, TooDenseError
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, without
from securefed.methods.ishc.pruning import WeightedGraph, prune
from securefed.methods.ishc.sources import GAUSSIAN_LEVEL, best_source, unsettled
from securefed.tables.collinearity import correlation

# A fourth cumulant of a residual loses twice as many digits as its variance does.
_LEAST_EIGENVALUE_FOR_FOURTH = 1e-6
_MOST_VARIABLES_TO_REVISE = 50


@dataclass(frozen=True, eq=False)
class Solution:
    graph: WeightedGraph
    doubtful: Flags
    """Marks the ends of edges between two variables whose noise could pass for Gaussian."""
    rough: Flags
    """Marks the ends of edges between two variables with symmetric noise. Third cumulants say nothing of those, so
    the search had to use pairwise fourth cumulants, which cannot be deflated exactly."""
    fourth: Tensor | None = None
    """The fourth cumulants, if all of them were summed from the same rows. They can then give robust errors."""


def solve(cumulants: Cumulants, constraints: Constraints) -> Solution:
    if np.linalg.eigvalsh(correlation(cumulants.covariance.matrix))[0] < _LEAST_EIGENVALUE_FOR_FOURTH:
        cumulants = replace(cumulants, fourth=None)
    if isinstance(cumulants.third, Tensor) and isinstance(cumulants.fourth, Pairs):
        # Exact deflation is worth more than the fourth order, unless the noise is symmetric.
        exact = _solve(replace(cumulants, fourth=None), constraints)
        if not exact.doubtful.any():
            return exact
        return replace(_solve(cumulants, constraints), rough=exact.doubtful)
    return _solve(cumulants, constraints)


def _solve(cumulants: Cumulants, constraints: Constraints) -> Solution:
    covariance = cumulants.covariance
    order, gaussian = _search(cumulants, constraints)
    graph = prune(covariance, order, constraints)
    is_exact = covariance.is_complete and not any(isinstance(c, Pairs) for c in (cumulants.third, cumulants.fourth))
    if not is_exact and len(order) <= _MOST_VARIABLES_TO_REVISE:
        # Deflation is inexact here, so a wrong source may have been chosen, which shows as surplus edges. Search
        # again within the directions that a sparse graph implies, and keep the result if it has fewer edges.
        first, tolerated = graph, 1.1 * _misfit(cumulants, order)
        for strictness in (2, 8):
            try:
                order, flags = _search(cumulants, _sparsest_class(cumulants, first, strictness, constraints))
            except TooDenseError:
                continue  # then there is no sparse graph to find
            if order != graph.order and _misfit(cumulants, order) <= tolerated:
                revised = prune(covariance, order, constraints)
                if revised.edges.sum() < graph.edges.sum():
                    graph, gaussian = revised, flags
    fourth = cumulants.fourth if is_exact and isinstance(cumulants.fourth, Tensor) else None
    return Solution(graph, unsettled(graph, gaussian, constraints), np.zeros_like(gaussian), fourth)


def _search(cumulants: Cumulants, constraints: Constraints) -> tuple[list[int], Flags]:
    """Return the causal order, and a mark for each node whose noise could pass for Gaussian."""
    matrix, third, fourth = cumulants.covariance.matrix, cumulants.third, cumulants.fourth
    # Heavy tails make fourth cumulants noisy. Their errors cancel only if all of them come from the same rows.
    damped = not (cumulants.covariance.is_complete and isinstance(fourth, Tensor))
    critical = chdtri(1 if fourth is None else 2, GAUSSIAN_LEVEL)
    remaining, order, gaussian = list(range(len(matrix))), [], np.zeros(len(matrix), bool)
    while remaining:
        own, residual = _negentropies(matrix, third, fourth, damped)
        source = best_source(own, residual, constraints, remaining)
        order.append(remaining.pop(source))
        # 2n times the negentropy is the Jarque-Bera statistic.
        gaussian[order[-1]] = 2 * cumulants.covariance.rows * own[source] < critical
        effects = np.delete(matrix[source], source) / matrix[source, source]
        matrix = without(matrix, source) - matrix[source, source] * np.outer(effects, effects)
        third = third.deflate(source, effects)
        if fourth is not None:
            fourth = fourth.deflate(source, effects)
    return order, gaussian


def _negentropies(
    matrix: Matrix, third: Tensor | Pairs, fourth: Tensor | Pairs | None, damped: bool
) -> tuple[Matrix, Matrix]:
    """Return Edgeworth's approximation of each variable's negentropy, and at [a, b] that of the residual of b on a."""
    own, residual = (skewness**2 / 12 for skewness in _standardised(matrix, third, 3))
    if fourth is not None:
        terms = [(kurtosis / 2) ** 2 for kurtosis in _standardised(matrix, fourth, 4)]
        own_term, residual_term = map(np.log1p, terms) if damped else terms
        own, residual = own + own_term / 12, residual + residual_term / 12
    return own, residual


def _standardised(matrix: Matrix, cumulant: Tensor | Pairs, order: int) -> tuple[Matrix, Matrix]:
    """Return each variable's standardised cumulant, and at [a, b] that of the residual (b − ρa) / √(1 − ρ²)."""
    spread, rho = np.sqrt(matrix.diagonal()), correlation(matrix)
    np.fill_diagonal(rho, 0)
    own = cumulant.slice(1).diagonal() / spread**order
    total = own + (-rho) ** order * own[:, None]
    for times in range(1, order):
        mixed = cumulant.slice(times) / np.outer(spread**times, spread ** (order - times))
        total += math.comb(order, times) * (-rho) ** times * mixed
    return own, total / (1 - rho**2) ** (order / 2)


def _sparsest_class(
    cumulants: Cumulants, graph: WeightedGraph, strictness: float, constraints: Constraints
) -> Constraints:
    """Search the covariance for a sparser graph, and return the constraints plus the directions of its CPDAG."""
    covariance = cumulants.covariance
    penalty = strictness * math.log(covariance.rows)
    order = OrderSearch(correlation(covariance.matrix), covariance.rows, penalty, constraints).improve(graph.order)
    compelled = pdag.directed(pdag.cpdag(prune(covariance, order, constraints).edges))
    return replace(constraints, precedes=constraints.precedes | compelled)


def _misfit(cumulants: Cumulants, order: list[int]) -> float:
    """Measure how far the pairwise cumulants are from what a linear model with this causal order predicts."""
    arranged = np.ix_(order, order)
    spread = np.sqrt(cumulants.covariance.matrix.diagonal())[order]
    mixing = np.linalg.cholesky(correlation(cumulants.covariance.matrix)[arranged])
    total = 0.0
    for degree, cumulant in ((3, cumulants.third), (4, cumulants.fourth)):
        if cumulant is not None:
            observed = cumulant.slice(degree - 1)[arranged] / np.outer(spread ** (degree - 1), spread)
            noise = np.linalg.solve(mixing**degree, observed.diagonal())
            errors = ((observed - (mixing ** (degree - 1) * noise) @ mixing.T) ** 2).sum()
            # Weighted as in the damped negentropy.
            total += errors if degree == 3 else errors / (3 + 0.75 * np.mean(observed.diagonal() ** 2))
    return total
