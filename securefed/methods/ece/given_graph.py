"""Checks a graph that the user already knows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from securefed.array_types import Flags
from securefed.errors import InputError, quoted
from securefed.files import concerning
from securefed.methods.graphs import pdag
from securefed.methods.graphs.knowledge import Constraints
from securefed.names import find, listed
from securefed.results.result import Result
from securefed.tables.edge_lists import read_edges
from securefed.tables.reader import is_path


def as_digraph(graph: Any) -> nx.DiGraph:
    """Take a networkx graph, an earlier result, pairs of names, or the path of an edge list."""
    if isinstance(graph, Result):
        return graph.to_networkx()
    if isinstance(graph, nx.Graph):
        return nx.DiGraph(graph)
    if is_path(graph):
        with concerning(str(graph)):
            return nx.DiGraph(read_edges(Path(graph)))
    edges = [tuple(listed(edge)) for edge in listed(graph)]
    if hasattr(graph, "shape") or any(len(edge) != 2 for edge in edges):
        raise InputError("graph must be a networkx DiGraph, a list of (cause, effect) pairs, or an edge list's path")
    return nx.DiGraph(edges)


def as_matrix(given: nx.DiGraph, variables: Sequence[str], constraints: Constraints) -> Flags:
    """Return the graph with every direction that it and the knowledge imply."""
    graph = np.zeros((len(variables), len(variables)), bool)
    with concerning("the graph"):
        position = {node: find(node, variables) for node in given}
    for cause, effect in given.edges:
        graph[position[cause], position[effect]] = True
    skeleton = pdag.adjacent(graph)
    _check_acyclic(pdag.directed(graph) | np.diag(graph.diagonal()), variables, "the graph has a cycle")

    original, graph = graph, graph & ~constraints.forbidden
    for a, b in pdag.pairs((skeleton & ~pdag.adjacent(graph) & original) | (constraints.required & ~graph)):
        raise InputError(
            f"the graph contradicts the background knowledge on {variables[a]!r} → {variables[b]!r}; change one of them"
        )
    before = pdag.directed(graph) | constraints.precedes
    _check_acyclic(before, variables, "the graph contradicts the background knowledge, with which it has a cycle")
    added = pdag.collider_edges(pdag.orient(skeleton, before, range(len(graph)))) & pdag.undirected(graph)
    if added.any():
        raise InputError(
            "the graph is no DAG or CPDAG: its undirected edges at "
            f"{quoted(variables[node] for node in pdag.members(pdag.adjacent(added).sum(axis=0) > 0))} cannot be "
            "directed without a cycle or a new collider; direct them yourself"
        )
    return pdag.close(graph)


def _check_acyclic(arrows: Flags, variables: Sequence[str], problem: str) -> None:
    if cycle := pdag.find_cycle(arrows):
        raise InputError(
            f"{problem}: {' → '.join(repr(variables[node]) for node in [*cycle, cycle[0]])}; remove an edge"
        )
