"""The result of effect estimation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import networkx as nx
import pandas as pd

from securefed.analysis.result import Result, json_number

COLUMNS = ["treatment", "outcome", "effect", "std_error", "multiplicity", "adjustment_set", "ci_low", "ci_high"]
NUMBERS = ["effect", "std_error", "ci_low", "ci_high"]

Edge = tuple[str, str]


@dataclass(frozen=True)
class Conclusion:
    """What is known of one effect, as facts and in plain words."""

    treatment: str
    outcome: str
    identified: bool
    undirected_edges: tuple[Edge, ...]
    """Those that keep it from being identified."""
    text: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Effects(Result):
    """Total causal effects. Standard errors and intervals are conditional on the graph being right."""

    kind = "effects"

    estimator: str
    confidence: float
    directed: list[Edge]
    undirected: list[Edge]
    effects: pd.DataFrame
    """One row for each value that the graph allows. A row with a standard error of 0 is a 0 that the graph implies."""
    conclusions: list[Conclusion]

    def to_networkx(self) -> nx.DiGraph:
        """Return the graph, with undirected edges in both directions."""
        graph = nx.DiGraph()
        graph.add_nodes_from(self.variables)
        graph.add_edges_from([*self.directed, *self.undirected, *((b, a) for a, b in self.undirected)])
        return graph

    def __repr__(self) -> str:
        return f"<Effects by {self.method}: {len(self.conclusions)} pairs, {len(self.effects)} possible effects>"

    def _findings(self) -> dict[str, Any]:
        return {
            "estimator": self.estimator,
            "confidence": self.confidence,
            "graph": {"directed": [*map(list, self.directed)], "undirected": [*map(list, self.undirected)]},
            "effects": [
                row | {name: json_number(row[name]) for name in NUMBERS} | {"adjustment_set": [*row["adjustment_set"]]}
                for row in self.effects.to_dict("records")
            ],
            "conclusions": [
                vars(conclusion) | {"undirected_edges": [*map(list, conclusion.undirected_edges)]}
                for conclusion in self.conclusions
            ],
        }


def effects_frame(rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object).astype(dict.fromkeys(NUMBERS, float))
    # Counts of DAGs stay Python integers where their total could overflow 64 bits.
    return frame.astype({"multiplicity": "int64"}) if sum(frame["multiplicity"]) < 2**63 else frame


def conclude(
    treatment: str, outcome: str, effects: Sequence[float], neighbours: Sequence[str], basis: str
) -> Conclusion:
    subject = f"The effect of {treatment} on {outcome}"
    estimated = sorted(effect for effect in effects if json_number(effect) is not None)
    span = " to ".join(dict.fromkeys(f"{effect:.4g}" for effect in estimated[:1] + estimated[-1:]))
    if len(estimated) < len(effects):
        text = f"{subject} could not be estimated in full: too few sites could fit it."
    elif neighbours:
        edges = ", ".join(f"{treatment} – {neighbour}" for neighbour in neighbours)
        text = f"{subject} is only bounded, not identified: {span}, since the direction of {edges} is open."
    elif not any(effects):
        text = f"{subject} is identified as 0: the graph has no causal path between them in that direction."
    else:
        text = f"{subject} is identified, given {basis}: {span}."
    return Conclusion(treatment, outcome, not neighbours, tuple((treatment, other) for other in neighbours), text)
