"""The result of causal discovery."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import networkx as nx
import numpy as np
import pandas as pd

from securefed.array_types import Matrix
from securefed.results.result import Result, StoredResult, finite
from securefed.results.sections import Direction, Edge, EffectCurve, FitCheck, GraphSection


class Judgement(NamedTuple):
    """What an edge's direction rests on and, if the data gave it, the probability that it is right."""

    direction: Direction
    certainty: float | None = None


Judgements = Mapping[tuple[str, str], Judgement]
"""By the names of each edge's cause and effect."""


class Stage(msgspec.Struct, frozen=True):
    """One stage of `method="auto"`, and what became of it."""

    method: str
    outcome: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Discovery(Result):
    """A causal graph. Matrices are indexed [effect, cause] in the order of `variables`, as in lingam."""

    kind = "discovery"

    causal_order: list[str]
    adjacency_matrix: Matrix
    """Direct effects [effect, cause]: the paper's B. A curved edge, or one from a category, has NaN."""
    std_errors: Matrix
    """The standard errors of the direct effects, given the graph."""
    mixing_matrix: Matrix
    """Total effects [effect, cause]: the paper's mixing matrix A. "ishc" and "hc" give it before pruning."""
    fit: FitCheck = field(default_factory=FitCheck)
    """Whether the model holds: `passed`, and the `pairs` for which it does not."""
    errors: str = ""
    """Whether the standard errors are "robust", "classical" or the paper's "jackknife"."""
    trimmed: int | None = None
    """How many outlying rows the sites set aside, if they were asked to."""
    unplaced: list[str] = field(default_factory=list)
    """The columns whose place in `causal_order` means nothing: discrete columns with "open" edges and, under
    differential privacy, columns that vary no more than the noise."""
    stages: list[Stage] = field(default_factory=list)
    """The stages that `method="auto"` came to, in order. `method` names the stage whose graph this is."""
    _judgements: Judgements = field(default_factory=dict)
    _curves: Sequence[EffectCurve] = ()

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
    def directions(self) -> pd.DataFrame:
        """The rows of `edges`, and what each `direction` rests on, with its `certainty` if the data gave it."""
        edges = self.edges
        judged = [
            self._judgements.get(edge, Judgement("unchecked")) for edge in zip(edges["from"], edges["to"], strict=True)
        ]
        return edges.join(pd.DataFrame(judged, columns=Judgement._fields).astype({"certainty": float}))

    @property
    def curves(self) -> pd.DataFrame:
        """The points of each curved edge: the `change` in the effect, from the cause's `reference` to its `value`."""
        rows = [
            (curve.cause, curve.effect, curve.reference, *point)
            for curve in self._curves
            for point in zip(curve.values, curve.changes, curve.std_errors, strict=True)
        ]
        return pd.DataFrame(rows, columns=["from", "to", "reference", "value", "change", "std_error"])

    @property
    def total_effects(self) -> pd.DataFrame:
        """The total effect of each variable (a column of the frame) on each other (a row), through all paths."""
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
        """Return the graph, with the columns of `directions` on each edge. An "open" edge could as well be reversed."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.variables)
        for row in self.directions.to_dict("records"):
            graph.add_edge(row.pop("from"), row.pop("to"), **row)
        return graph

    def __repr__(self) -> str:
        return f"<Discovery by {self.method}: {len(self.variables)} variables, {len(self.edges)} edges>"

    @property
    def _order(self) -> list[int]:
        return [self.variables.index(name) for name in self.causal_order]

    def _weighted_edges(self) -> list[_StoredEdge]:
        rows = self.edges.itertuples(index=False)
        return [
            _StoredEdge(cause, effect, finite(weight), finite(error), *self._judgements.get((cause, effect), ()))
            for cause, effect, weight, error in rows
        ]

    def _own_sections(self) -> tuple[GraphSection, FitCheck]:
        edges = [
            Edge(e.cause, e.effect, e.direction != "open", e.weight, e.std_error, None, e.direction, e.certainty)
            for e in self._weighted_edges()
        ]
        graph = GraphSection(
            self.variables, edges, self.causal_order, [], self.fit.pairs, self.errors, self.unplaced, list(self._curves)
        )
        return graph, self.fit

    def _stored(self, **common: Any) -> StoredDiscovery:
        mixing = [[*map(finite, row)] for row in self.mixing_matrix.tolist()]
        return StoredDiscovery(
            self.causal_order,
            self._weighted_edges(),
            mixing,
            self.fit,
            self.errors,
            self.trimmed,
            (*self.unplaced,),
            (*self.stages,),
            (*self._curves,),
            **common,
        )


class _StoredEdge(msgspec.Struct, rename={"cause": "from", "effect": "to"}, omit_defaults=True):
    cause: str
    effect: str
    weight: float | None
    std_error: float | None
    direction: Direction | None = None
    certainty: float | None = None


class StoredDiscovery(StoredResult, tag=Discovery.kind):
    causal_order: list[str]
    edges: list[_StoredEdge]
    mixing_matrix: list[list[float | None]]
    fit: FitCheck = msgspec.field(default_factory=FitCheck)
    errors: str = ""
    trimmed: int | None = None
    unplaced: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()
    curves: tuple[EffectCurve, ...] = ()

    def to_result(self) -> Discovery:
        size, place = len(self.variables), self.variables.index
        if sorted(self.causal_order) != sorted(self.variables):
            raise ValueError("its causal order must list each of its variables once; save the result again")
        weights, std_errors = np.zeros((2, size, size))
        for edge in self.edges:
            cell = place(edge.effect), place(edge.cause)
            weights[cell], std_errors[cell] = np.array([edge.weight, edge.std_error], float)
        mixing = np.reshape(np.array(self.mixing_matrix, float), (size, size))
        return Discovery(
            **self.common_fields(),
            causal_order=self.causal_order,
            adjacency_matrix=weights,
            std_errors=std_errors,
            mixing_matrix=mixing,
            fit=self.fit,
            errors=self.errors,
            trimmed=self.trimmed,
            unplaced=list(self.unplaced),
            stages=list(self.stages),
            _curves=self.curves,
            _judgements={(e.cause, e.effect): Judgement(e.direction, e.certainty) for e in self.edges if e.direction},
        )


def total_effects(weights: Matrix, order: Sequence[int]) -> Matrix:
    """Return (I − B)⁻¹ by forward substitution, so that it is exactly 0 where there is no path."""
    total = np.eye(len(weights))
    for effect in order:
        causes = weights[effect] != 0
        # NaN × 0 is NaN, so skip the zeros. A NaN then spreads only to the paths through its own edge.
        total[effect] += np.where(total[causes] != 0, weights[effect, causes, None] * total[causes], 0).sum(axis=0)
    return total
