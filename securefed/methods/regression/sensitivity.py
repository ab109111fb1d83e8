"""How strong an unmeasured confounder would have to be to explain an effect away."""

import math

from securefed.methods.regression.fits import Fit

_COMMON = 0.15
"""From this share of patients with an event on, odds and hazard ratios overstate the risk ratio."""


def e_value(effect: float, model: str, fit: Fit) -> float:
    """The risk ratio that the confounder needs with both treatment and outcome (VanderWeele and Ding, 2017)."""
    if model == "linear" or not math.isfinite(effect):
        return math.nan
    if model != "aipw":
        ratio = _risk_ratio(math.exp(min(abs(effect), 300)), model, is_common=(fit.risk or 0) > _COMMON)
    elif fit.risk is None:
        ratio = math.exp(min(0.91 * abs(effect) / (fit.spread or math.nan), 300))
    elif min(risks := (fit.risk, fit.risk + effect)) > 0:
        ratio = max(risks) / min(risks)
    else:
        return math.nan
    return ratio + math.sqrt(ratio * (ratio - 1))


def robustness_value(effect: float, classical_error: float, freedom: float) -> float:
    """The share of the residual variance of both that the confounder must explain (Cinelli and Hazlett, 2020)."""
    square = (effect / classical_error) ** 2 / freedom if classical_error else math.nan
    return (math.sqrt(square**2 + 4 * square) - square) / 2


def _risk_ratio(ratio: float, model: str, is_common: bool) -> float:
    if model == "poisson" or not is_common:
        return ratio
    return (
        math.sqrt(ratio) if model == "logistic" else (1 - 0.5 ** math.sqrt(ratio)) / (1 - 0.5 ** math.sqrt(1 / ratio))
    )
