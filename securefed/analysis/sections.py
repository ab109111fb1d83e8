"""The parts of which every result is made. Reports show a result by its sections, whatever its method."""

from typing import Any

import msgspec

from securefed.federation.disclosure import Disclosure


class _Section(msgspec.Struct, frozen=True, tag_field="section", omit_defaults=True):
    pass


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    target: str
    is_directed: bool = True
    weight: float | None = None
    std_error: float | None = None
    share: float | None = None
    """Of the resamples whose graph has it, in either direction."""


class GraphSection(_Section, frozen=True, tag="graph"):
    nodes: list[str]
    edges: list[Edge]
    order: list[str] | None = None
    """The causal order, if the method finds one. Its edges then have weights."""
    marked: list[str] = []
    """The nodes that were asked about."""

    @property
    def arcs(self) -> list[Edge]:
        """The edges, with each undirected one in both directions."""
        return self.edges + [Edge(edge.target, edge.source, False) for edge in self.edges if not edge.is_directed]


class Estimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """One value of an effect. A number is None where it could not be estimated."""

    treatment: str
    outcome: str
    effect: float | None
    std_error: float | None
    multiplicity: int
    adjustment_set: tuple[str, ...]
    ci_low: float | None
    ci_high: float | None
    level: str | None = None
    """What the row is about: the treatment's level, the subgroup, or both."""
    subgroup: str | None = None
    rows: int | None = None
    p_value: float | None = None
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    overall_low: float | None = None
    overall_high: float | None = None
    e_value: float | None = None
    e_value_ci: float | None = None
    """Of the interval's end that is nearer to no effect."""
    robustness_value: float | None = None
    is_undetected: bool = False
    """Whether this 0 only says that a learned graph has no path."""


class EstimatesSection(_Section, frozen=True, tag="estimates"):
    rows: list[Estimate]
    confidence: float
    counted: str
    """What `multiplicity` counts."""
    conclusions: list[str] = []
    scale: str = "effect"
    """Or the name of a ratio, whose logarithms the effects then are."""
    about: list[str] = []


class TableSection(_Section, frozen=True, tag="table"):
    """Any table of text and numbers, with one heading for each cell of a row."""

    headings: list[str]
    rows: list[list[str | int | float | None]]
    note: str = ""
    title: str = ""

    def __post_init__(self) -> None:
        if any(len(row) != len(self.headings) for row in self.rows):
            raise ValueError("each row of a table needs one cell for each heading")
        msgspec.structs.force_setattr(self, "rows", [[*map(_plain, row)] for row in self.rows])


class DiagnosticsSection(_Section, frozen=True, tag="diagnostics"):
    warnings: list[str]
    notes: list[str]


class DisclosureSection(_Section, frozen=True, tag="disclosure"):
    disclosure: Disclosure


Finding = GraphSection | EstimatesSection | TableSection
Section = Finding | DiagnosticsSection | DisclosureSection


def _plain(cell: Any) -> Any:
    """Turn NumPy's scalars into Python's, and whatever else is no number into text."""
    cell = cell.item() if hasattr(cell, "item") else cell
    return cell if cell is None or type(cell) in (int, float) else str(cell)
