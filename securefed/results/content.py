"""Turns a result's edges, estimates, curves or table into rows of text, for the terminal and for the HTML page."""

import math
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import NamedTuple

from securefed.results.sections import (
    CurvesSection,
    Edge,
    Estimate,
    EstimatesSection,
    GraphSection,
    Section,
    TableSection,
    as_ratio,
)

_DIRECTIONS = {
    "found": "A percentage is the chance that the direction is right, if the model holds.",
    "misfit": "Misfit: the model does not fit at one end of the edge.",
    "open": "Open: one end is discrete, so the edge could run either way.",
    "stated": "Stated: you gave the direction, and the data did not.",
}


class TextTable(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    footnote: str


def table_of(section: Section) -> TextTable | None:
    """Return the section's table, or None if it has none."""
    match section:
        case GraphSection(order=list()):
            return _weighted_edges(section)
        case GraphSection() if any(edge.share is not None for edge in section.edges):
            return _resampled_edges(section)
        case EstimatesSection():
            return _estimates(section)
        case CurvesSection():
            return _curves(section)
        case TableSection():
            rows = [[cell if isinstance(cell, str) else _cell(cell) for cell in row] for row in section.rows]
            return TextTable(section.headings, rows, section.note)
    return None


def number(value: float | None, digits: int = 4) -> str:
    return "n/a" if value is None else f"{value:.{digits}g}"


def kept_apart(names: Sequence[str], spell: Callable[[str], str]) -> dict[str, str]:
    """Return a distinct label for each name.

    `spell` may shorten or escape a name, and so give two names the same label. The label then gets a number, as in
    "age (2)". A name that `spell` leaves unchanged is always its own label.
    """
    spelled = {name: name for name in names if spell(name) == name}
    taken = set(spelled)
    for name in (name for name in names if name not in spelled):
        choices = chain([spell(name)], (f"{spell(name)} ({number})" for number in count(2)))
        spelled[name] = next(choice for choice in choices if choice not in taken)
        taken.add(spelled[name])
    return {name: spelled[name] for name in names}


def _cell(value: float | None) -> str:
    """Write a whole number with all its digits, and any other number with six."""
    if value is not None and abs(value) < 1e15 and value == int(value):
        return f"{int(value):,}"
    return number(value, 6)


def on_scale(scale: str, value: float | None) -> float | None:
    """Return an effect as it is shown: a difference as it is, and the logarithm of a ratio as that ratio."""
    if scale == "effect":
        return value
    return as_ratio(value)


def _curves(section: CurvesSection) -> TextTable:
    rows = []
    for curve in section.curves:
        for point in curve.table:
            survival, low, high = (
                "n/a" if value is None else f"{value:.1%}" for value in (point.survival, point.ci_low, point.ci_high)
            )
            span = "" if point.survival is None else f"{low} to {high}"
            label = curve.label if point is curve.table[0] else ""
            rows.append([label, _cell(point.time), f"{point.at_risk:,}", survival, span])
    headings = ["arm", section.time, "at risk", "survival", f"{100 * section.confidence:g}% interval"]
    return TextTable(headings, rows, "The curves are not adjusted, and pool the sites.")


def _resampled_edges(graph: GraphSection) -> TextTable:
    rows = []
    for edge in graph.edges:
        link = "→" if edge.is_directed else "–"
        rows.append([f"{edge.source} {link} {edge.target}", f"{edge.share or 0:.0%}"])
    footnote = "How often an edge joined the two variables when the graph was learned again from resampled data."
    return TextTable(["edge", "share of resamples"], rows, footnote)


def _weighted_edges(graph: GraphSection) -> TextTable:
    headings = ["cause", "effect", "weight", "std. error"]
    rows = []
    for edge in graph.edges:
        if graph.is_curved(edge):
            rows.append([edge.source, edge.target, "curved", ""])
        else:
            rows.append([edge.source, edge.target, number(edge.weight), number(edge.std_error, 2)])
    if graph.errors:
        notes = [f"Standard errors are {graph.errors}, and conditional on the graph."]
    else:
        notes = ["Standard errors are conditional on the graph."]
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
    """Give each estimate a row, and leave out the columns that are empty in every row."""
    has_overall = any(
        row.overall_low is not None and (row.overall_low, row.overall_high) != (row.ci_low, row.ci_high)
        for row in section.rows
    )
    rows = [_estimate_cells(section, row, has_overall) for row in section.rows]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)] if rows else []
    if all(row.multiplicity == 1 for row in section.rows) and section.counted in headings:
        headings.remove(section.counted)

    notes = []
    if has_overall:
        notes.append(
            "The overall interval covers every value that the graph allows. It also covers the uncertainty of the "
            "graph itself, unless a note says otherwise."
        )
    intervals = "The other intervals" if has_overall else "Intervals"
    notes.append(f"{intervals} and p-values are conditional on the graph or adjustment set being right.")
    if "E-value (limit)" in headings:
        notes.append(
            "To explain the estimate away, a hidden confounder needs a risk ratio of at least the E-value with both "
            "treatment and outcome. The value in brackets is the same for the end of the interval nearer to no effect."
        )
    if "robustness" in headings:
        notes.append(
            "To explain the estimate away, a hidden confounder must account for the share under robustness of the "
            "unexplained variance of both treatment and outcome."
        )
    return TextTable(headings, [[row[heading] for heading in headings] for row in rows], " ".join(notes))


def _estimate_cells(section: EstimatesSection, row: Estimate, has_overall: bool) -> dict[str, str]:
    """Return one estimate's cells by their headings. A cell that does not apply is empty."""
    heading = f"{100 * section.confidence:g}% interval"
    effect, own_interval, std_error = "not detected", "", ""
    if not row.is_undetected:
        effect = number(on_scale(section.scale, row.effect))
        own_interval = interval(section.scale, row.ci_low, row.ci_high)
        if section.scale == "effect":
            std_error = number(row.std_error, 2)

    cells = {"treatment": row.treatment, "outcome": row.outcome, "level": row.label or "", section.scale: effect}
    if has_overall:
        cells[f"overall {heading}"] = interval(section.scale, row.overall_low, row.overall_high)
        cells[f"{heading}, given the graph"] = own_interval
    else:
        cells[heading] = own_interval
    was_fitted = row.std_error != 0  # an effect that the graph sets to 0 comes from no regression
    adjusted_for = ", ".join(row.adjustment_set) or "nothing"
    return cells | {
        "std. error": std_error,
        "p": p_value_text(row.p_value),
        "rows": f"{row.rows:,}" if row.rows and row.subgroup else "",
        "E-value (limit)": f"{row.e_value:.3g} ({number(row.e_value_ci, 3)})" if row.e_value else "",
        "robustness": "" if row.robustness_value is None else f"{row.robustness_value:.1%}",
        section.counted: f"{row.multiplicity:,}",
        "adjusted for": adjusted_for if was_fitted else "",
    }


def interval(scale: str, low: float | None, high: float | None) -> str:
    if low is None and high is None:
        return number(None)
    return f"{number(on_scale(scale, low))} to {number(on_scale(scale, high))}"


def p_value_text(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "<0.001" if p_value < 0.001 else f"{p_value:.3f}"
