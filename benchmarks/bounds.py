"""Whether private intervals cover the true effect when values pass their bounds, or patients have several rows.

    python benchmarks/bounds.py --quick

There are 3 sites of about 10,000 rows, ε is 4 and δ is 1e-6. The true effect of x on y is always 1.
"""

import numpy as np
import pandas as pd
from reporting import parser, progress, publish

import securefed as sf

ROWS = 10_000
LAST_PERCENT = np.exp(2.326)
"""1% of a standard lognormal distribution lies beyond this."""


def gaussian(generator):
    x = generator.normal(size=ROWS)
    return {"x": x, "y": x + generator.normal(size=ROWS)}


def lognormal_treatment(generator):
    x = generator.lognormal(size=ROWS)
    return {"x": x, "y": x + generator.normal(0, 3, ROWS)}


def lognormal_confounder(generator):
    confounder = generator.lognormal(size=ROWS)
    x = generator.normal(size=ROWS) + confounder / 4
    return {"x": x, "c": confounder, "y": x + confounder + generator.normal(size=ROWS)}


def lognormal_outcome(spread):
    """The treatment multiplies an outcome whose mean is otherwise 3, and whose logarithm has this spread."""

    def make(generator):
        x = generator.integers(0, 2, ROWS)
        return {"x": x, "y": (3 + x) * generator.lognormal(-(spread**2) / 2, spread, ROWS)}

    return make, {"x": (0, 1), "y": (0, 3.5 * np.exp(-(spread**2) / 2) * LAST_PERCENT**spread)}


def rare_complication(generator):
    """The treatment makes a very costly complication twice as common, and does nothing else."""
    x = generator.integers(0, 2, ROWS)
    is_complicated = generator.random(ROWS) < 0.01 * (1 + x)
    return {"x": x, "y": generator.exponential(5, ROWS) + is_complicated * generator.exponential(100, ROWS)}


def visits(generator):
    patients = np.repeat(np.arange(ROWS // 4), generator.integers(1, 8, ROWS // 4))
    x, own_level = generator.normal(size=(2, ROWS // 4))[:, patients]
    return {"patient_id": patients, "x": x, "y": x + own_level + generator.normal(0, 0.3, len(x))}


CASES = {
    "Gaussian, bounds at 3 SD": (gaussian, {"x": (-3, 3), "y": (-4.24, 4.24)}),
    "Gaussian, the outcome's bounds at 1 SD": (gaussian, {"x": (-3, 3), "y": (-1.41, 1.41)}),
    "1% of a lognormal treatment": (lognormal_treatment, {"x": (0, LAST_PERCENT), "y": (-10, 20)}),
    "1% of a lognormal confounder": (lognormal_confounder, {"x": (-3, 5), "c": (0, LAST_PERCENT), "y": (-4, 16)}),
    "1% of a lognormal outcome, σ = 1": lognormal_outcome(1),
    "1% of a lognormal outcome, σ = 1.5": lognormal_outcome(1.5),
    "1% of a lognormal outcome, σ = 2": lognormal_outcome(2),
    "a rare complication, far past the outcome's bounds": (rare_complication, {"x": (0, 1), "y": (0, 30)}),
    "1 to 7 rows for each patient": (visits, {"x": (-3, 3), "y": (-4.5, 4.5)}),
}


def runs(case, seeds):
    make, bounds = CASES[case]
    for seed in progress(range(seeds), case):
        generator = np.random.default_rng(seed)
        tables = [pd.DataFrame(make(generator)) for _ in range(3)]
        covariates, privacy = sorted(bounds.keys() - {"x", "y"}), sf.Privacy(4, 1e-6, bounds=bounds)
        row = sf.fed_ece(tables, "x", "y", "masking", adjustment_set=covariates, privacy=privacy).effects.iloc[0]
        is_covered = row.ci_low <= 1 <= row.ci_high
        yield {"case": case, "bias": row.effect - 1, "standard error": row.std_error, "coverage": float(is_covered)}


def main():
    options = parser(__doc__, CASES)
    options.add_argument("--seeds", type=int, default=200)
    asked = options.parse_args()
    records = pd.DataFrame(run for case in asked.only for run in runs(case, 2 if asked.quick else asked.seeds))
    publish(asked.out, "privacy-bounds", records.groupby("case", sort=False).mean(), records)


if __name__ == "__main__":
    main()
