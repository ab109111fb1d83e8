"""How near the results on linked tables are to those on the joined table, exact and blurred.

python benchmarks/linked_accuracy.py
"""

import numpy as np
import pandas as pd
from linked import SITES, WIDTH, edges_of, site_tables
from reporting import parser, progress, publish

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel

POOLED = {"backend": "plaintext", "min_contributors": 1}
WAYS = {"exact": {}, "blurred": {"blur": True}, "exact, pairs only": {"max_traffic": 0}}


def graph_records(seed, density):
    generator = np.random.default_rng(seed)
    model = LinearModel.random(generator, len(SITES) * WIDTH, density, (0.4, 0.9))
    joined = model.sample(generator, 5000)
    truth = {(model.variables[cause], model.variables[effect]) for effect, cause in np.argwhere(model.weights)}
    pooled = sf.fed_ishc([joined], method="tensor", **POOLED)
    for way, options in WAYS.items():
        record = {"density": density, "way": way, "refused": 0}
        try:
            found = sf.fed_ishc(site_tables(joined), link="mrn", **options)
        except sf.InputError:
            yield record | {"refused": 1}
            continue
        edges = edges_of(found)
        record |= {"F1": 2 * len(edges & truth) / (len(edges) + len(truth)), "same graph": edges == edges_of(pooled)}
        if way == "exact" and record["same graph"]:
            both = found.edges.merge(pooled.edges, on=["from", "to"])
            for name in ("weight", "std_error"):
                record[f"{name} differs by"] = (both[f"{name}_x"] / both[f"{name}_y"] - 1).abs().max()
        yield record


def graphs(asked):
    cases = [(seed, density) for density in (0.15, 0.4) for seed in range(2 if asked.quick else 20)]
    records = [record for case in progress(cases, "graphs") for record in graph_records(*case)]
    summary = {"refused": "sum", "same graph": "sum", "F1": "mean"}
    summary |= dict.fromkeys(("weight differs by", "std_error differs by"), "max")
    publish(asked.out, "linked graphs", pd.DataFrame(records).groupby(["density", "way"]).agg(summary), records)


def trial(setting, rows, generator):
    """Return a table in which age and ward confound a treatment, and the treatment's true effect."""
    age, ward = generator.normal(size=rows), generator.integers(0, 3, rows)
    treatment = 1.0 * (generator.logistic(size=rows) < age / 2 + ward - 1)
    if setting == "skewed dose":
        treatment = generator.lognormal(age / 5, 0.6)
    effect, mean = 0.5, age + (ward == 1) + 0.5 * treatment
    outcome = mean + generator.normal(size=rows) * (0.2 + treatment)
    if setting == "rare outcome":
        effect, outcome = 0.01, 1 * (generator.random(rows) < 0.01 + 0.01 * treatment + 0.01 * (ward == 1))
    columns = {"age": age, "ward": np.array(list("abc"))[ward], "treatment": treatment, "outcome": outcome}
    return pd.DataFrame(columns).assign(mrn=range(rows)), effect


def effect_record(setting, rows, seed):
    joined, truth = trial(setting, rows, np.random.default_rng(seed))
    tables = [joined[["mrn", *columns]] for columns in (["age", "ward"], ["treatment"], ["outcome"])]
    question = {"treatment": "treatment", "outcome": "outcome", "adjustment_set": ["age", "ward"]}
    pooled = sf.fed_ece([joined], **question, **POOLED).effects.iloc[0]
    exact = sf.fed_ece(tables, **question, link="mrn").effects.iloc[0]
    record = {"setting": setting, "rows": rows, "refused": 0, "pooled covers": pooled.ci_low < truth < pooled.ci_high}
    record["exact differs by"] = max(abs(exact[name] / pooled[name] - 1) for name in ("effect", "std_error"))
    try:
        blurred = sf.fed_ece(tables, **question, link="mrn", blur=True).effects.iloc[0]
    except sf.InputError:
        return record | {"refused": 1}
    return record | {
        "blurred covers": blurred.ci_low < truth < blurred.ci_high,
        "distance in errors": (blurred.effect - pooled.effect) / pooled.std_error,
        "width, times pooled": blurred.std_error / pooled.std_error,
    }


def effects(asked):
    settings = [("binary treatment", 500), ("binary treatment", 2000), ("rare outcome", 2000), ("skewed dose", 2000)]
    cases = [(*setting, seed) for setting in settings for seed in range(5 if asked.quick else 200)]
    records = [effect_record(*case) for case in progress(cases, "effects")]
    summary = {"exact differs by": "max", "refused": "sum", "pooled covers": "mean", "blurred covers": "mean"}
    summary |= {"distance in errors": "std", "width, times pooled": "median"}
    table = pd.DataFrame(records).astype({"blurred covers": float}).groupby(["setting", "rows"]).agg(summary)
    publish(asked.out, "linked effects", table, records)


if __name__ == "__main__":
    parts = {"graphs": graphs, "effects": effects}
    asked = parser(__doc__, parts).parse_args()
    for name in asked.only:
        parts[name](asked)
