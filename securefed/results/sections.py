"""The parts of which every result is made. Reports show a result by its sections, whatever its method."""

from typing import Any, Literal

import msgspec

from securefed.protocol.released import Disclosure

_MOST_PAIRS = 20


class _Section(msgspec.Struct, frozen=True, tag_field="section", omit_defaults=True):
    pass


Direction = Literal["found", "weak", "misfit", "unchecked", "stated", "open"]
"""What a discovered edge's direction rests on: see docs/reference/discovery.md."""


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    target: str
    is_directed: bool = True
    weight: float | None = None
    std_error: float | None = None
    share: float | None = None
    """Of the resamples whose graph has it, in either direction."""
    direction: Direction | None = None
    certainty: float | None = None
    """The chance that the direction is right, if the model holds."""

    @property
    def is_doubtful(self) -> bool:
        return self.direction in ("weak", "misfit")


class GraphSection(_Section, frozen=True, tag="graph"):
    nodes: list[str]
    edges: list[Edge]
    order: list[str] | None = None
    """The causal order, if the method finds one. Its edges then have weights."""
    marked: list[str] = []
    """The nodes that were asked about."""
    misfits: list[tuple[str, str]] = []
    """The pairs, joined or not, that failed the fit check."""
    errors: str = ""
    """The kind of the standard errors."""
    unplaced: list[str] = []
    """The nodes whose place in the order neither the data nor the user gave."""

    @property
    def arcs(self) -> list[Edge]:
        """The edges, with each undirected one in both directions."""
        undirected = (edge for edge in self.edges if not edge.is_directed)
        return self.edges + [Edge(edge.target, edge.source, False, direction=edge.direction) for edge in undirected]

    @property
    def unjoined_misfits(self) -> list[tuple[str, str]]:
        joined = {frozenset((edge.source, edge.target)) for edge in self.edges}
        return [pair for pair in self.misfits if frozenset(pair) not in joined]

    def is_misfit(self, edge: Edge) -> bool:
        return (edge.source, edge.target) in self.misfits or (edge.target, edge.source) in self.misfits


class FitCheck(_Section, frozen=True, tag="fit"):
    """Whether the data look as a linear model with the graph that was found has them."""

    passed: bool | None = None
    """None if the check did not run."""
    pairs: list[tuple[str, str]] = []
    """Those for which the model does not hold, worst first."""
    disagreeing: list[tuple[str, str]] = []
    """Those of them that are edges whose weight differs between the sites."""
    tested: int = 0
    """How many pairs were tested for independence."""
    reason: str = "the result was made without the check"
    """Why it did not run."""

    def lines(self) -> list[str]:
        """Say what it found. That it did not run is among a result's notes."""
        if self.passed:
            return [
                f"Fit check: passed, on {self.tested:,} pair{'s' * (self.tested != 1)}. That does not prove the graph."
            ]
        pairs = [f"{a} and {b}" + " (the sites disagree)" * ((a, b) in self.disagreeing) for a, b in self.pairs]
        more = f"; and {len(pairs) - _MOST_PAIRS:,} more" * (len(pairs) > _MOST_PAIRS)
        return [f"Fit check: failed for {'; '.join(pairs[:_MOST_PAIRS])}{more}."] * bool(pairs)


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
Section = Finding | FitCheck | DiagnosticsSection | DisclosureSection


def _plain(cell: Any) -> Any:
    """Turn NumPy's scalars into Python's, and whatever else is no number into text."""
    cell = cell.item() if hasattr(cell, "item") else cell
    return cell if cell is None or type(cell) in (int, float) else str(cell)
