"""A section's table as text, which the terminal and the page both show."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import NamedTuple

from securefed.errors import plain_spaces
from securefed.results.result import Result
from securefed.results.sections import Edge, EstimatesSection, GraphSection, Section, TableSection

_DIRECTIONS = {
    "found": "A percentage is the chance that the direction is right, if the model holds.",
    "misfit": "Misfit: the model fails at one of its ends.",
    "open": "Open: one end is discrete, so it could run either way.",
    "stated": "Stated: by you, and not by the data.",
}


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    footnote: str


def table_of(section: Section) -> TextTable | None:
    match section:
        case GraphSection(order=list()):
            return _weighted_edges(section)
        case GraphSection() if any(edge.share is not None for edge in section.edges):
            rows = [
                [f"{e.source} {'→' if e.is_directed else '–'} {e.target}", f"{e.share or 0:.0%}"] for e in section.edges
            ]
            return TextTable(
                ["edge", "share of resamples"], rows, "How often the two were joined when the graph was learned again."
            )
        case EstimatesSection():
            return _estimates(section)
        case TableSection():
            rows = [[cell if isinstance(cell, str) else _cell(cell) for cell in row] for row in section.rows]
            return TextTable(section.headings, rows, section.note)
    return None


def flow(result: Result) -> list[str]:
    """Say how many rows were used, and why the others were not."""
    if result.dropped is None:
        return []
    line = f"Rows: {result.rows:,} were used, and {result.dropped:,} dropped for missing values."
    if result.left_out:
        line += f" Another {result.left_out:,} were left out, for the reasons in the notes and warnings."
    if result.events is not None:
        line += f" Events: {result.events:,}."
    return [line]


def number(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"


def printable(text: str) -> str:
    """Spell out control characters, which could steer a terminal or break XML."""
    return without_controls(plain_spaces(text))


def without_controls(text: str) -> str:
    """Keep all else as it was written: every kind of space, and the joiners that Persian and Indic scripts need."""

    def is_kept(char: str) -> bool:
        return char.isprintable() or char in "\u200c\u200d" or plain_spaces(char) == " "

    return text if text.isprintable() else "".join(char if is_kept(char) else ascii(char)[1:-1] for char in text)


def kept_apart(names: Sequence[str], spell: Callable[[str], str]) -> dict[str, str]:
    """Spell each name, and number those that would come out alike. A name that needs no change never gets a number."""
    spelled = {name: name for name in names if spell(name) == name}
    taken = set(spelled)
    for name in (name for name in names if name not in spelled):
        choices = chain([spell(name)], (f"{spell(name)} ({number})" for number in count(2)))
        taken.add(spelled.setdefault(name, next(choice for choice in choices if choice not in taken)))
    return {name: spelled[name] for name in names}


def _cell(value: float | None) -> str:
    """A count keeps all its digits."""
    return f"{int(value):,}" if value is not None and abs(value) < 1e15 and value == int(value) else number(value, 6)


def on_scale(section: EstimatesSection, value: float | None) -> float | None:
    """Turn a logarithm into its ratio, if that is the section's scale."""
    return value if value is None or section.scale == "effect" else math.exp(min(value, 700))


def _weighted_edges(graph: GraphSection) -> TextTable:
    headings = ["cause", "effect", "weight", "std. error"]
    rows = [[edge.source, edge.target, number(edge.weight), number(edge.std_error, 2)] for edge in graph.edges]
    notes = [f"Standard errors are {graph.errors + ', and ' if graph.errors else ''}conditional on the graph."]
    if kinds := {edge.direction for edge in graph.edges if edge.direction}:
        headings.append("direction")
        rows = [[*row, _direction(edge)] for row, edge in zip(rows, graph.edges, strict=True)]
        has_chance = any(edge.certainty is not None for edge in graph.edges)
        notes += [note for kind, note in _DIRECTIONS.items() if kind in kinds or (kind == "found" and has_chance)]
    return TextTable(headings, rows, " ".join(notes))


def _direction(edge: Edge) -> str:
    if edge.certainty is None:
        return edge.direction or ""
    # Rounded down, so that it never sounds surer than it is.
    chance = ">99%" if edge.certainty > 0.99 else f"{math.floor(100 * edge.certainty)}%"
    return chance if edge.direction == "found" else f"{edge.direction}, {chance}"


def _estimates(section: EstimatesSection) -> TextTable:
    def span(low: float | None, high: float | None) -> str:
        ends = [number(on_scale(section, end)) for end in (low, high)]
        return ends[0] if low is None and high is None else " to ".join(ends)

    rows, level = section.rows, f"{100 * section.confidence:g}%"
    has_overall = any(
        row.overall_low is not None and (row.overall_low, row.overall_high) != (row.ci_low, row.ci_high) for row in rows
    )
    is_fitted = [row.std_error != 0 for row in rows]
    optional = {
        "level": [row.level or "" for row in rows],
        section.scale: ["not detected" if row.is_undetected else number(on_scale(section, row.effect)) for row in rows],
        f"overall {level} interval": [span(row.overall_low, row.overall_high) * has_overall for row in rows],
        f"{level} interval" + ", given the graph" * has_overall: [
            span(row.ci_low, row.ci_high) * (not row.is_undetected) for row in rows
        ],
        "std. error": [
            number(row.std_error, 2) * (section.scale == "effect" and not row.is_undetected) for row in rows
        ],
        "p": ["" if row.p_value is None else "<0.001" if row.p_value < 0.001 else f"{row.p_value:.3f}" for row in rows],
        "rows": [f"{row.rows:,}" if row.rows and row.subgroup else "" for row in rows],
        "E-value (limit)": [f"{row.e_value:.3g} ({number(row.e_value_ci, 3)})" if row.e_value else "" for row in rows],
        "robustness": ["" if row.robustness_value is None else f"{row.robustness_value:.1%}" for row in rows],
        section.counted: [f"{row.multiplicity:,}" for row in rows],
        "adjusted for": [
            (", ".join(row.adjustment_set) or "nothing") * fitted for row, fitted in zip(rows, is_fitted, strict=True)
        ],
    }
    if all(row.multiplicity == 1 for row in rows):
        del optional[section.counted]
    columns = {"treatment": [row.treatment for row in rows], "outcome": [row.outcome for row in rows]}
    columns |= {heading: cells for heading, cells in optional.items() if any(cells)}
    notes = {
        f"overall {level} interval": "The overall interval holds every value that the graph allows, and the graph's "
        "own uncertainty unless a note says otherwise.",
        "treatment": ("The other intervals" if has_overall else "Intervals")
        + " and p-values are conditional on the graph or adjustment set being right.",
        "E-value (limit)": "To explain the estimate (or its interval) away, a hidden confounder needs a risk ratio of "
        "the E-value with both treatment and outcome.",
        "robustness": "To explain the estimate away, a hidden confounder must account for that share of the "
        "unexplained variance of both.",
    }
    footnote = " ".join(note for heading, note in notes.items() if heading in columns)
    return TextTable(list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)], footnote)
