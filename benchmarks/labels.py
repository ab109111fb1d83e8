"""How often a direction is right if a later stage of `method="auto"` has marked it as found, or as weak."""

from itertools import combinations, product

import misfits
import networkx as nx
import numpy as np
import pandas as pd
from reporting import progress

import securefed as sf

SCENARIOS = ("t3", "1% outlying rows", "nonlinear", *misfits.BENT)
SIZES = ((3, 300), (6, 500), (4, 2000))
"""Columns, and rows at each of four sites."""
SUBSETS_OF_EACH_SIZE = 30


def measure(runs, first_seed, folder):
    records = []
    cases = product(misfits.FLAWS, SCENARIOS, range(runs))
    for seed, (flaw, scenario, run) in enumerate(progress(cases, "labels"), start=first_seed):
        generator = np.random.default_rng(seed)
        size, rows = SIZES[run % len(SIZES)]
        truth, tables = misfits.draw(scenario, generator, size, rows=rows)
        records += _edges(f"simulated, flaw: {flaw}", misfits.with_flaw(tables, flaw, generator), truth)
    if folder:
        for name, tables, truth in progress(_sachs_subsets(folder), "labels on Sachs"):
            records += _edges(name, tables, truth)
    return pd.DataFrame(records)


def summarise(records):
    """An edge is "extra" if the true graph does not join its ends at all."""
    by_label = records.groupby(["data", "direction"], sort=False)["truth"]
    return by_label.value_counts().unstack(fill_value=0).reindex(columns=["right", "reversed", "extra"], fill_value=0)


def _sachs_subsets(folder):
    """Yield connected sets of 2 to 4 proteins, raw and as logarithms, in all rows and in the observational ones."""
    graph = nx.DiGraph(list(pd.read_csv(folder / "sachs" / "graph_18_edges.csv").itertuples(index=False, name=None)))
    everything = pd.read_csv(folder / "sachs" / "sachs_all_7466.csv")
    tables = [everything, everything[:853], np.log(everything), np.log(everything[:853])]
    for size in (2, 3, 4):
        subsets = [
            names for names in combinations(sorted(graph), size) if nx.is_weakly_connected(graph.subgraph(names))
        ]
        for table, names in product(tables, subsets[:: 1 + len(subsets) // SUBSETS_OF_EACH_SIZE]):
            sites = [table[list(names)].iloc[site::3] for site in range(3)]
            yield "Sachs, pairs" if size == 2 else "Sachs, 3 or 4 columns", sites, set(graph.edges)


def _edges(name, tables, truth):
    try:
        found = sf.fed_ishc(tables, "plaintext")
    except sf.InputError:
        return []
    if found.method not in ("resistant", "curved"):
        return []
    records = []
    for cause, effect, direction in found.to_networkx().edges(data="direction"):
        if (cause, effect) in truth:
            verdict = "right"
        elif (effect, cause) in truth:
            verdict = "reversed"
        else:
            verdict = "extra"
        records.append({"data": name, "stage": found.method, "direction": direction, "truth": verdict})
    return records
