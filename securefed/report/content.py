"""A section's table as text, which the terminal and the page both show."""

from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import NamedTuple

from securefed.analysis.sections import EstimatesSection, GraphSection, Section, TableSection
from securefed.errors import plain_spaces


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
