"""Accuracy of causal discovery: the experiments of Chen et al. (2026), random units, misfits, and other people's data.

    python benchmarks/discovery.py --quick
    python benchmarks/discovery.py --data DIR

DIR holds sachs/sachs_all_7466.csv and graph_18_edges.csv; netsim/netsim5.csv and netsim5_edges.csv, and so for 6
and 7; and danube/events.csv and edges.csv. The stacked methods see all rows and columns, and need the `bench` extra.
"""

from itertools import product
from pathlib import Path
from typing import NamedTuple

import labels
import misfits
import numpy as np
import pandas as pd
import rivals
from reporting import parser, plot, progress, publish

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel, random_holdings


class Setting(NamedTuple):
    variables: int = 20
    density: float = 1.0
    sites: int = 10
    rows: int = 100
    share: float = 1.0
    noise: str = "exponential"

    def __str__(self):
        return f"{self.variables}, {self.density}, {self.sites} × {self.rows}, {self.share}, {self.noise}"


# Each varies one field.
EXPERIMENTS = {
    "small": ("variables", [Setting(size, 0.5, 5, 1000, 0.8) for size in (5, 10)]),
    "variables": ("variables", [Setting(variables=size) for size in (10, 20, 30, 40, 50)]),
    "density": ("density", [Setting(density=density, sites=6, rows=500) for density in (0.3, 0.5, 0.7, 0.9, 1.0)]),
    "rows": ("rows", [Setting(sites=6, rows=rows) for rows in (100, 500, 1000, 2000, 5000)]),
    "sites": ("sites", [Setting(sites=sites) for sites in (3, 5, 10, 15, 30)]),
}
UNITS = [
    Setting(),
    Setting(20, 0.3, 6, 500),
    Setting(50),
    Setting(20, 0.5, 6, 1000, noise="uniform"),
    Setting(20, 0.5, 6, 1000, noise="laplace"),
    Setting(10, 0.5, 5, 1000, 0.8),
    Setting(20, 0.3, 10, 1000, 0.8),
]
# The paper's Tables 1 and 2, on edges and on directions. It does not name its reference graph.
QUOTED = {
    (0.8, "ishc"): (0.466, np.nan),
    (0.8, "hc"): (0.471, np.nan),
    (1.0, "ishc"): (0.601, 0.302),
    (1.0, "hc"): (0.610, 0.307),
    (0.8, "CDMiNi"): (0.396, np.nan),
    (1.0, "FedCDH"): (0.500, 0.221),
    (1.0, "FedPC"): (0.451, 0.140),
    (1.0, "PC-CIT-Voting"): (0.370, 0.171),
}
OURS = {
    "auto": {},
    "auto, blurred": {"blur": True},
    "tensor": {"method": "tensor"},
    "entropy": {"method": "entropy"},
    "ishc": {"method": "ishc"},
    "hc": {"method": "hc"},
}
LATER_STAGES = ("resistant", "curved")
MOST_COLUMNS_FOR_CDMINI = 11
DATA = {
    **{f"netsim {k}": (f"netsim/netsim{k}.csv", f"netsim/netsim{k}_edges.csv") for k in (5, 6, 7)},
    "Danube": ("danube/events.csv", "danube/edges.csv"),
}
# The seeds below this served to choose the thresholds of the fit check, and to design the later stages of auto.
FIRST_SEED = 1000


def f1(found, truth):
    return 2 * len(found & truth) / max(len(found) + len(truth), 1)


def scores(found, truth):
    return {
        "edges": f1(*({frozenset(edge) for edge in graph} for graph in (found, truth))),
        "directions": f1(found, truth),
    }


def edges_of(found):
    return set(found.to_networkx().edges)


