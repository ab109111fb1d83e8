"""Brings whatever the user gives as `graph=` into one form."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx
import pandas as pd

from securefed.errors import InputError
from securefed.files import concerning, read_bytes
from securefed.methods.describe.result import StoredBaseline
from securefed.methods.ece.result import Effects, StoredEffects
from securefed.methods.ishc.result import StoredDiscovery
from securefed.methods.survival.result import StoredSurvival
from securefed.names import listed
from securefed.results import graph_files
from securefed.results.result import Result, StoredResult, load_as
from securefed.results.sections import GraphSection
from securefed.tables import edge_lists
from securefed.tables.edge_lists import ListedEdge
from securefed.tables.reader import is_path

_MOST_BYTES = 1 << 24
_PICTURES = (".png", ".svg", ".html")
_RESULTS = StoredResult | StoredDiscovery | StoredEffects | StoredBaseline | StoredSurvival


@dataclass(frozen=True, eq=False)
class GivenGraph:
    """A graph as it was listed. An undirected edge of a CPDAG is listed in both directions."""

    nodes: list[str]
    edges: list[ListedEdge]
    result: Result | None = None
    """The earlier result that has this graph, if the user gave one."""

    @property
    def is_learned(self) -> bool:
        """Whether the graph was found from data, so that a missing path does not rule an effect out."""
        return self.result is not None or any(edge.direction in edge_lists.DISCOVERED for edge in self.edges)

    @property
    def unsettled(self) -> list[ListedEdge]:
        """The edges that are marked as pointing either way."""
        return [edge for edge in self.edges if edge.direction in edge_lists.UNSETTLED]

    @property
    def held_fixed(self) -> list[str]:
        """The categories that the earlier analysis held fixed."""
        return self.result.details.held_fixed if isinstance(self.result, Effects) else []


def read_graph(graph: Any) -> GivenGraph:
    """Read a result, a networkx graph, a DataFrame or a list of edges, or the path of a saved graph."""
    if isinstance(graph, Result):
        return _of_result(graph)
    if isinstance(graph, nx.Graph):
        return _of_networkx(graph)
    if is_path(graph):
        return _of_file(Path(graph))
    if isinstance(graph, pd.DataFrame):
        with concerning("the graph"):
            return _of_edges(edge_lists.edges_of_frame(graph))
    edges = [tuple(listed(edge)) for edge in listed(graph)]
    if hasattr(graph, "shape") or any(len(edge) != 2 for edge in edges):
        raise InputError(
            "graph must be a networkx DiGraph, a list of (cause, effect) pairs, a DataFrame of edges, a result, or the "
            "path of a saved graph"
        )
    return _of_edges(ListedEdge(str(cause), str(effect)) for cause, effect in edges)


def _of_file(path: Path) -> GivenGraph:
    ending = path.suffix.lower()
    if ending == ".json":
        return _of_result(load_as(path, _RESULTS))
    with concerning(path):
        if ending in _PICTURES:
            raise InputError(
                "a picture or a page cannot be read as a graph; save the result as .json, .csv, .graphml or .dot"
            )
        data = read_bytes(path, _MOST_BYTES)
        if ending == ".graphml":
            return _of_networkx(graph_files.read_graphml(data))
        if ending == ".dot":
            return _of_networkx(graph_files.read_dot(data))
        return _of_edges(edge_lists.read_edges(data))


def _of_result(result: Result) -> GivenGraph:
    graphs = [section for section in result.sections if isinstance(section, GraphSection)]
    if not graphs:
        raise InputError("the result that is given as the graph has no graph; give a result of discovery or of effects")
    edges = [ListedEdge(edge.source, edge.target, edge.direction or "") for edge in graphs[0].arcs]
    return GivenGraph(graphs[0].nodes, edges, result)


def _of_networkx(graph: nx.Graph) -> GivenGraph:
    edges = []
    for cause, effect, attributes in graph.to_directed().edges(data=True):
        with concerning(f"the edge from {cause!r} to {effect!r}"):
            edges.append(ListedEdge(str(cause), str(effect), edge_lists.direction_of(attributes)))
    return GivenGraph(list(map(str, graph)), edges)


def _of_edges(listed_edges: Iterable[ListedEdge]) -> GivenGraph:
    edges = list(listed_edges)
    return GivenGraph(list(dict.fromkeys(node for edge in edges for node in (edge.cause, edge.effect))), edges)
