import numpy as np
import pandas as pd

import securefed as sf

DELTA = 1e-6

TRIAL = {
    "age": {"bounds": [15, 105]},
    "sex": {"kind": "binary", "levels": ["F", "M"]},
    "ward": {"kind": "category", "levels": ["a", "b", "c"]},
    "drug": {"kind": "binary"},
    "arm": {"kind": "category", "levels": ["placebo", "low", "high"]},
    "dose": {"bounds": [0, 300]},
    "bp": {"bounds": [100, 140]},
    "died": {"kind": "binary"},
    "days": {"bounds": [0, 30]},
    "visits": {"bounds": [0, 100]},
}
"""The schema of `tests.support.trial`."""


def covering(tables, epsilon, **settings):
    """Return a guarantee whose bounds happen to clip nothing."""
    pooled = pd.concat(tables)
    bounds = {name: (np.floor(own.min()), np.ceil(own.max())) for name, own in pooled.items()}
    return sf.Privacy(epsilon, DELTA, bounds=bounds, **settings)
