"""The parts of which every result is made. Reports show a result by its sections, whatever its method."""

import math
from typing import Any, Literal

import msgspec

from securefed.protocol.released import Disclosure
from securefed.results.remarks import counted

_MOST_PAIRS = 20


class _Section(msgspec.Struct, frozen=True, tag_field="section", omit_defaults=True):
    pass


Direction = Literal["found", "weak", "misfit", "unchecked", "stated", "open"]
"""What a discovered edge's direction rests on.

- found: the fit check supports it.
- weak: the data hardly tell it from the reverse.
- misfit: the model does not fit at one of the edge's ends.
- unchecked: the search chose it, and the fit check did not run.
- stated: the user gave it.
- open: one end is discrete, so the data cannot tell.
"""


class Edge(msgspec.Struct, frozen=True, omit_defaults=True):
    source: str
    target: str
    is_directed: bool = True
    weight: float | None = None
    std_error: float | None = None
    share: float | None = None
    """The share of the resampled graphs that have this edge, in either direction."""
    direction: Direction | None = None
    certainty: float | None = None
    """The chance that the direction is right, if the model holds."""

    @property
    def is_doubtful(self) -> bool:
        return self.direction in ("weak", "misfit")


class EffectCurve(msgspec.Struct, frozen=True):
    """A curved edge: how the effect changes as the cause moves away from a reference value, in their own units."""

    cause: str
    effect: str
    reference: float
    values: list[float]
    """Values of the cause."""
    changes: list[float]
    std_errors: list[float]

    def __post_init__(self) -> None:
        if not 0 < len(self.values) == len(self.changes) == len(self.std_errors):
            raise ValueError("a curve needs one change and one standard error for each of its values")


class GraphSection(_Section, frozen=True, tag="graph"):
    """A causal graph."""

    nodes: list[str]
    edges: list[Edge]
    order: list[str] | None = None
    """The causal order, if the method finds one. Such a method also gives each edge a weight."""
    marked: list[str] = []
    """The treatments and outcomes, which a picture highlights."""
    misfits: list[tuple[str, str]] = []
    """The pairs of nodes that failed the fit check, whether or not an edge joins them."""
    errors: str = ""
    """The kind of the standard errors: "robust", "classical" or "jackknife"."""
    unplaced: list[str] = []
    """The nodes whose place in `order` is arbitrary, because neither the data nor the user decided it."""
    curves: list[EffectCurve] = []

    @property
    def arcs(self) -> list[Edge]:
        """The edges, with each undirected one in both directions."""
        undirected = (edge for edge in self.edges if not edge.is_directed)
        return self.edges + [Edge(edge.target, edge.source, False, direction=edge.direction) for edge in undirected]

    @property
    def unjoined_misfits(self) -> list[tuple[str, str]]:
        joined = {frozenset((edge.source, edge.target)) for edge in self.edges}
        return [pair for pair in self.misfits if frozenset(pair) not in joined]

    def is_curved(self, edge: Edge) -> bool:
        return any((curve.cause, curve.effect) == (edge.source, edge.target) for curve in self.curves)

    def is_misfit(self, edge: Edge) -> bool:
        return (edge.source, edge.target) in self.misfits or (edge.target, edge.source) in self.misfits


class FitCheck(_Section, frozen=True, tag="fit"):
    """Whether the data agree with the model of the discovered graph."""

    passed: bool | None = None
    """None if the check did not run."""
    pairs: list[tuple[str, str]] = []
    """The pairs of variables for which the model does not hold, worst first."""
    disagreeing: list[tuple[str, str]] = []
    """The pairs among `pairs` that are edges whose weight differs between the sites."""
    tested: int = 0
    """How many pairs were tested for independence."""
    reason: str = "the result was made without the check"
    """Why the check did not run, if it did not."""

    def lines(self) -> list[str]:
        """Say what the check found. If it did not run there are no lines, and the result's notes say why."""
        if self.passed:
            return [f"Fit check: passed, on {counted(self.tested, 'pair')}. That does not prove the graph."]
        if not self.pairs:
            return []
        shown = []
        for first, second in self.pairs[:_MOST_PAIRS]:
            if (first, second) in self.disagreeing:
                shown.append(f"{first} and {second} (the sites disagree)")
            else:
                shown.append(f"{first} and {second}")
        if len(self.pairs) > _MOST_PAIRS:
            shown.append(f"and {len(self.pairs) - _MOST_PAIRS:,} more")
        return [f"Fit check: failed for {'; '.join(shown)}."]


class Estimate(msgspec.Struct, frozen=True, omit_defaults=True):
    """One row of a table of effects. A number is None where it could not be estimated.

    A graph with undirected edges can allow several values for one effect, and each of them has its own row.
    """

    treatment: str
    outcome: str
    effect: float | None
    std_error: float | None
    multiplicity: int
    """How many of the graph's possible parent sets, or DAGs, give this value."""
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
    """The E-value of the end of the confidence interval that is nearer to no effect."""
    robustness_value: float | None = None
    is_undetected: bool = False
    """True if the effect is 0 only because a learned graph has no causal path, which does not prove it absent."""
    in_words: str | None = None
    """`level` with the names of its columns, such as "dose = high, sex = F"."""

    @property
    def label(self) -> str | None:
        return self.in_words or self.level


class EstimatesSection(_Section, frozen=True, tag="estimates"):
    """Estimated effects, with the question that they answer and the conclusions in words."""

    rows: list[Estimate]
    confidence: float
    counted: str
    """What the rows' `multiplicity` counts: "parent sets" or "DAGs"."""
    conclusions: list[str] = []
    scale: str = "effect"
    """Either "effect" for a difference, or a name such as "odds ratio". For a ratio, the effects are its logarithms."""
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


class CurvePoint(msgspec.Struct, frozen=True, array_like=True):
    """A survival curve at one time. The survival is None after the curve has ended."""

    time: float
    at_risk: int
    survival: float | None
    ci_low: float | None
    ci_high: float | None


class Curve(msgspec.Struct, frozen=True):
    """One arm's survival curve."""

    arm: str
    label: str
    """The arm with the name of its column, as in "dose = high"."""
    patients: int
    events: int
    steps: list[CurvePoint]
    """The curve at the end of each step."""
    table: list[CurvePoint]
    """The curve at the times for which the numbers at risk are shown."""
    end: float
    drops: list[float]
    """The time at which each step is drawn. A step that merges several events is drawn where it has fallen halfway."""
    median: float | None = None
    median_low: float | None = None
    median_high: float | None = None


class CurvesSection(_Section, frozen=True, tag="curves"):
    """Survival curves, with the test that compares them in words."""

    curves: list[Curve]
    time: str
    event: str
    confidence: float
    until: float
    """The time at which the plot ends."""
    test: str = ""


class DiagnosticsSection(_Section, frozen=True, tag="diagnostics"):
    warnings: list[str]
    notes: list[str]


class DisclosureSection(_Section, frozen=True, tag="disclosure"):
    disclosure: Disclosure


ContentSection = GraphSection | EstimatesSection | TableSection
Section = ContentSection | CurvesSection | FitCheck | DiagnosticsSection | DisclosureSection


def as_ratio(logarithm: float | None) -> float | None:
    """Return the ratio that has this logarithm. A ratio too large for a float is capped."""
    if logarithm is None:
        return None
    return math.exp(min(logarithm, 700))


def _plain(cell: Any) -> Any:
    """Turn NumPy's scalars into Python's, and anything else that is not a number into text."""
    cell = cell.item() if hasattr(cell, "item") else cell
    return cell if cell is None or type(cell) in (int, float) else str(cell)
