"""Counts the DAGs that a partially directed graph stands for, without listing them."""

import math
from functools import lru_cache
from itertools import pairwise

import networkx as nx
import numpy as np

from securefed.array_types import Flags
from securefed.methods.graphs import pdag
from securefed.methods.graphs.order_search import TooDenseError
from securefed.option_text import option

MAX_CONSTRAINED_PART = 14


def count_dags(graph: Flags) -> int:
    """Count the DAGs, given a graph that is closed under Meek's rules.

    In such a graph each connected undirected part can be oriented independently, so the parts' counts multiply.
    """
    return math.prod(_count_part(graph[np.ix_(part, part)].tobytes()) for part in pdag.components(graph))


@lru_cache(maxsize=1 << 16)
def _count_part(packed: bytes) -> int:
    size = math.isqrt(len(packed))
    graph = np.frombuffer(packed, bool).reshape(size, size)
    return _pick_roots(graph) if pdag.directed(graph).any() else _pick_cliques(graph)


def _pick_cliques(graph: Flags) -> int:
    """Clique-Picking (Wienöbst, Bannach and Liśkiewicz): count each DAG at one clique with which it can start."""
    cliques = [frozenset(clique) for clique in nx.find_cliques(nx.Graph(graph))]
    overlaps = nx.Graph()
    overlaps.add_nodes_from(cliques)
    overlaps.add_weighted_edges_from((a, b, len(a & b)) for a in cliques for b in cliques if a != b and a & b)
    total = 0
    for clique, path in nx.shortest_path(nx.maximum_spanning_tree(overlaps), cliques[0]).items():
        # An order of the clique that starts with one of these separators was counted nearer the root.
        separators = sorted({len(a & b) for a, b in pairwise(path) if a & b <= clique})
        total += _orders_avoiding(len(clique), separators) * count_dags(_starting_with(graph, list(clique)))
    return total


def _orders_avoiding(size: int, prefixes: list[int]) -> int:
    """Count the orders of a set that start with none of a chain of subsets, given by their rising sizes."""
    counts: list[int] = []
    for length in [*prefixes, size]:
        shorter = zip(prefixes, counts, strict=False)
        counts.append(math.factorial(length) - sum(math.factorial(length - prefix) * ways for prefix, ways in shorter))
    return counts[-1]


def _pick_roots(graph: Flags) -> int:
    """Count the DAGs that start with each variable in turn.

    This is slow, but no polynomial method is known for a part that has arrows from background knowledge.
    """
    may_have_large_clique = pdag.adjacent(graph).sum(axis=0).max() >= MAX_CONSTRAINED_PART
    if may_have_large_clique and max(map(len, nx.find_cliques(nx.Graph(graph)))) > MAX_CONSTRAINED_PART:
        raise TooDenseError(
            f"the graph is too dense to count its DAGs: knowledge orients part of a clique of more than the limit of "
            f"{MAX_CONSTRAINED_PART} variables; use " + option("estimator", "local") + ", which gives the same values"
        )
    arrows = pdag.directed(graph)
    roots = [node for node in range(len(graph)) if not arrows[:, node].any()]
    return sum(count_dags(_starting_with(graph, [root])) for root in roots if _can_start(graph, root))


def _can_start(graph: Flags, root: int) -> bool:
    """Say whether a DAG can start with this variable, without reversing an arrow that the graph already has."""
    return not (pdag.directed(_starting_with(pdag.adjacent(graph), [root])) & pdag.directed(graph).T).any()


def _starting_with(graph: Flags, first: list[int]) -> Flags:
    """Direct the edges that follow if the causal order begins with these variables."""
    position = np.full(len(graph), len(first))
    position[first] = range(len(first))
    return pdag.close(graph & np.less_equal.outer(position, position))
