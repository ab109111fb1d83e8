"""Opens saved results."""

from typing import Any

import msgspec
import numpy as np

from securefed.analysis.result import VERSION
from securefed.errors import InputError
from securefed.federation.disclosure import Disclosure
from securefed.federation.documents import read_document
from securefed.files import PathLike, concerning, read_bytes
from securefed.methods.ece.result import COLUMNS, Conclusion, Edge, Effects, effects_frame
from securefed.methods.ishc.result import Discovery


class _Common(msgspec.Struct):
    method: str
    variables: list[str]
    rows: int
    warnings: list[str]
    notes: list[str]
    disclosure: Disclosure

    def common(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _Common.__struct_fields__}


class _WeightedEdge(msgspec.Struct, rename={"cause": "from", "effect": "to"}):
    cause: str
    effect: str
    weight: float
    std_error: float | None


class _Discovery(_Common, tag_field="kind", tag="discovery"):
    causal_order: list[str]
    edges: list[_WeightedEdge]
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


class _Effect(msgspec.Struct):
    treatment: str
    outcome: str
    effect: float | None
    std_error: float | None
    multiplicity: int
    adjustment_set: tuple[str, ...]
    ci_low: float | None
    ci_high: float | None


class _Graph(msgspec.Struct):
    directed: list[Edge]
    undirected: list[Edge]


class _Effects(_Common, tag_field="kind", tag="effects"):
    estimator: str
    confidence: float
    graph: _Graph
    effects: list[_Effect]
    conclusions: list[Conclusion]

    def result(self) -> Effects:
        return Effects(
            **self.common(),
            estimator=self.estimator,
            confidence=self.confidence,
            directed=self.graph.directed,
            undirected=self.graph.undirected,
            effects=effects_frame([[getattr(row, column) for column in COLUMNS] for row in self.effects]),
            conclusions=self.conclusions,
        )


def load_result(path: PathLike) -> Discovery | Effects:
    """Open a JSON file that `save`, `--out` or `--json` wrote."""
    with concerning(path):
        stored: _Discovery | _Effects = read_document("result", VERSION, read_bytes(path), _Discovery | _Effects)  # type: ignore[arg-type]
        try:
            return stored.result()
        except ValueError as error:
            raise InputError(f"the result file is damaged: {error}") from None
