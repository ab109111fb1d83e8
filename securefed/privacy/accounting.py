"""Between (ε, δ) and the cost that ledgers add up, which is the ρ of zero-concentrated differential privacy.

The conversion is that of Canonne, Kamath and Steinke (2020). Each Rényi order α gives a valid bound, so an order that
is found inexactly loses a little and risks nothing.
"""

import math
from collections.abc import Callable
from functools import lru_cache

ROUNDING = 1e-9
"""The share by which costs, added as floats, may pass a budget. `cost_of` keeps more than that in hand."""


@lru_cache(maxsize=256)
def cost_of(epsilon: float, delta: float) -> float:
    """Return the largest cost that gives this guarantee."""
    excess = _search(lambda excess: (1 + excess) * _suited_cost(excess, delta) + _offset(excess, delta), epsilon, delta)
    return (epsilon - _offset(excess, delta)) / (1 + excess) * (1 - 2 * ROUNDING)


def epsilon_of(cost: float, delta: float) -> float:
    """Return the smallest ε that this cost guarantees."""
    if cost <= 0:
        return 0.0
    excess = _search(lambda excess: _suited_cost(excess, delta), cost, delta)
    return max((1 + excess) * cost + _offset(excess, delta), 0.0)


def _offset(excess: float, delta: float) -> float:
    """At the order α = 1 + `excess`, ε is α times the cost plus this."""
    return -math.log1p(1 / excess) - (math.log(delta) + math.log1p(excess)) / excess


def _suited_cost(excess: float, delta: float) -> float:
    """Return the cost for which this order is the best."""
    return -(math.log(delta) + math.log1p(excess)) / excess**2


def _search(falling: Callable[[float], float], target: float, delta: float) -> float:
    low, high = 1e-12, 1 / delta - 1
    for _ in range(80):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if falling(middle) > target else (low, middle)
    return low
