"""How often 95% intervals hold the true effect, in simulation.

python -m benchmarks.coverage --runs 400
"""

import argparse
import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import expit

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel

MODELS = {
    "linear, classical": {"errors": "classical"},
    "linear, robust": {},
    "aipw without splines": {"model": "aipw", "splines": False},
    "aipw": {"model": "aipw"},
}


def with_a_set(seed: int, wrong: str) -> Iterator[tuple[str, bool]]:
    """Three sites of 400 patients, and an effect of 1."""
    generator, tables = np.random.default_rng(seed), []
    for shift in range(3):
        x = generator.normal(size=400)
        treated = generator.random(400) < expit(
            -1 + 0.6 * x + 0.3 * (x**2 - 1) * (wrong in ("the treatment is curved", "both are curved"))
        )
        noise = generator.normal(size=400) * (1 + 3 * treated * (wrong == "noise differs between arms"))
        y = shift + treated + x + x**2 * (wrong in ("the outcome is curved", "both are curved")) + noise
        tables.append(pd.DataFrame({"x": x, "t": treated, "y": y}))
    for name, options in MODELS.items():
        row = sf.fed_ece(tables, "t", "y", "plaintext", adjustment_set="x", **options).effects.iloc[0]
        yield name, row.ci_low <= 1 <= row.ci_high


def with_small_arms(seed: int) -> Iterator[tuple[str, bool]]:
    """Four sites, of which two have only about ten and six untreated patients. The risk difference is 0.2 at each."""
    generator, tables = np.random.default_rng(seed), []
    for patients, share, risk in ((300, 0.7, 0.25), (300, 0.7, 0.15), (120, 0.92, 0.75), (200, 0.97, 0.55)):
        treated = generator.random(patients) < share
        event = generator.random(patients) < risk + 0.2 * treated
        tables.append(pd.DataFrame({"x": generator.normal(size=patients), "t": treated, "y": event}))
    result = sf.fed_ece(tables, "t", "y", "plaintext", adjustment_set="x", model="aipw")
    row = result.effects.iloc[0]
    yield "aipw", row.ci_low <= 0.2 <= row.ci_high
    yield "Q does not reject", result.heterogeneity["p_value"].iloc[0] > 0.05


def with_a_learned_graph(seed: int, rows: int) -> Iterator[tuple[str, bool]]:
    """Six Gaussian variables, half of the pairs joined, with weights from 0.1 to 1. Every pair is asked about."""
    generator = np.random.default_rng(seed)
    model = LinearModel.random(generator, 6, 0.5, (0.1, 1))
    table = model.sample(generator, rows, "gaussian")
    result = sf.fed_ece([table[site::4] for site in range(4)], model.variables, model.variables, "plaintext")
    identified = {(one.treatment, one.outcome) for one in result.conclusions if one.identified}
    for row in result.effects.drop_duplicates(["treatment", "outcome"]).itertuples():
        truth = model.mixing[model.variables.index(row.outcome), model.variables.index(row.treatment)]
        truth = 0 if abs(truth) < 1e-12 else truth
        is_covered = row.overall_low <= truth <= row.overall_high
        yield "overall, all pairs", is_covered
        if truth:
            yield "overall, pairs with an effect", is_covered
        if (row.treatment, row.outcome) in identified:
            yield "overall, identified", is_covered
            yield "given the graph, identified", row.ci_low <= truth <= row.ci_high


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400, help="for each case with a stated set")
    parser.add_argument("--graphs", type=int, default=150, help="for each number of rows")
    asked = parser.parse_args()
    warnings.simplefilter("ignore", sf.SecureFedWarning)
    wrongs = "noise differs between arms", "the outcome is curved", "the treatment is curved", "both are curved"
    records = [(wrong, *found) for wrong in wrongs for seed in range(asked.runs) for found in with_a_set(seed, wrong)]
    records += [("small arms", *found) for seed in range(asked.runs) for found in with_small_arms(seed)]
    for rows in (500, 5000):
        records += [
            (f"learned graph, {rows} rows", *found)
            for seed in range(asked.graphs)
            for found in with_a_learned_graph(seed, rows)
        ]
    frame = pd.DataFrame(records, columns=["case", "interval", "covers"])
    print(frame.groupby(["case", "interval"], sort=False)["covers"].agg(["mean", "count"]).round(3).to_string())


if __name__ == "__main__":
    main()