def learn(table, sites, held, generator, peers):
    """Yield each method's name and edges."""
    whole = [table.iloc[site::sites] for site in range(sites)]
    is_small = table.shape[1] < 20
    parts = [own.iloc[:, columns] for own, columns in zip(whole, held, strict=True)]
    for method in ("auto", "tensor", "ishc", "hc"):
        yield method, edges_of(sf.fed_ishc(parts, "plaintext", method, min_contributors=3 if held.all() else 1))
    if held.all() and is_small:
        yield "entropy", edges_of(sf.fed_ishc(parts, "plaintext", "entropy"))
    if peers:
        # PC takes hours on the larger dense graphs, and the federated ones need every column at every site.
        others = rivals.stacked() | (rivals.FEDERATED if held.all() else {})
        for name, rival in others.items():
            if is_small or "LiNGAM" in name or (name in rivals.FEDERATED and table.shape[1] == 20):
                yield name, rival(whole, generator.spawn(1)[0])
        if table.shape[1] <= MOST_COLUMNS_FOR_CDMINI:
            yield "CDMiNi", rivals.cdmini(parts, generator.spawn(1)[0])
        if "DirectLiNGAM, stacked" in others:
            yield "DirectLiNGAM, one site", rivals.direct_lingam(parts[:1], generator)
    order = generator.permutation(table.columns).tolist()
    yield "complete graph", {(cause, effect) for place, cause in enumerate(order) for effect in order[place + 1 :]}


def compare(table, truth, sites, share, generator, scalings, peers):
    held = random_holdings(generator, sites, table.shape[1], share)
    factors = {
        "raw": 1,
        "standardised": 1 / table.std(),
        "random units": 10 ** generator.uniform(-3, 3, table.shape[1]),
    }
    for scaling in scalings:
        for method, found in learn(table * factors[scaling], sites, held, generator, peers):
            yield {"columns": scaling, "method": method, **scores(found, truth)}


def simulate(settings, seeds, scalings, peers, name):
    records = []
    for setting, seed in progress(((setting, seed) for setting in settings for seed in range(seeds)), name):
        generator = np.random.default_rng(seed)
        model = LinearModel.random(generator, setting.variables, setting.density)
        table = model.sample(generator, setting.sites * setting.rows, setting.noise)
        for record in compare(table, model.edges, setting.sites, setting.share, generator, scalings, peers):
            records.append({"setting": str(setting), **setting._asdict(), "seed": seed, **record})
    return pd.DataFrame(records)


def sachs(folder, seeds, peers):
    table = pd.read_csv(folder / "sachs" / "sachs_all_7466.csv")
    truth = set(pd.read_csv(folder / "sachs" / "graph_18_edges.csv").itertuples(index=False, name=None))
    records = []
    for share, seed in progress(((share, seed) for share in (1.0, 0.8) for seed in range(seeds)), "sachs"):
        generator = np.random.default_rng(seed)
        shuffled = table.iloc[generator.permutation(len(table))]
        for record in compare(shuffled, truth, 5, share, generator, ("raw", "standardised"), peers):
            records.append({"share": share, "seed": seed, **record})
    for (share, method), (edges, directions) in QUOTED.items():
        quoted = {"method": f"{method}, quoted", "edges": edges, "directions": directions}
        records.append({"share": share, "columns": "raw", **quoted})
    return pd.DataFrame(records)


def judged(truth, tables, generator, peers):
    """Yield each method's scores, and for ours what it said of them."""
    for name, options in OURS.items():
        try:
            found = sf.fed_ishc(tables, "plaintext", **options)
        except sf.InputError:  # steep weights can make columns collinear, and blurring refuses an extreme value
            yield {"method": name, "refused": True}
            continue
        wrong = found.directions[
            [edge[::-1] in truth for edge in zip(found.edges["from"], found.edges["to"], strict=True)]
        ]
        is_warned = any("a deployment would" not in warning for warning in found.warnings)
        yield {
            "method": name,
            "refused": False,
            **scores(edges_of(found), truth),
            "later stage": found.method in LATER_STAGES,
            "check fails": found.fit.passed is False,
            "reversed": not wrong.empty,
            "reversed, no warning": not (wrong.empty or is_warned),
            "reversed, called found": "found" in set(wrong["direction"]),
        }
    if not peers:
        return
    others = rivals.FEDERATED | rivals.stacked()
    if tables[0].shape[1] <= MOST_COLUMNS_FOR_CDMINI:
        others["CDMiNi"] = rivals.cdmini
    for name, rival in others.items():
        yield {"method": name, **scores(rival(tables, generator), truth)}


