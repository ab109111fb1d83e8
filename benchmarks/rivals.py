"""Other methods of discovery. Each takes the sites' tables and a generator, and returns directed edges.

FedPC and PC-CIT-Voting are those of Wang, Ma and Wang (2023), without the masking, which changes no result. They are
for discrete data, so each column is cut at its thirds. As in Chen et al. (2026), open edges get random directions.
fed_cdh.py and cd_mini.py describe FedCDH and CDMiNi. Only `cdmini` takes sites that hold different columns.
"""

from functools import cache
from importlib.util import find_spec
from itertools import combinations, permutations

import numpy as np
import pandas as pd
from scipy.special import chdtrc, gammaln

from securefed.methods.graphs import pdag
from securefed.methods.graphs.simulation import LinearModel

# The scripts import this file as `rivals`, and the tests as `benchmarks.rivals`.
if __package__:
    from .cd_mini import cdmini
    from .fed_cdh import KernelStatistics
else:
    from cd_mini import cdmini  # noqa: F401
    from fed_cdh import KernelStatistics

ALPHA, BINS, PROJECTIONS, LARGEST_SET = 0.05, 3, 50, 3


def fed_pc(sites, generator):
    """PC with a χ² test whose statistic is estimated from summed random projections of the sites' cells."""
    coded = np.vstack(_binned(sites))

    def is_independent(a, b, given):
        deviations, freedom = _deviations(coded, a, b, given)
        projected = deviations.reshape(len(deviations), -1) @ generator.normal(size=(BINS**2, PROJECTIONS))
        return not freedom or chdtrc(freedom, squared_length(projected).sum()) > ALPHA

    return _directed(pc(is_independent, coded.shape[1]), sites, generator)


def pc_cit_voting(sites, generator):
    """PC in which each site makes each χ² test alone, and the majority decides."""
    coded = _binned(sites)

    def is_independent(a, b, given):
        tests = (_deviations(own, a, b, given) for own in coded)
        votes = [not freedom or chdtrc(freedom, (deviations**2).sum()) > ALPHA for deviations, freedom in tests]
        return np.mean(votes) > 0.5

    return _directed(pc(is_independent, coded[0].shape[1]), sites, generator)


def fed_cdh(sites, generator):
    """PC with a kernel test and the site as one more variable, C, whose children are the mechanisms that change."""
    statistics, size = KernelStatistics(sites, generator), sites[0].shape[1]

    @cache
    def is_independent(a, b, given):
        return statistics.p_value(a, b, given) > ALPHA

    among_columns, separating = _skeleton(is_independent, ~np.eye(size, dtype=bool))
    with_site = ~np.eye(size + 1, dtype=bool)
    with_site[:size, :size] = among_columns
    graph, separating_with_site = _skeleton(is_independent, with_site)
    graph[:, size] = False
    graph = _with_colliders(graph, separating | separating_with_site)
    for a, b in combinations(pdag.members(graph[size]), 2):
        if graph[a, b] and graph[b, a]:
            cause, effect = min((a, b), (b, a), key=lambda edge: statistics.dependence_of_changes(*edge))
            graph[effect, cause] = False
    # Tests that contradict each other can leave a cycle, and then no consistent extension exists.
    if not pdag.find_cycle(pdag.directed(graph)):
        graph = pdag.orient(pdag.adjacent(graph), pdag.directed(graph), generator.permutation(size + 1))
    return _directed(graph[:size, :size], sites, generator)


def stacked_pc(sites, generator):
    from causallearn.search.ConstraintBased.PC import pc as their_pc

    return _directed(_as_flags(their_pc(np.vstack(sites), ALPHA, show_progress=False).G), sites, generator)


def stacked_boss(sites, generator):
    from causallearn.search.PermutationBased.BOSS import boss

    return _directed(_as_flags(boss(np.vstack(sites), verbose=False)), sites, generator)


