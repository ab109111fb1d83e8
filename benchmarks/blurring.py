"""What blurring costs: the distance of deployed results from the pooled ones, coverage, discovery's F1, and time.

    python benchmarks/blurring.py --quick
    python benchmarks/blurring.py --data DIR

DIR holds indomethacin.csv, and ist/ with one file for each country as in docs/tutorials/trial.md.
"""

import time
from itertools import product
from pathlib import Path

import discovery
import misfits
import numpy as np
import pandas as pd
from deployed import Deployed
from reporting import parser, progress, publish
from scipy.special import expit

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel, random_holdings

SIZES = {"3 × 200": [200] * 3, "6 × 300": [300] * 6, "400, 160, 40, 3": [400, 160, 40, 3], "18 × 13": [13] * 18}
# The outcome, the options, and the true effect on the model's own scale.
MODELS = {
    "linear": ("bp", {}, -4),
    "logistic": ("stroke", {"model": "logistic"}, -0.6),
    "poisson": ("visits", {"model": "poisson"}, -0.3),
    "cox": ("died", {"model": "cox", "time": "days"}, -0.5),
    "aipw": ("bp", {"model": "aipw"}, -4),
}
COVARIATES = ["age", "crp", "sex"]


def simulated_trial(generator, sizes):
    tables = []
    for rows in sizes:
        age, crp, sex = generator.normal(size=rows), generator.gamma(2, size=rows), generator.integers(2, size=rows)
        drug = 1 * (generator.random(rows) < expit(0.5 * age - 0.4 * sex + 0.2))
        risk = 0.4 * age + 0.15 * crp + 0.3 * sex + generator.normal(0, 0.2)
        death, end = generator.exponential(np.exp(1.8 - risk + 0.5 * drug)), generator.uniform(1, 2, rows)
        columns = {
            "age": 60 + 10 * age,
            "crp": crp,
            "sex": sex,
            "drug": drug,
            "bp": 130 + 8 * risk - 4 * drug + generator.normal(0, 8, rows),
            "stroke": 1 * (generator.random(rows) < expit(risk - 1.2 - 0.6 * drug)),
            "visits": generator.poisson(np.exp(risk - 0.3 * drug)),
            "died": 1 * (death <= end),
            "days": np.ceil(365 * np.minimum(death, end)),
        }
        tables.append(pd.DataFrame(columns))
    return tables


def public_trials(folder):
    """Yield each trial's name, tables, treatment, covariates, levels, and its models as in `MODELS`."""
    table = pd.read_csv(folder / "indomethacin.csv")
    flags = {"rx": "1_indomethacin", "outcome": "1_yes", "gender": "2_male"}
    coded = table[["age", "risk"]].assign(**{name: 1 * (table[name] == level) for name, level in flags.items()})
    models = {name: ("outcome", {"model": name}, np.nan) for name in MODELS if name != "cox"}
    yield (
        "indomethacin",
        [rows for _, rows in coded.groupby(table["site"])],
        "rx",
        ["age", "risk", "gender"],
        {},
        models,
    )
    levels = {"SEX": list("FM"), "RCONSC": list("FDU"), "STYPE": ["LACS", "PACS", "TACS", "POCS", "OTH"]}
    covariates = ["AGE", "RSBP", *levels]
    tables = [pd.read_csv(path)[["RXASP", *covariates, "DD6", "DIED", "TD"]] for path in sorted(folder.glob("ist/*"))]
    models = {name: ("DD6", options, np.nan) for name, (_, options, _) in models.items()}
    models["cox"] = "DIED", {"model": "cox", "time": "TD"}, np.nan
    yield "IST", tables, "RXASP", covariates, levels, models


def compared(name, tables, treatment, covariates, levels, models):
    """Ask one deployment for the baseline table and then for every model, and yield how far each is from pooled."""
    deployed = Deployed(tables, categorical=levels)
    declared = {"categorical": levels} if levels else {}
    blurred, pooled = (
        deployed.run(sf.fed_describe, treatment),
        sf.fed_describe(tables, treatment, "plaintext", **declared),
    )
    ours, theirs = (table.to_frame().dropna(subset="mean") for table in (blurred, pooled))
    for distance in ((ours["mean"] - theirs["mean"]) / theirs["std"] * np.sqrt(theirs["count"])).dropna():
        yield {"data": name, "model": "baseline means", "distance": distance}
    if "cox" in models:
        outcome, options, _ = models["cox"]
        yield from curves_compared(name, deployed, tables, options["time"], outcome, treatment)
    for model, (outcome, options, truth) in models.items():
        options = {"adjustment_set": covariates, **options}
        try:
            got = deployed.run(sf.fed_ece, treatment, outcome, **options)
        except sf.InputError:
            yield {"data": name, "model": model, "refused": True}
            continue
        want = sf.fed_ece(tables, treatment, outcome, "plaintext", **options, **declared)
        ours, theirs = got.effects.iloc[0], want.effects.iloc[0]
        yield {
            "data": name,
            "model": model,
            "refused": False,
            "distance": (ours.effect - theirs.effect) / theirs.std_error,
            "error of the error": ours.std_error / theirs.std_error - 1,
            "same counts": (got.rows, got.events) == (want.rows, want.events),
            "covers": np.nan if np.isnan(truth) else ours.ci_low <= truth <= ours.ci_high,
            "pooled covers": np.nan if np.isnan(truth) else theirs.ci_low <= truth <= theirs.ci_high,
        }


