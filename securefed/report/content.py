"""A section's table as text, which the terminal and the page both show."""

from typing import NamedTuple

from securefed.analysis.sections import EstimatesSection, GraphSection, Section, TableSection


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    footnote: str


def table_of(section: Section) -> TextTable | None:
    match section:
        case GraphSection(order=list()):
            rows = [
                [edge.source, edge.target, number(edge.weight), number(edge.std_error, 2)] for edge in section.edges
            ]
            footnote = "Standard errors are conditional on the graph."
            return TextTable(["cause", "effect", "weight", "std. error"], rows, footnote)
        case EstimatesSection():
            return _estimates(section)
        case TableSection():
            rows = [[cell if isinstance(cell, str) else _cell(cell) for cell in row] for row in section.rows]
            return TextTable(section.headings, rows, section.note)
    return None


def number(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"


def printable(text: str) -> str:
    """Spell out control characters, which could steer a terminal or break XML."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _cell(value: float | None) -> str:
    """A count keeps all its digits."""
    return f"{int(value):,}" if value is not None and abs(value) < 1e15 and value == int(value) else number(value, 6)


def _estimates(section: EstimatesSection) -> TextTable:
    rows = [
        [
            row.treatment,
            row.outcome,
            number(row.effect),
            number(row.std_error, 2),
            f"{number(row.ci_low)} to {number(row.ci_high)}",
            f"{row.multiplicity:,}",
            ", ".join(row.adjustment_set) or "nothing",
        ]
        for row in section.rows
    ]
    interval = f"{100 * section.confidence:g}% interval"
    headings = ["treatment", "outcome", "effect", "std. error", interval, section.counted, "adjusted for"]
    footnote = "Standard errors and intervals are conditional on the graph or adjustment set being right."
    return TextTable(headings, rows, footnote)
