"""The result of effect estimation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import pandas as pd

from securefed.analysis import sections
from securefed.analysis.result import Result, StoredResult, finite
from securefed.analysis.sections import Estimate, EstimatesSection, GraphSection

COLUMNS = list(Estimate.__struct_fields__)
NUMBERS = ["effect", "std_error", "ci_low", "ci_high"]

Edge = tuple[str, str]


@dataclass(frozen=True)
class Conclusion:
    """What is known of one effect, as facts and in plain words."""

    treatment: str
    outcome: str
    identified: bool
    undirected_edges: tuple[Edge, ...]
    """The treatment's undirected edges, which keep the effect from being identified."""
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

    @property
    def title(self) -> str:
        return "Causal effects"

    @property
    def subtitle(self) -> str:
        return f"{super().subtitle}; method {self.method}, {self.estimator} estimator"

    def to_frame(self) -> pd.DataFrame:
        return self.effects

    def __repr__(self) -> str:
        return f"<Effects by {self.method}: {len(self.conclusions)} pairs, {len(self.effects)} possible effects>"

    def _own_sections(self) -> tuple[GraphSection, EstimatesSection]:
        edges = [sections.Edge(*edge) for edge in self.directed] + [
            sections.Edge(*edge, False) for edge in self.undirected
        ]
        asked = {name for conclusion in self.conclusions for name in (conclusion.treatment, conclusion.outcome)}
        counted, texts = "DAGs" if self.estimator == "global" else "parent sets", [one.text for one in self.conclusions]
        return (
            GraphSection(self.variables, edges, marked=sorted(asked)),
            EstimatesSection(self._estimates(), self.confidence, counted, texts),
        )

    def _estimates(self) -> list[Estimate]:
        rows = self.effects[COLUMNS].to_dict("records")
        return [Estimate(**row | {name: finite(row[name]) for name in NUMBERS}) for row in rows]

    def _stored(self, **common: Any) -> StoredEffects:
        graph = _StoredGraph(self.directed, self.undirected)
        return StoredEffects(self.estimator, self.confidence, graph, self._estimates(), self.conclusions, **common)


class _StoredGraph(msgspec.Struct):
    directed: list[Edge]
    undirected: list[Edge]


class StoredEffects(StoredResult, tag=Effects.kind):
    estimator: str
    confidence: float
    graph: _StoredGraph
    effects: list[Estimate]
    conclusions: list[Conclusion]

    def result(self) -> Effects:
        return Effects(
            **self.common(),
            estimator=self.estimator,
            confidence=self.confidence,
            directed=self.graph.directed,
            undirected=self.graph.undirected,
            effects=effects_frame([msgspec.structs.astuple(row) for row in self.effects]),
            conclusions=self.conclusions,
        )


def effects_frame(rows: Sequence[Sequence[Any]]) -> pd.DataFrame:
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object).astype(dict.fromkeys(NUMBERS, float))
    # Counts of DAGs stay Python integers where their total could overflow 64 bits.
    return frame.astype({"multiplicity": "int64"}) if sum(frame["multiplicity"]) < 2**63 else frame


def conclude(
    treatment: str, outcome: str, effects: Sequence[float], neighbours: Sequence[str], basis: str
) -> Conclusion:
    subject = f"The effect of {treatment} on {outcome}"
    estimated = sorted(effect for effect in effects if finite(effect) is not None)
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