def scenarios(runs, peers):
    records = []
    for scenario, run in progress(product((*misfits.HOLDS, *misfits.FAILS), range(runs)), "misfits"):
        generator = np.random.default_rng(FIRST_SEED + run)
        truth, tables = misfits.draw(scenario, generator)
        records += [{"data": scenario, "run": run, **record} for record in judged(truth, tables, generator, peers)]
    return pd.DataFrame(records)


def other_data(folder, seeds, peers):
    records = []
    for name, seed in progress(product(DATA, range(seeds)), "data"):
        table, edges = (pd.read_csv(folder / path) for path in DATA[name])
        generator, truth = np.random.default_rng(seed), set(edges.itertuples(index=False, name=None))
        tables = [table.iloc[rows] for rows in np.array_split(generator.permutation(len(table)), 3)]
        records += [{"data": name, "run": seed, **record} for record in judged(truth, tables, generator, peers)]
    return pd.DataFrame(records)


def publish_judged(folder, name, records):
    publish(folder, name, records.pivot_table("directions", "data", "method", sort=False), records, 2)
    said = ["refused", "later stage", "check fails", "reversed", "reversed, no warning", "reversed, called found"]
    ours = records[records["method"].isin(OURS)].astype(dict.fromkeys(said, float))
    publish(
        folder, f"{name}-warnings", ours.groupby(["method", "data"], sort=False)[said].mean().loc[list(OURS)], ours, 2
    )


def main():
    options = parser(__doc__, [*EXPERIMENTS, "units", "misfits", "labels", "sachs", "data"])
    options.add_argument("--seeds", type=int, default=10)
    options.add_argument("--data", type=Path, help="the folder that holds sachs/, netsim/ and danube/")
    options.add_argument("--runs", type=int, default=100, help="of each misfit")
    options.add_argument("--no-peers", action="store_true", help="leave out the rivals, which take most of the time")
    asked = options.parse_args()
    seeds, peers = 1 if asked.quick else asked.seeds, not asked.no_peers
    if peers and len(rivals.stacked()) < 3:
        print("lingam or causal-learn is not installed, so some stacked methods are skipped")
    for name in asked.only:
        if name in EXPERIMENTS:
            field, settings = EXPERIMENTS[name]
            records = simulate(settings[:2] if asked.quick else settings, seeds, ("raw", "standardised"), peers, name)
            table = records.pivot_table("directions", ["columns", field], "method", sort=False).sort_index()
            publish(asked.out, f"discovery-{name}", table, records)
            plot(
                asked.out,
                f"discovery-{name}",
                {key: table.loc[key] for key in table.index.levels[0]},
                "F1 on directed edges",
            )
        elif name == "units":
            records = simulate(UNITS, seeds, ("random units", "raw"), False, name)
            publish(
                asked.out,
                "discovery-units",
                records.pivot_table("directions", "setting", ["columns", "method"], sort=False),
                records,
            )
        elif name == "misfits":
            publish_judged(asked.out, "discovery-misfits", scenarios(1 if asked.quick else asked.runs, peers))
        elif name == "labels":
            records = labels.measure(1 if asked.quick else asked.runs // 4, FIRST_SEED, asked.data)
            publish(asked.out, "discovery-labels", labels.summarise(records), records)
        elif asked.data is None:
            print(f"{name} is skipped: give its folder with --data")
        elif name == "data":
            publish_judged(asked.out, "discovery-data", other_data(asked.data, seeds, peers))
        else:
            records = sachs(asked.data, seeds, peers)
            table = records.groupby(["share", "columns", "method"])[["edges", "directions"]].mean()
            publish(asked.out, "discovery-sachs", table, records)


if __name__ == "__main__":
    main()
