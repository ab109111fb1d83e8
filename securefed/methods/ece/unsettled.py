"""Lists the adjustment sets of a graph whose undirected edges may point either way, as long as they close no cycle.

`adjustment.py` reads an undirected edge as a CPDAG does, in which a – c – b rules out the collider a → c ← b. That is
wrong for an edge whose direction discovery could not settle, since the discovered DAG may be just that collider.

Nor does such a collider stay directed because a and b are independent. Discovery chooses the edges after the order, so
a wrong order can add false edges, and with them false colliders. And where the model does not fit, its tests of
independence do not hold either.

The DAGs are too many to list. But in each of them the treatment's parents are a valid adjustment set, so it is enough
to list the possible sets of parents.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from securefed.array_types import Flags
from securefed.methods.ece.adjustment import (
    MAX_PARENT_SETS,
    Adjustment,
    Possibilities,
    check_count,
    too_many_parent_sets,
)
from securefed.methods.graphs import pdag


def possibilities(
    graph: Flags, pairs: Sequence[tuple[int, int]], precedes: Flags, names: Sequence[str]
) -> list[Possibilities]:
    """Work out the possible adjustment sets for each pair. Only the nodes on paths between the two can matter."""
    between = [pdag.between(graph, *pair) for pair in pairs]
    choices = 0
    for (treatment, _), matters in zip(pairs, between, strict=True):
        parent_sets = 2 ** len(_siblings(graph, treatment, matters))
        if parent_sets > MAX_PARENT_SETS:
            raise too_many_parent_sets(names[treatment])
        choices += parent_sets
    check_count(choices)
    return [_for_pair(graph, *pair, matters, precedes) for pair, matters in zip(pairs, between, strict=True)]


def _siblings(graph: Flags, treatment: int, between: Flags) -> list[int]:
    return pdag.members(pdag.undirected(graph)[treatment] & between)


def _for_pair(graph: Flags, treatment: int, outcome: int, between: Flags, precedes: Flags) -> Possibilities:
    siblings = _siblings(graph, treatment, between)
    counted: Counter[Adjustment] = Counter()
    for oriented in _orientations(graph, treatment, siblings, precedes):
        counted.update(_adjustments(oriented, treatment, outcome, between))
    if len(counted) == 1:
        return Possibilities(treatment, outcome, dict(counted))
    loose = pdag.undirected(graph) & np.outer(between, between)
    elsewhere = tuple(edge for edge in pdag.pairs(np.triu(loose)) if treatment not in edge)
    return Possibilities(treatment, outcome, dict(counted), tuple(siblings), elsewhere)


def _orientations(graph: Flags, treatment: int, siblings: list[int], precedes: Flags) -> Iterator[Flags]:
    """Yield the graph for each way of making some siblings the treatment's parents, and the others its children."""
    for size in range(len(siblings) + 1):
        for parents in combinations(siblings, size):
            oriented = graph.copy()
            for sibling in siblings:
                oriented[(treatment, sibling) if sibling in parents else (sibling, treatment)] = False
            before = pdag.transitive(pdag.directed(oriented) | precedes)
            if not before.diagonal().any():
                yield oriented & ~before.T


def _adjustments(graph: Flags, treatment: int, outcome: int, between: Flags) -> list[Adjustment]:
    """Return sets that give every possible effect, once the treatment's edges to the nodes `between` are directed."""
    arrows = pdag.directed(graph)
    # A causal path can use an undirected edge, but it cannot pass through an ancestor of the treatment.
    onward = graph & between & ~pdag.reachable(arrows.T, treatment)
    below = pdag.reachable(onward, treatment)
    if not below[outcome]:
        return [None]
    on_paths = below & pdag.reachable(onward.T, outcome)
    on_paths[treatment] = False
    if not pdag.undirected(graph)[np.ix_(on_paths, between)].any():
        # The causal paths are the same in every DAG, so the optimal set is valid in all of them.
        return [tuple(pdag.members(arrows[:, on_paths].any(axis=1) & ~below))]
    parents = tuple(pdag.members(arrows[:, treatment] & between))
    has_certain_path = pdag.reachable(arrows, treatment)[outcome]
    return [parents] if has_certain_path else [parents, None]
