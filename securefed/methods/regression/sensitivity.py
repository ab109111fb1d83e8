"""How strong an unmeasured confounder would have to be to explain an effect away."""

import math

from securefed.methods.regression.families import Family
from securefed.methods.regression.fits import Fit

_COMMON = 0.15
"""If a larger share of the patients has an event, odds ratios and hazard ratios overstate the risk ratio."""


def e_value(effect: float, family: Family, fit: Fit) -> float:
    """Return the risk ratio that the confounder needs with both treatment and outcome (VanderWeele and Ding, 2017).

    It is NaN if the effect cannot be expressed as a risk ratio.
    """
    ratio = _risk_ratio(effect, family, fit) if math.isfinite(effect) else math.nan
    return ratio + math.sqrt(ratio * (ratio - 1))


def robustness_value(effect: float, classical_error: float, freedom: float) -> float:
    """Return the share of residual variance that the confounder must explain (Cinelli and Hazlett, 2020).

    It must explain that share in both the treatment and the outcome. The value exists only for least squares.
    """
    if not classical_error or freedom == math.inf:
        return math.nan
    square = (effect / classical_error) ** 2 / freedom
    return (math.sqrt(square**2 + 4 * square) - square) / 2


def _risk_ratio(effect: float, family: Family, fit: Fit) -> float:
    """Return the effect as a risk ratio of at least 1."""
    if not family.is_least_squares:
        ratio = math.exp(min(abs(effect), 300))
        return family.as_risk_ratio(ratio) if (fit.risk or 0) > _COMMON else ratio
    # The effect is a difference. Only AIPW knows the risk or the spread with which to convert it.
    if fit.risk is not None:
        risks = fit.risk, fit.risk + effect
        return max(risks) / min(risks) if min(risks) > 0 else math.nan
    if fit.spread:
        return math.exp(min(0.91 * abs(effect) / fit.spread, 300))
    return math.nan
