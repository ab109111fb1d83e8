"""Accuracy of effect estimation: Tables I to VI of the FedECE supplement, and its four other data sets.

    python benchmarks/effects.py --quick
    python benchmarks/effects.py --data DIR     # DIR holds gaussian_bn/, ihdp/ and dream4/

MAE is the mean Hausdorff distance to the effects of the true CPDAG and covariance, over all ordered pairs.
"""

from itertools import permutations, product
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
from effect_baselines import baselines, errors, true_sets
from reporting import parser, plot, progress, publish

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel

ROWS = 5000
VARIABLES, SITES = (10, 20, 50, 100), (5, 8, 10, 15)
METHODS = {
    "score O (default)": ("score", "optimal"),
    "pc O": ("pc", "optimal"),
    "vote B": ("vote", "global"),
    "vote L": ("vote", "local"),
    "vote O": ("vote", "optimal"),
}
# The supplement's MAE for 5, 8, 10 and 15 sites.
QUOTED = {
    "FedECE-L, quoted": {
        10: (0.0474, 0.0552, 0.0540, 0.0582),
        20: (0.0382, 0.0418, 0.0448, 0.0487),
        50: (0.0316, 0.0335, 0.0332, 0.0406),
        100: (0.0337, 0.0286, 0.0304, 0.0321),
    },
    "FedECE-O, quoted": {
        10: (0.0540, 0.0625, 0.0624, 0.0724),
        20: (0.0357, 0.0405, 0.0462, 0.0554),
        50: (0.0293, 0.0327, 0.0353, 0.0471),
        100: (0.0296, 0.0272, 0.0320, 0.0398),
    },
}
QUOTED_ELSEWHERE = {
    "magic-niab": (0.0180, 0.0171),
    "magic-irri": (0.1332, 0.1148),
    "IHDP": (0.0921, 0.1042),
    "DREAM4": (0.0717, 0.0554),
}


def compare(table, sites, truth, methods=METHODS, with_baselines=True, **options):
    """Yield the errors of each method on the rows dealt out to the sites."""
    names, parts = list(table), [table.iloc[site::sites] for site in range(sites)]
    place = {name: position for position, name in enumerate(names)}
    treatments, outcomes = ([names[node] for node in dict.fromkeys(side)] for side in zip(*truth, strict=True))
    for label, (method, estimator) in methods.items():
        # Only the estimates are scored, so no time goes on their errors.
        quickly = {"resamples": 0, "errors": "classical"}
        result = sf.fed_ece(parts, treatments, outcomes, "plaintext", method, estimator, **quickly, **options)
        estimated = {}
        for treatment, outcome, effect in result.effects.iloc[:, :3].fillna(0).itertuples(index=False):
            estimated.setdefault((place[treatment], place[outcome]), []).append(effect)
        yield {"method": label, **errors(estimated, truth)}
    if with_baselines:
        yield from ({"method": label, **found} for label, found in baselines(parts, result.to_networkx(), truth))
    yield {"method": "always 0", **errors(dict.fromkeys(truth, (0,)), truth)}


def random_case(seed, size):
    """Two expected neighbours, weights of size 0.5 to 1, and unit Gaussian noise."""
    generator = np.random.default_rng(seed)
    model = LinearModel.random(generator, size, 2 / (size - 1), (0.5, 1))
    return (
        generator,
        model,
        true_sets(model.weights.T != 0, model.mixing @ model.mixing.T, list(permutations(range(size), 2))),
    )


def synthetic(asked):
    records = []
    for size, seed in progress(product(asked.variables, range(asked.graphs)), "Tables I to IV"):
        generator, model, truth = random_case(seed, size)
        table = model.sample(generator, ROWS, "gaussian")
        for sites in asked.sites:
            found = compare(table, sites, truth, with_baselines=not asked.no_baselines)
            records += [{"variables": size, "sites": sites, "seed": seed, **record} for record in found]
    for (label, figures), size, sites in product(QUOTED.items(), asked.variables, asked.sites):
        records.append({"variables": size, "sites": sites, "method": label, "MAE": figures[size][SITES.index(sites)]})
    frame = pd.DataFrame(records)
    for measure, name in (("MAE", "effects-synthetic"), ("MAE with effect", "effects-synthetic-with-effect")):
        publish(asked.out, name, frame.pivot_table(measure, "method", ["variables", "sites"], sort=False), frame, 4)
    shown = frame[frame["method"].isin([*METHODS, *QUOTED, "always 0"])].groupby("sites")
    panels = {f"{sites} sites": part.pivot_table("MAE", "variables", "method") for sites, part in shown}
    plot(asked.out, "effects-synthetic", panels, "MAE", log=True)