def curves_compared(name, deployed, tables, time, *columns):
    """Yield how far each arm's survival is from the pooled one, at the round times of the result's own table."""
    try:
        got = deployed.run(sf.fed_survival, time, *columns)
    except sf.InputError:
        yield {"data": name, "model": "curves", "refused": True}
        return
    want = sf.fed_survival(tables, time, *columns, "plaintext", times=[point.time for point in got.curves[0].table])
    for curve, pooled in zip(got.curves, want.curves, strict=True):
        for ours, theirs in zip(curve.table, pooled.table, strict=True):
            if ours.time and ours.survival and theirs.survival and theirs.survival < 1:
                difference, error = ours.survival - theirs.survival, (theirs.ci_high - theirs.ci_low) / 3.92
                yield {"data": name, "model": "curves", "refused": False, "distance": difference / error}
                yield {"data": name, "model": "curves, in survival", "distance": difference}
    yield {"data": name, "model": "log-rank", "distance": got.logrank.statistic**0.5 - want.logrank.statistic**0.5}


def effects(runs, folder):
    records = []
    for (name, sizes), run in progress(product(SIZES.items(), range(runs)), "effects"):
        tables = simulated_trial(np.random.default_rng([run, len(sizes)]), sizes)
        records += compared(name, tables, "drug", COVARIATES, {}, MODELS)
    for trial in public_trials(folder) if folder else ():
        for _ in progress(range(max(runs // 10, 1)), trial[0]):  # each run has new keys, and so new weights
            records += compared(*trial)
    frame = pd.DataFrame(records)
    groups = frame.set_index(["data", "model"]).astype(float).groupby(level=[0, 1], sort=False)
    squared = groups[["distance", "error of the error"]].agg(lambda values: np.sqrt(np.square(values).mean()))
    return squared.join(groups[["covers", "pooled covers", "same counts", "refused"]].mean()), frame


def graphs(seeds):
    """The cases of the accuracy tables in docs/reference/discovery-accuracy.md, exact and blurred."""
    records = []

    def score(name, truth, tables, **options):
        for level in ("exact", "blurred"):
            try:
                found = sf.fed_ishc(tables, "plaintext", "tensor", blur=level == "blurred", **options)
            except sf.InputError:
                records.append({"setting": name, "level": level, "refused": 1})
                continue
            f1 = discovery.scores(discovery.edges_of(found), truth)["directions"]
            said = {"check fails": found.fit.passed is False, "entropy": found.method == "entropy"}
            records.append({"setting": name, "level": level, "F1": f1, "refused": 0, **said})

    for setting, seed in progress(product(discovery.UNITS, range(seeds)), "graphs"):
        generator = np.random.default_rng(seed)
        model = LinearModel.random(generator, setting.variables, setting.density)
        table = model.sample(generator, setting.sites * setting.rows, setting.noise)
        held = random_holdings(generator, setting.sites, setting.variables, setting.share)
        tables = [table.iloc[site :: setting.sites, columns] for site, columns in enumerate(held)]
        score(str(setting), model.edges, tables, min_contributors=3 if held.all() else 1)
    for scenario, run in progress(product(misfits.HOLDS, range(10 * seeds)), "noises"):
        score(scenario, *misfits.draw(scenario, np.random.default_rng(discovery.FIRST_SEED + run)))
    frame = pd.DataFrame(records)
    return frame.pivot_table(["F1", "refused", "check fails", "entropy"], "setting", "level", sort=False), frame


def speed(rows, repeats):
    records = []
    for variables, _ in product((6, 12), range(repeats)):
        generator = np.random.default_rng(0)
        model = LinearModel.random(generator, variables, 0.4, (0.4, 0.9))
        deployed = Deployed([model.sample(generator, rows) for _ in range(3)], "shamir")
        start = time.perf_counter()
        deployed.run(sf.fed_ishc)
        seconds, size = time.perf_counter() - start, deployed.ledger("site0").path.stat().st_size
        records.append({"variables": variables, "seconds": seconds, "kB of a site's ledger": size / 1000})
    return pd.DataFrame(records).groupby("variables").median(), records


def main():
    options = parser(__doc__, ["effects", "graphs", "speed"])
    options.add_argument("--runs", type=int, default=100, help="of each simulated trial")
    options.add_argument("--seeds", type=int, default=10, help="of each graph")
    options.add_argument("--data", type=Path, help="the folder that holds indomethacin.csv and ist/")
    asked = options.parse_args()
    if "effects" in asked.only:
        publish(asked.out, "blurring-effects", *effects(1 if asked.quick else asked.runs, asked.data))
    if "graphs" in asked.only:
        publish(asked.out, "blurring-graphs", *graphs(1 if asked.quick else asked.seeds))
    if "speed" in asked.only:
        publish(asked.out, "blurring-speed", *(speed(2000, 1) if asked.quick else speed(200_000, 5)), digits=2)


if __name__ == "__main__":
    main()
