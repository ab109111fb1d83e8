"""What differential privacy costs in accuracy, against ε, beside a trusted curator's noise and each site's own.

    python benchmarks/privacy.py --quick

There are 10 sites, δ is 1e-6, and graphs have two expected neighbours and weights of size 0.5 to 1. Bounds come from
the model and not from the rows, and what they clip counts as error.
"""

from itertools import product

import networkx as nx
import numpy as np
import pandas as pd
from discovery import f1
from reporting import parser, plot, progress, publish

import securefed as sf
from securefed.methods.graphs.simulation import LinearModel

SITES, DELTA = 10, 1e-6
COLLUDERS = {"securefed": 4, "central": 0, "local": 9}
"""With none, the total has just a curator's noise. With all but one, each site adds all of that."""
EXACT = "no noise"
MEAN_AND_SPREAD = {"gaussian": (0, 1), "exponential": (5, 5)}


def random_case(seed, size, rows, noise, width):
    """Return a model, the sites' tables, and bounds that are `width` standard deviations from each mean."""
    generator = np.random.default_rng(seed)
    model, (mean, spread) = LinearModel.random(generator, size, 2 / (size - 1), (0.5, 1)), MEAN_AND_SPREAD[noise]
    middle, reach = mean * model.mixing.sum(axis=1), width * spread * np.linalg.norm(model.mixing, axis=1)
    bounds = dict(zip(model.variables, zip(middle - reach, middle + reach, strict=True), strict=True))
    return model, [model.sample(generator, rows // SITES, noise) for _ in range(SITES)], bounds


def skeleton(seed):
    model, tables, bounds = random_case(seed, 20, 20_000, "gaussian", 3)

    def measure(**options):
        for method in ("score", "pc"):
            found = sf.fed_ece(tables, "x0", "x1", method=method, resamples=0, **options).to_networkx().edges
            yield f"skeleton F1, {method}", f1({*map(frozenset, found)}, {*map(frozenset, model.edges)})

    return bounds, measure


def directions(seed):
    model, tables, bounds = random_case(seed, 10, 100_000, "exponential", 4)

    def measure(**options):
        yield "direction F1", f1(set(sf.fed_ishc(tables, **options).to_networkx().edges), model.edges)

    return bounds, measure


def effects(seed):
    """The effect along each edge of the true graph, all from one sum over the 10 columns."""
    model, tables, bounds = random_case(seed, 10, 100_000, "gaussian", 3)
    names, edges, graph = model.variables, sorted(model.edges), nx.DiGraph(model.edges)
    graph.add_nodes_from(names)
    true = np.array([model.mixing[names.index(effect), names.index(cause)] for cause, effect in edges])

    def estimate(**options):
        found = sf.fed_ece(tables, names, names, graph=graph, errors="classical", **options).effects
        return found.set_index(["treatment", "outcome"]).loc[edges]

    exact = estimate()

    def measure(**options):
        found = estimate(**options)
        # An effect that is left out for its noise has no error, and no interval to cover the truth.
        added = ((found["effect"] - exact["effect"]) / exact["std_error"]).dropna()
        yield from product(["added error"], added**2)
        yield from product(["coverage"], 1.0 * ((found["ci_low"] <= true) & (true <= found["ci_high"])))

    return bounds, measure


PARTS = {"skeleton": skeleton, "directions": directions, "effects": effects}


def runs(part, seeds, epsilons):
    for seed in progress(range(seeds), part):
        bounds, measure = PARTS[part](seed)
        exact = list(measure(backend="masking"))
        for epsilon, (noise, colluders) in product(epsilons, [*COLLUDERS.items(), (EXACT, None)]):
            privacy = sf.Privacy(epsilon, DELTA, bounds=bounds, colluders=colluders)
            for name, value in exact if noise == EXACT else measure(backend="masking", privacy=privacy):
                yield {"measure": name, "ε": epsilon, "noise": noise, "seed": seed, "value": value}


def main():
    options = parser(__doc__, PARTS)
    options.add_argument("--seeds", type=int, default=50)
    options.add_argument("--epsilons", type=float, nargs="+", default=[0.5, 1, 2, 4, 8])
    asked = options.parse_args()
    for part in asked.only:
        records = pd.DataFrame(runs(part, 1 if asked.quick else asked.seeds, asked.epsilons))
        table = records.pivot_table("value", ["measure", "ε"], "noise", sort=False).sort_index()
        table[table.index.get_level_values("measure") == "added error"] **= 0.5  # in sampling standard errors
        publish(asked.out, f"privacy-{part}", table, records)
        plot(asked.out, f"privacy-{part}", {name: table.loc[name] for name in table.index.levels[0]}, "")


if __name__ == "__main__":
    main()
