"""The result of causal discovery."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from securefed.analysis.arrays import Matrix
from securefed.analysis.result import Result, json_number


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Discovery(Result):
    """A causal graph. Matrices are indexed [effect, cause] in the order of `variables`, as in lingam."""

    kind = "discovery"

    causal_order: list[str]
    adjacency_matrix: Matrix
    """B: the direct effects."""
    std_errors: Matrix
    """Of the direct effects, given the graph."""
    mixing_matrix: Matrix
    """A. For "ishc" and "hc" it is the paper's, from before edges were pruned."""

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

    def _findings(self) -> dict[str, Any]:
        return {
            "causal_order": list(self.causal_order),
            "edges": [edge | {"std_error": json_number(edge["std_error"])} for edge in self.edges.to_dict("records")],
            "mixing_matrix": self.mixing_matrix.tolist(),
        }


def total_effects(weights: Matrix, order: Sequence[int]) -> Matrix:
    """Return (I − B)⁻¹ by forward substitution, so that it is exactly 0 where there is no path."""
    total = np.eye(len(weights))
    for effect in order:
        total[effect] += weights[effect] @ total
    return total
