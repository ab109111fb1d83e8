"""Prints a result in the terminal, section by section."""

from collections.abc import Sequence

from securefed.cli.terminal import as_flags, heading, say, show_table
from securefed.results.content import table_of
from securefed.results.result import Result
from securefed.results.sections import (
    CurvesSection,
    DiagnosticsSection,
    DisclosureSection,
    Edge,
    EstimatesSection,
    FitCheck,
    GraphSection,
    Section,
    TableSection,
)

_MOST_ROWS = 200


def show_result(result: Result) -> None:
    say(f"{result.title}: {result.subtitle}", style="bold")
    for section in result.sections:
        match section:
            case DiagnosticsSection():
                say(*result.patient_flow, *map(as_flags, section.notes), "")  # the warnings have gone to standard error
            case GraphSection(order=list(order)):
                say(_causal_order(order, section.unplaced), "")
                _show_table(section, if_empty="No edges were found.")
            case GraphSection(edges=[_, *_] as edges):
                say(f"Graph: {', '.join(map(_edge, edges))}", "")
            case FitCheck() if lines := section.lines():
                say(*lines, "")
            case EstimatesSection():
                say(*section.about, "")
                _show_table(section)
                say("", *section.conclusions[:_MOST_ROWS])
            case CurvesSection(test=test):
                _show_table(section)
                if test:
                    say("", test)
            case DisclosureSection():
                heading("What was disclosed")
                say(*section.disclosure.lines())
            case TableSection(title=title) if title:
                heading(title)
                _show_table(section)
            case _:
                _show_table(section)


def _causal_order(order: Sequence[str], unplaced: Sequence[str]) -> str:
    placed = ", ".join(name for name in order if name not in unplaced) or "none"
    if unplaced:
        return f"Causal order: {placed}; the data give no place for {', '.join(unplaced)}"
    return f"Causal order: {placed}"


def _edge(edge: Edge) -> str:
    text = f"{edge.source} {'→' if edge.is_directed else '–'} {edge.target}"
    if edge.share is not None:
        text += f" ({edge.share:.0%} of resamples)"
    return text


def _show_table(section: Section, if_empty: str = "The table is empty.") -> None:
    if (table := table_of(section)) is None:
        return
    if not table.rows:
        say(if_empty)
        return
    show_table(table.headings, table.rows[:_MOST_ROWS])
    footnote = table.footnote
    if len(table.rows) > _MOST_ROWS:
        footnote = f"{len(table.rows) - _MOST_ROWS:,} more rows are in --json and --out. {footnote}"
    if footnote:
        say(footnote, style="dim")
