"""The correction by which an effect from blurred totals equals the pooled one.

The weighted fit is off by the sum of each patient's influence times (weight − 1). So each site sends one number for
each effect: its patients' influence without the weights, less that with them. What remains is of second order.

That number is all but exact. It is therefore sent for a few effects only, and is blurred after all if an exact one was
sent for nearly the same patients: see `disclosure/exact_numbers.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from securefed.array_types import Matrix
from securefed.methods.regression.model import Model, Sample
from securefed.tables.noise import Weights, noise_labels
from securefed.tables.rows import Rows

MOST_CORRECTED = 24
"""In one sum. Many more exact numbers would amount to an exact covariance."""
_JITTER = 0.05
"""Noise of about a tenth of one patient's influence. An exact number's last digits would show the sites' sizes."""


def check_count(effects: int) -> None:
    if effects > MOST_CORRECTED:
        raise ValueError(f"at most {MOST_CORRECTED} effects are corrected in one sum")


def zeros(effects: int) -> dict[str, Any]:
    return {"correction": np.zeros(effects), "remaining blur": 0}


def of_site(model: Model, sample: Sample, rows: Rows, influence_of: Callable[[Sample], Matrix]) -> dict[str, Any]:
    """Return a site's part of the correction.

    Args:
        influence_of: Returns [row, effect], with the site's own intercept fitted under the sample's weights.
    """
    exact, influence = rows.blur.for_exact_number(*model.effect_columns), influence_of(sample)
    unweighted = replace(sample, weights=exact.values[sample.marked])
    correction = unweighted.weights @ influence_of(unweighted) - sample.weights @ influence
    labels = noise_labels(model.outcome, range(len(correction)), repr(model))
    jitter = _JITTER * np.sqrt(np.square(influence).mean(axis=0)) * rows.blur.count_noise(labels)
    return {"correction": correction + jitter, "remaining blur": remaining_blur(sample, influence, exact)}


def remaining_blur(sample: Sample, influence: Matrix, exact: Weights) -> float:
    """Return the site's rows times the variance that the correction leaves, as a share of the sampling variance."""
    squares = sample.weights * np.square(influence).sum(axis=1)
    if not squares.any():
        return 0.0
    return float(len(squares) * (squares @ exact.variances[sample.marked]) / squares.sum())
