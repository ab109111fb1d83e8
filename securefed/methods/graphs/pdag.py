"""Partially directed graphs as boolean matrices.

If only [a, b] is set, the graph has the edge a → b. If [b, a] is set too, it has the undirected edge a – b.
"""

import math
from collections.abc import Iterator, Sequence

import networkx as nx
import numpy as np

from securefed.array_types import Flags


def directed(graph: Flags) -> Flags:
    return graph & ~graph.T


def undirected(graph: Flags) -> Flags:
    return graph & graph.T


def adjacent(graph: Flags) -> Flags:
    return graph | graph.T


def members(flags: Flags) -> list[int]:
    """List the positions that are marked."""
    return [int(index) for index in np.flatnonzero(flags)]


def pairs(flags: Flags) -> list[tuple[int, int]]:
    """List the marked entries of a matrix, such as a graph's edges."""
    return [(int(a), int(b)) for a, b in np.argwhere(flags)]


def reachable(edges: Flags, start: int) -> Flags:
    """Mark `start`, and every node that can be reached from it along the edges."""
    seen = frontier = np.arange(len(edges)) == start
    while frontier.any():
        frontier = edges[frontier].any(axis=0) & ~seen
        seen = seen | frontier
    return np.asarray(seen)


def transitive(arrows: Flags) -> Flags:
    """Mark [a, b] if a directed path leads from a to b. A node on a cycle is marked on the diagonal."""
    while not np.array_equal(longer := arrows | _chain(arrows, arrows), arrows):
        arrows = longer
    return arrows


def between(graph: Flags, first: int, second: int) -> Flags:
    """Mark two nodes, and every node on some path from one to the other, whatever the edges' directions."""
    skeleton = nx.Graph(adjacent(graph))
    skeleton.add_edge(first, second)  # this closes each such path into a cycle
    block = next(block for block in nx.biconnected_components(skeleton) if {first, second} <= block)
    return np.isin(np.arange(len(graph)), list(block))


def unshielded_triples(skeleton: Flags) -> Iterator[tuple[int, int, int]]:
    """Yield each a – middle – b, with a < b, whose ends are not adjacent."""
    for middle, around in enumerate(skeleton):
        nodes = members(around)
        for a, b in pairs(np.triu(~skeleton[np.ix_(nodes, nodes)], 1)):
            yield nodes[a], middle, nodes[b]


def collider_edges(graph: Flags) -> Flags:
    """Mark the arrows a → c that meet an arrow from some b that is not adjacent to a."""
    arrows = directed(graph)
    return arrows & _chain(_apart(graph), arrows)


def close(graph: Flags) -> Flags:
    """Direct every edge whose direction follows from Meek's four rules.

    The graph must have at least one orientation with no cycle and no new collider.
    """
    apart = _apart(graph)
    while True:
        arrows, loose = directed(graph), undirected(graph)
        # Rule 1: c → a – b with c and b apart. Rule 2: a → c → b.
        implied = loose & (_chain(arrows.T, apart) | _chain(arrows, arrows))
        if not implied.any() and apart.any():
            for a, b in pairs(loose & _chain(loose | arrows.T, arrows)):
                parents = members(arrows[:, b] & ~apart[a])
                beside = [parent for parent in parents if loose[a, parent]]
                # Rule 3: a – c → b and a – d → b with c and d apart. Rule 4: a – c → d → b with c and b apart.
                implied[a, b] = apart[beside][:, beside].any() or arrows[loose[a] & apart[b]][:, parents].any()
        if not implied.any():
            return graph
        graph = graph & ~implied.T


def cpdag(dag: Flags, known: Flags | None = None) -> Flags:
    """Return the graph of the DAGs that are Markov equivalent to this one and share its `known` arrows."""
    kept = collider_edges(dag) if known is None else collider_edges(dag) | (dag & known)
    return close(adjacent(dag) & ~kept.T)


def orient(skeleton: Flags, before: Flags, rank: Sequence[int]) -> Flags:
    """Direct every edge so that the acyclic relation `before` holds, adding as few colliders as a greedy choice can.

    This is Dor and Tarsi's algorithm, except that it goes on when no sink is free of new colliders. Then the one
    with the fewest is taken, and of those the first in `rank`.
    """
    dag, apart, left = np.zeros_like(skeleton), _apart(skeleton), np.ones(len(skeleton), bool)
    for _ in rank:
        sinks = [node for node in rank if left[node] and not (before[node] & left).any()]
        fewest, sink = math.inf, sinks[0]
        for node in sinks:
            around = skeleton[node] & left
            if (colliders := apart[around & ~before[:, node]][:, around].sum()) < fewest:
                fewest, sink = colliders, node
            if not fewest:
                break
        left[sink] = False
        dag[:, sink] = skeleton[sink] & left
    return dag


def components(graph: Flags) -> Iterator[list[int]]:
    """Yield the sets of two or more nodes that undirected edges connect."""
    loose = undirected(graph)
    unseen = loose.sum(axis=0) > 0
    while unseen.any():
        component = reachable(loose, int(unseen.argmax()))
        unseen &= ~component
        yield members(component)


def find_cycle(arrows: Flags) -> list[int]:
    """Return the nodes of a directed cycle, or an empty list if there is no cycle."""
    graph = nx.DiGraph(arrows)
    return [] if nx.is_directed_acyclic_graph(graph) else [cause for cause, _ in nx.find_cycle(graph)]


def _apart(graph: Flags) -> Flags:
    """Mark the pairs of different nodes that no edge joins."""
    return ~adjacent(graph) & ~np.eye(len(graph), dtype=bool)


def _chain(first: Flags, second: Flags) -> Flags:
    """Mark [a, b] if some c has both first[a, c] and second[c, b]. Floats make the product fast."""
    return np.asarray(first.astype(np.float32) @ second.astype(np.float32) > 0)
