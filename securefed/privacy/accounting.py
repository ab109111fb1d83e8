"""Converts between an (ε, δ) guarantee and its cost.

The cost is the ρ of zero-concentrated differential privacy. Ledgers record costs because the costs of several releases
simply add up, while adding their ε would overstate the loss.

The conversion is that of Canonne, Kamath and Steinke (2020). It searches for the best Rényi order α, which the code
writes as 1 + `excess`. Every order gives a valid bound, so an inexact search wastes a little budget and risks nothing.
"""

import math
from collections.abc import Callable
from functools import lru_cache

ROUNDING = 1e-9
"""Rounding may carry a sum of costs past the budget by this share. `cost_of` holds back twice as much to cover it."""


@lru_cache(maxsize=256)
def cost_of(epsilon: float, delta: float) -> float:
    """Return the largest cost ρ that still gives (ε, δ)-differential privacy."""

    def epsilon_at(excess: float) -> float:
        return (1 + excess) * _cost_best_served_by(excess, delta) + _offset(excess, delta)

    excess = _bisect(epsilon_at, epsilon, delta)
    return (epsilon - _offset(excess, delta)) / (1 + excess) * (1 - 2 * ROUNDING)


def epsilon_of(cost: float, delta: float) -> float:
    """Return the smallest ε that the cost ρ guarantees at this δ."""
    if cost <= 0:
        return 0.0
    excess = _bisect(lambda excess: _cost_best_served_by(excess, delta), cost, delta)
    return max((1 + excess) * cost + _offset(excess, delta), 0.0)


def _offset(excess: float, delta: float) -> float:
    """Return the second term of ε = α · cost + offset, at the order α = 1 + `excess`."""
    return -math.log1p(1 / excess) - (math.log(delta) + math.log1p(excess)) / excess


def _cost_best_served_by(excess: float, delta: float) -> float:
    """Return the cost for which the order 1 + `excess` gives the smallest ε."""
    return -(math.log(delta) + math.log1p(excess)) / excess**2


def _bisect(falling: Callable[[float], float], target: float, delta: float) -> float:
    """Find the `excess` at which a decreasing function reaches the target, by bisection on a logarithmic scale."""
    low, high = 1e-12, 1 / delta - 1
    for _ in range(80):
        middle = math.sqrt(low * high)
        if falling(middle) > target:
            low = middle
        else:
            high = middle
    return low
