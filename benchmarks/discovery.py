"""Accuracy of causal discovery: the five experiments and two Sachs tables of Chen et al. (2026), and random units.

    python benchmarks/discovery.py --quick
    python benchmarks/discovery.py --data DIR     # DIR holds sachs/sachs_all_7466.csv and sachs/graph_18_edges.csv

DirectLiNGAM sees all rows and all columns, stacked. It needs the `bench` extra.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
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
}


def f1(found, truth):
    return 2 * len(found & truth) / max(len(found) + len(truth), 1)


def scores(found, truth):
    return {
        "edges": f1(*({frozenset(edge) for edge in graph} for graph in (found, truth))),
        "directions": f1(found, truth),
    }


def direct_lingam(table):
    from lingam import DirectLiNGAM

    return LinearModel(list(table), DirectLiNGAM().fit(table).adjacency_matrix_).edges


def learn(table, sites, held, generator, peers):
    """Yield each method's name and edges."""
    parts = [table.iloc[site::sites, held[site]] for site in range(sites)]
    for method in ("tensor", "ishc", "hc"):
        found = sf.fed_ishc(parts, "plaintext", method, min_contributors=3 if held.all() else 1)
        yield method, set(found.to_networkx().edges)
    if peers:
        yield "DirectLiNGAM, stacked", direct_lingam(table)
        yield "DirectLiNGAM, one site", direct_lingam(parts[0])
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


def main():
    options = parser(__doc__, [*EXPERIMENTS, "units", "sachs"])
    options.add_argument("--seeds", type=int, default=10)
    options.add_argument("--data", type=Path, help="the folder that holds sachs/")
    options.add_argument("--no-peers", action="store_true", help="leave out DirectLiNGAM, which takes most of the time")
    asked = options.parse_args()
    seeds, peers = 1 if asked.quick else asked.seeds, not asked.no_peers and bool(find_spec("lingam"))
    if not (peers or asked.no_peers):
        print("lingam is not installed, so DirectLiNGAM is skipped")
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
        elif asked.data is None:
            print("sachs is skipped: give its folder with --data")
        else:
            records = sachs(asked.data, seeds, peers)
            table = records.groupby(["share", "columns", "method"])[["edges", "directions"]].mean()
            publish(asked.out, "discovery-sachs", table, records)


if __name__ == "__main__":
    main()
