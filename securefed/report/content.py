"""What every view of a result shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Document = Mapping[str, Any]


@dataclass(frozen=True)
class Edge:
    source: str
    target: str
    is_directed: bool = True
    weight: float | None = None
    std_error: float | None = None


def edges_of(result: Document) -> list[Edge]:
    if "edges" in result:
        return [Edge(edge["from"], edge["to"], True, edge["weight"], edge["std_error"]) for edge in result["edges"]]
    graph = result["graph"]
    return [Edge(a, b, kind == "directed") for kind in ("directed", "undirected") for a, b in graph[kind]]


def arcs_of(result: Document) -> list[Edge]:
    """Return the edges, with each undirected one in both directions."""
    edges = edges_of(result)
    return edges + [Edge(edge.target, edge.source, False) for edge in edges if not edge.is_directed]


def title_of(result: Document) -> str:
    return "Causal effects" if "effects" in result else "Causal graph"


def subtitle_of(result: Document) -> str:
    method = result["method"] + (f", {result['estimator']} estimator" if "estimator" in result else "")
    sites = len(result["disclosure"]["contributors"])
    return f"{len(result['variables'])} variables, {result['rows']:,} rows at {sites} sites; method {method}"


def table_of(result: Document) -> tuple[list[str], list[list[str]], str]:
    """Return the main table's headings, rows and footnote."""
    if "edges" in result:
        rows = [[edge.source, edge.target, number(edge.weight), number(edge.std_error, 2)] for edge in edges_of(result)]
        return ["cause", "effect", "weight", "std. error"], rows, "Standard errors are conditional on the graph."
    counts = "DAGs" if result["estimator"] == "global" else "parent sets"
    rows = [
        [
            row["treatment"],
            row["outcome"],
            number(row["effect"]),
            number(row["std_error"], 2),
            f"{number(row['ci_low'])} to {number(row['ci_high'])}",
            f"{row['multiplicity']:,}",
            ", ".join(row["adjustment_set"]) or "nothing",
        ]
        for row in result["effects"]
    ]
    interval = f"{100 * result['confidence']:g}% interval"
    footnote = "Standard errors and intervals are conditional on the graph or adjustment set being right."
    return ["treatment", "outcome", "effect", "std. error", interval, counts, "adjusted for"], rows, footnote


def number(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"


def printable(text: str) -> str:
    """Spell out control characters, which could steer a terminal or break XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
