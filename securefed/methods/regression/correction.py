"""The correction that brings an effect from blurred totals back to the pooled effect.

A fit with secret weights differs from the unweighted fit by the sum of each patient's influence times (weight − 1).
So each site sends one number for each effect: its patients' total influence without the weights, less their total
influence with them. The error that remains is of second order.

That number is nearly exact, and so is a risk to privacy. A site therefore sends it for a few effects only. If it has
already sent an exact number for nearly the same patients, it blurs this one too: see `disclosure/exact_numbers.py`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from securefed.array_types import Matrix
from securefed.methods.regression.model import Model
from securefed.methods.regression.sample import Sample
from securefed.tables.noise import Weights, noise_labels
from securefed.tables.rows import Rows

MOST_CORRECTED = 24
"""The most effects that one sum corrects. Many more exact numbers would amount to an exact covariance."""
JITTER = 0.05
"""Adds noise of about a tenth of one patient's influence, since an exact number's last digits show the sites' sizes."""


def check_count(effects: int) -> None:
    if effects > MOST_CORRECTED:
        raise ValueError(f"one sum may correct at most {MOST_CORRECTED} effects for blurring; ask for fewer")


def zeros(effects: int) -> dict[str, Any]:
    return {"correction": np.zeros(effects), "remaining blur": 0}


def of_site(model: Model, sample: Sample, rows: Rows, influence_of: Callable[[Sample], Matrix]) -> dict[str, Any]:
    """Return a site's part of the correction.

    Args:
        influence_of: Returns each row's influence on each effect, as [row, effect]. It must fit the site's own
            intercept under the weights of the sample that it is given.
    """
    exact = rows.blur.for_exact_number(*model.effect_columns)
    influence = influence_of(sample)
    unweighted = replace(sample, weights=exact.values[sample.marked])
    correction = unweighted.weights @ influence_of(unweighted) - sample.weights @ influence
    labels = noise_labels(model.outcome, range(len(correction)), repr(model))
    jitter = JITTER * np.sqrt(np.square(influence).mean(axis=0)) * rows.blur.count_noise(labels)
    return {"correction": correction + jitter, "remaining blur": remaining_blur(sample, influence, exact)}


def remaining_blur(sample: Sample, influence: Matrix, exact: Weights) -> float:
    """Return the variance that blurring leaves in a corrected effect, as a share of its sampling variance.

    The share is multiplied by the site's rows, so that the coordinator can average it. It is 0 if `exact` is exact.
    """
    squares = sample.weights * np.square(influence).sum(axis=1)
    if not squares.any():
        return 0.0
    return float(len(squares) * (squares @ exact.variances[sample.marked]) / squares.sum())