def stability(asked):
    """Tables V and VI: five samples of one graph."""
    records, methods = [], {label: METHODS[label] for label in ("score O (default)", "vote L", "vote O")}
    for size in progress(asked.variables, "Tables V and VI"):
        generator, model, truth = random_case(0, size)
        for sample, sites in product(range(5), asked.sites):
            found = compare(model.sample(generator, ROWS, "gaussian"), sites, truth, methods, with_baselines=False)
            records += [{"variables": size, "sites": sites, "sample": sample, **record} for record in found]
    table = pd.DataFrame(records).pivot_table("MAE", ["variables", "sites"], "method", ["mean", "var"], sort=False)
    publish(asked.out, "effects-stability", table, records, 6)


def network(folder, name, treatment, outcome, seed):
    nodes = pd.read_csv(folder / "gaussian_bn" / f"{name}_nodes.csv", index_col="node")
    names, edges = list(nodes.index), pd.read_csv(folder / "gaussian_bn" / f"{name}_edges.csv")
    weights = edges.pivot(index="to", columns="from", values="weight").reindex(index=names, columns=names).fillna(0)
    mixing = LinearModel(names, weights.to_numpy()).mixing * np.sqrt(nodes["variance"].to_numpy())
    table = pd.DataFrame(np.random.default_rng(seed).normal(size=(ROWS, len(names))) @ mixing.T, columns=names)
    pair = names.index(treatment), names.index(outcome)
    return compare(table, 5, true_sets(weights.to_numpy().T != 0, mixing @ mixing.T, [pair]))


def ihdp(folder, seed):
    """The truth is the mean of the simulated individual effects."""
    table = pd.read_csv(folder / "ihdp" / "ihdp_npci_1.csv").sample(frac=1, random_state=seed)
    truth = {(0, 1): [(table["mu1"] - table["mu0"]).mean()]}
    covariates = [name for name in table if name.startswith("x")]
    table = table[["treatment", "y_factual", *covariates]]
    yield from compare(table, 5, truth)
    tiers = sf.Knowledge(tiers=[covariates, "treatment", "y_factual"])
    yield next(compare(table, 5, truth, {"score, with tiers": ("score", "optimal")}, knowledge=tiers))
    for label, method in (("score, stated set", "score"), ("vote, stated set", "vote")):
        yield next(compare(table, 5, truth, {label: (method, "optimal")}, adjustment_set=covariates))


def dream4(folder, seed):
    """No true effects are known, so the gold-standard graph on all the rows stands in for them."""
    table = pd.read_csv(folder / "dream4" / "size10_net4.csv").drop(columns=["experiment", "run", "step"])
    gold = nx.from_pandas_edgelist(
        pd.read_csv(folder / "dream4" / "size10_net4_edges.csv"), "from", "to", create_using=nx.DiGraph
    )
    gold.add_nodes_from(table)
    truth = true_sets(
        nx.to_numpy_array(gold, list(table), bool), table.cov().to_numpy(), list(permutations(range(10), 2))
    )
    # All 90 pairs from 135 rows are more numbers than the default rule lets voting release.
    return compare(table.sample(frac=1, random_state=seed), 5, truth, max_release_ratio=None)


def data_sets(asked):
    if asked.data is None:
        print("the data sets are skipped: give their folder with --data")
        return
    cases = {
        "magic-niab": lambda seed: network(asked.data, "magic-niab", "G257", "MIL", seed),
        "magic-irri": lambda seed: network(asked.data, "magic-irri", "G3964", "CHALK", seed),
        "IHDP": lambda seed: ihdp(asked.data, seed),
        "DREAM4": lambda seed: dream4(asked.data, seed),
    }
    records = []
    for name, seed in progress(product(cases, range(min(asked.graphs, 10))), "data sets"):
        records += [{"data": name, "seed": seed, **record} for record in cases[name](seed)]
    for name, figures in QUOTED_ELSEWHERE.items():
        records += [
            {"data": name, "method": label, "MAE": figure} for label, figure in zip(QUOTED, figures, strict=True)
        ]
    table = pd.DataFrame(records).pivot_table(["MAE", "MAE with effect"], "method", "data", sort=False)
    publish(asked.out, "effects-data", table, records, 4)


PARTS = {"synthetic": synthetic, "stability": stability, "data": data_sets}

if __name__ == "__main__":
    options = parser(__doc__, PARTS)
    options.add_argument("--graphs", type=int, default=20)
    options.add_argument("--variables", type=int, nargs="+", choices=VARIABLES, default=VARIABLES)
    options.add_argument("--sites", type=int, nargs="+", choices=SITES, default=SITES)
    options.add_argument("--no-baselines", action="store_true", help="leave out the ten baselines, which are slow")
    options.add_argument("--data", type=Path, help="the folder that holds gaussian_bn/, ihdp/ and dream4/")
    asked = options.parse_args()
    if asked.quick:
        asked.graphs, asked.variables, asked.sites = 2, (10, 20), (5,)
    for part in asked.only:
        PARTS[part](asked)
