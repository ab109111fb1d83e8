"""Places a graph in layers, causes above effects, with long edges routed between the nodes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

from securefed.results.sections import Edge

Point = tuple[float, float]

_LAYER_HEIGHT, _GAP, _BEND_WIDTH, _ROW_WIDTH = 58, 9, 2, 700


@dataclass(frozen=True)
class Arrangement:
    """Where a graph's nodes and edges are drawn, in typographic points, with y growing downwards."""

    nodes: dict[str, Point]
    routes: list[list[Point]]
    """The points that each edge passes through, from its upper to its lower end."""


def arrange(widths: Mapping[str, float], edges: Sequence[Edge]) -> Arrangement:
    """Lay out nodes of these widths, in the manner of Sugiyama: an edge gets a bend in each layer that it crosses."""
    level = _levels([name for name in widths if any(name in (e.source, e.target) for e in edges)], edges)
    chains: list[list[Hashable]] = []
    for number, edge in enumerate(edges):
        upper, lower = sorted((edge.source, edge.target), key=level.__getitem__)
        bends = {(number, depth): depth for depth in range(level[upper] + 1, level[lower])}
        level.update(bends)
        chains.append([upper, *bends, lower])
    links = nx.Graph([pair for chain in chains for pair in pairwise(chain)])
    layers = [[node for node in level if level[node] == depth] for depth in range(max(level.values(), default=-1) + 1)]
    width = dict.fromkeys(level, _BEND_WIDTH) | dict(widths.items())
    x = {node: 40.0 * (place - len(layer) / 2) for layer in layers for place, node in enumerate(layer)}
    for sweep in range(40):
        side = 1 if sweep % 2 else -1
        for layer in layers[::-side]:
            # Early sweeps follow the neighbours in one adjacent layer, which removes crossings.
            # Later sweeps follow both adjacent layers, which straightens the edges.
            near = {
                node: [other for other in links[node] if sweep >= 24 or level[other] == level[node] + side]
                for node in layer
            }
            wanted = {node: float(np.mean([x[other] for other in near[node] or [node]])) for node in layer}
            layer.sort(key=wanted.__getitem__)
            x.update(
                zip(layer, _spread([wanted[node] for node in layer], [width[node] for node in layer]), strict=True)
            )
    places = {node: (x[node], float(_LAYER_HEIGHT * level[node])) for node in level}
    places |= _shelve(
        {name: size for name, size in widths.items() if name not in level}, min(x.values(), default=0), len(layers)
    )
    return Arrangement({name: places[name] for name in widths}, [[places[node] for node in chain] for chain in chains])


def _levels(names: list[str], edges: Sequence[Edge]) -> dict[Hashable, int]:
    """Return each node's layer, counted from the top."""
    graph = nx.DiGraph([(edge.source, edge.target) for edge in edges if edge.is_directed])
    graph.add_nodes_from(names)
    order = list(nx.topological_sort(graph))
    graph.add_edges_from(sorted((edge.source, edge.target), key=order.index) for edge in edges if not edge.is_directed)
    level = {node: depth for depth, layer in enumerate(nx.topological_generations(graph)) for node in layer}
    for node in reversed(order):
        # Moving a node down towards its children shortens more edges than it lengthens.
        if graph.out_degree(node) > graph.in_degree(node):
            level[node] = min(level[child] for child in graph[node]) - 1
    return level


def _spread(wanted: list[float], widths: list[float]) -> list[float]:
    """Place a layer's nodes as near to their wanted positions as they can be without overlapping or changing order."""
    offsets = np.cumsum(np.add(widths, _GAP)) - np.divide(widths, 2)
    return list(isotonic_regression(wanted - offsets).x + offsets)


def _shelve(widths: Mapping[str, float], left: float, depth: int) -> dict[Hashable, Point]:
    """Put the variables without edges in rows below the rest."""
    places: dict[Hashable, Point] = {}
    used, y = 0.0, float(_LAYER_HEIGHT * depth)
    for name, width in widths.items():
        if used and used + width > _ROW_WIDTH:
            used, y = 0, y + _LAYER_HEIGHT / 2
        places[name] = left + used + width / 2, y
        used += width + _GAP
    return places
