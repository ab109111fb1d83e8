"""The default solver: a unit-free source search on third and fourth cumulants."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import chdtri

from securefed.array_types import Flags, Matrix
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.methods.graphs.order_search import OrderSearch, TooDenseError
from securefed.methods.ishc.cumulants import Cumulants, Pairs, Tensor, without
from securefed.methods.ishc.pruning import Fit, prune
from securefed.methods.ishc.sources import GAUSSIAN_LEVEL, best_source, unsettled
from securefed.tables.collinearity import correlation

# A fourth cumulant of a residual loses twice as many digits as its variance does.
_LEAST_EIGENVALUE_FOR_FOURTH = 1e-6
_MOST_VARIABLES_TO_REVISE = 50


@dataclass(frozen=True, eq=False)
class Solution:
    fit: Fit
    doubtful: Flags
    """Marks the ends of edges between two variables whose noise could pass for Gaussian."""
    rough: Flags
    """The same for symmetric noise, if that forced the search from exact third to pairwise fourth cumulants."""
    fourth: Tensor | None = None
    """The fourth cumulants, if they are exact for any combination of the columns."""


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
    fit = prune(covariance, order, constraints)
    is_exact = covariance.is_complete and not any(isinstance(c, Pairs) for c in (cumulants.third, cumulants.fourth))
    if not is_exact and len(order) <= _MOST_VARIABLES_TO_REVISE:
        # Here sampling errors do not cancel in deflation, and a wrong source shows as surplus edges.
        first, tolerated = fit, 1.1 * _misfit(cumulants, order)
        for strictness in (2, 8):
            try:
                order, flags = _search(cumulants, _sparsest_class(cumulants, first, strictness, constraints))
            except TooDenseError:
                continue  # then there is no sparse graph to find
            if order != fit.order and _misfit(cumulants, order) <= tolerated:
                revised = prune(covariance, order, constraints)
                if revised.edge_count < fit.edge_count:
                    fit, gaussian = revised, flags
    fourth = cumulants.fourth if is_exact and isinstance(cumulants.fourth, Tensor) else None
    return Solution(fit, unsettled(fit, gaussian, constraints), np.zeros_like(gaussian), fourth)


def _search(cumulants: Cumulants, constraints: Constraints) -> tuple[list[int], Flags]:
    """Take out one source after another. Return the order, and whose noise could pass for Gaussian."""
    matrix, third, fourth = cumulants.covariance.matrix, cumulants.third, cumulants.fourth
    # Heavy tails make fourth cumulants noisy, which matters unless the errors of all cells cancel.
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
        third, fourth = third.deflate(source, effects), fourth and fourth.deflate(source, effects)
    return order, gaussian


def _negentropies(
    matrix: Matrix, third: Tensor | Pairs, fourth: Tensor | Pairs | None, damped: bool
) -> tuple[Matrix, Matrix]:
    """Return the Edgeworth negentropy of each variable a, and [a, b] that of b's residual on a."""
    own, residual = (skewness**2 / 12 for skewness in _standardised(matrix, third, 3))
    if fourth is not None:
        terms = [(kurtosis / 2) ** 2 for kurtosis in _standardised(matrix, fourth, 4)]
        own_term, residual_term = map(np.log1p, terms) if damped else terms
        own, residual = own + own_term / 12, residual + residual_term / 12
    return own, residual


def _standardised(matrix: Matrix, cumulant: Tensor | Pairs, order: int) -> tuple[Matrix, Matrix]:
    """Return the standardised cumulant of each a, and [a, b] that of (b − ρa) / √(1 − ρ²)."""
    spread, rho = np.sqrt(matrix.diagonal()), correlation(matrix)
    np.fill_diagonal(rho, 0)
    own = cumulant.slice(1).diagonal() / spread**order
    total = own + (-rho) ** order * own[:, None]
    for times in range(1, order):
        mixed = cumulant.slice(times) / np.outer(spread**times, spread ** (order - times))
        total += math.comb(order, times) * (-rho) ** times * mixed
    return own, total / (1 - rho**2) ** (order / 2)


def _sparsest_class(cumulants: Cumulants, fit: Fit, strictness: float, constraints: Constraints) -> Constraints:
    """Search the covariance for a sparser order, and add the directions that its colliders compel."""
    covariance = cumulants.covariance
    penalty = strictness * math.log(covariance.rows)
    order = OrderSearch(correlation(covariance.matrix), covariance.rows, penalty, constraints).improve(fit.order)
    compelled = pdag.directed(pdag.cpdag(prune(covariance, order, constraints).weights.T != 0))
    return replace(constraints, precedes=constraints.precedes | compelled)


def _misfit(cumulants: Cumulants, order: list[int]) -> float:
    """Measure how far the pairwise cumulants are from those of independent noise mixed in this order."""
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
