"""The result of causal discovery."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import networkx as nx
import numpy as np
import pandas as pd

from securefed.analysis.arrays import Matrix
from securefed.analysis.result import Result, StoredResult, finite
from securefed.analysis.sections import Edge, GraphSection


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Discovery(Result):
    """A causal graph. Matrices are indexed [effect, cause] in the order of `variables`, as in lingam."""

    kind = "discovery"

    causal_order: list[str]
    adjacency_matrix: Matrix
    """Direct effects [effect, cause]: the paper's B."""
    std_errors: Matrix
    """The standard errors of the direct effects, given the graph."""
    mixing_matrix: Matrix
    """Total effects [effect, cause]: the paper's mixing matrix A. For "ishc" and "hc", from before pruning."""

    @property
    def edges(self) -> pd.DataFrame:
        """One row per edge, in causal order: from, to, weight, std_error."""
        order, names = self._order, self.variables
        rows = [
            (names[cause], names[effect], self.adjacency_matrix[effect, cause], self.std_errors[effect, cause])
            for cause in order
            for effect in order
            if self.adjacency_matrix[effect, cause]
        ]
        return pd.DataFrame(rows, columns=["from", "to", "weight", "std_error"])

    @property
    def total_effects(self) -> pd.DataFrame:
        """The effect of each column on each row, through all paths of the graph."""
        index = pd.Index(self.variables)
        return pd.DataFrame(
            total_effects(self.adjacency_matrix, self._order), index.rename("effect"), index.rename("cause")
        )

    @property
    def title(self) -> str:
        return "Causal graph"

    @property
    def subtitle(self) -> str:
        return f"{super().subtitle}; method {self.method}"

    def to_frame(self) -> pd.DataFrame:
        return self.edges

    def to_networkx(self) -> nx.DiGraph:
        """Return the graph, with `weight` and `std_error` on each edge."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.variables)
        for cause, effect, weight, std_error in self.edges.itertuples(index=False):
            graph.add_edge(cause, effect, weight=weight, std_error=std_error)
        return graph

    def __repr__(self) -> str:
        return f"<Discovery by {self.method}: {len(self.variables)} variables, {len(self.edges)} edges>"

    @property
    def _order(self) -> list[int]:
        return [self.variables.index(name) for name in self.causal_order]

    def _weighted_edges(self) -> list[_StoredEdge]:
        rows = self.edges.itertuples(index=False)
        return [_StoredEdge(cause, effect, weight, finite(error)) for cause, effect, weight, error in rows]

    def _fits_version_1(self) -> bool:
        return True

    def _own_sections(self) -> tuple[GraphSection]:
        edges = [Edge(edge.cause, edge.effect, True, edge.weight, edge.std_error) for edge in self._weighted_edges()]
        return (GraphSection(self.variables, edges, self.causal_order),)

    def _stored(self, **common: Any) -> StoredDiscovery:
        return StoredDiscovery(self.causal_order, self._weighted_edges(), self.mixing_matrix.tolist(), **common)


class _StoredEdge(msgspec.Struct, rename={"cause": "from", "effect": "to"}):
    cause: str
    effect: str
    weight: float
    std_error: float | None


class StoredDiscovery(StoredResult, tag=Discovery.kind):
    causal_order: list[str]
    edges: list[_StoredEdge]
    mixing_matrix: list[list[float]]

    def result(self) -> Discovery:
        size, place = len(self.variables), self.variables.index
        if sorted(self.causal_order) != sorted(self.variables):
            raise ValueError("the causal order does not list the variables")
        weights, std_errors = np.zeros((2, size, size))
        for edge in self.edges:
            cell = place(edge.effect), place(edge.cause)
            weights[cell], std_errors[cell] = edge.weight, np.nan if edge.std_error is None else edge.std_error
        mixing = np.reshape(self.mixing_matrix, (size, size))
        return Discovery(
            **self.common(),
            causal_order=self.causal_order,
            adjacency_matrix=weights,
            std_errors=std_errors,
            mixing_matrix=mixing,
        )


def total_effects(weights: Matrix, order: Sequence[int]) -> Matrix:
    """Return (I − B)⁻¹ by forward substitution, so that it is exactly 0 where there is no path."""
    total = np.eye(len(weights))
    for effect in order:
        total[effect] += weights[effect] @ total
    return total