def direct_lingam(sites, generator):
    from lingam import DirectLiNGAM

    return LinearModel(list(sites[0]), DirectLiNGAM().fit(pd.concat(sites)).adjacency_matrix_).edges


FEDERATED = {"FedPC": fed_pc, "PC-CIT-Voting": pc_cit_voting, "FedCDH": fed_cdh}


def stacked():
    """Return the installed methods that see all the rows together."""
    methods = {
        "DirectLiNGAM, stacked": ("lingam", direct_lingam),
        "PC, stacked": ("causallearn", stacked_pc),
        "BOSS, stacked": ("causallearn", stacked_boss),
    }
    return {name: method for name, (module, method) in methods.items() if find_spec(module)}


def pc(is_independent, size):
    """PC-stable. Return a graph [cause, effect] with each undirected edge in both directions."""
    return _with_colliders(*_skeleton(is_independent, ~np.eye(size, dtype=bool)))


def _skeleton(is_independent, candidates):
    """Return the candidate edges that no test removes, and the set that separates each removed pair."""
    joined, separating, size = candidates.copy(), {}, len(candidates)
    for depth in range(LARGEST_SET + 1):
        neighbours = [pdag.members(row) for row in joined]
        for a, b in permutations(range(size), 2):
            sets = combinations([other for other in neighbours[a] if other != b], depth) if joined[a, b] else ()
            if (given := next((given for given in sets if is_independent(a, b, given)), None)) is not None:
                joined[a, b] = joined[b, a] = False
                separating[a, b] = separating[b, a] = given
    return joined, separating


def _with_colliders(skeleton, separating):
    """Add colliders and what Meek's rules imply. Edges that the skeleton already directs stay as they are."""
    graph, joined = skeleton.copy(), pdag.adjacent(skeleton)
    for (a, b), given in separating.items():
        for middle in pdag.members(joined[a] & joined[b]):
            # Where two colliders conflict, the first stands.
            if middle not in given and graph[a, middle] and graph[b, middle]:
                graph[middle, [a, b]] = False
    # Meek's rules may direct an edge both ways if the tests contradict each other. It then stays undirected.
    closed = pdag.close(graph)
    return closed | (graph & ~pdag.adjacent(closed))


def squared_length(projected):
    """Estimate each row's squared length from its Gaussian projections, by their geometric mean (Li, 2008)."""
    count = projected.shape[1]
    log_mean = count * (np.log(2) / count + gammaln(0.5 + 1 / count) - gammaln(0.5))
    return np.prod(np.abs(projected) ** (2 / count), axis=1) / np.exp(log_mean)


def _binned(sites):
    cuts = pd.concat(sites).quantile(np.arange(1, BINS) / BINS).to_numpy()
    return [(site.to_numpy()[:, None] > cuts).sum(axis=1) for site in sites]


def _deviations(coded, a, b, given):
    """Return (observed − expected) / √expected for each stratum and cell, and the degrees of freedom."""
    cell = coded[:, [b, a, *given]] @ BINS ** np.arange(len(given) + 2)
    observed = np.bincount(cell, minlength=BINS ** (len(given) + 2)).reshape(-1, BINS, BINS)
    observed = observed[observed.any(axis=(1, 2))]
    first, second = observed.sum(axis=2), observed.sum(axis=1)
    expected = first[:, :, None] * second[:, None, :] / first.sum(axis=1)[:, None, None]
    freedom = ((first > 0).sum(axis=1) - 1) @ ((second > 0).sum(axis=1) - 1)
    return (observed - expected) / np.sqrt(np.where(expected > 0, expected, 1)), freedom


def _as_flags(graph):
    """causal-learn marks an edge's tail with −1."""
    return (graph.graph == -1) | ((graph.graph == 1) & (graph.graph.T == 1))


def _directed(graph, sites, generator):
    rank, names = generator.permutation(len(graph)), list(sites[0])
    return {(names[a], names[b]) for a, b in pdag.pairs(graph) if not graph[b, a] or rank[a] < rank[b]}
