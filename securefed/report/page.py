"""One self-contained HTML page, and the fragment that a notebook shows."""

import base64
import re
from collections.abc import Iterable
from html import escape

from securefed.analysis.result import Result
from securefed.analysis.sections import EstimatesSection, GraphSection
from securefed.report import picture
from securefed.report.content import TextTable, printable, table_of

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d242b; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; } h2 { margin-top: 1.6em; border-bottom: 1px solid #d9dee3; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2em 1.2em .2em 0; text-align: left; border-bottom: 1px solid #edf0f3; }
figure { margin: 1em 0; overflow-x: auto; } li, p { overflow-wrap: anywhere; }
small, figcaption, h1 + p { color: #59636e; }
.warnings { background: #fff6dd; border-left: 4px solid #d9a400; padding: .6em 1em .6em 2em; }
@media print { img { min-width: 0 !important; } }
"""
_NOTEBOOK_ROWS = 50


def page(result: Result) -> str:
    disclosure = result.disclosure
    facts = [
        f"Sites: {', '.join(disclosure.contributors)}",
        f"Backend: {disclosure.backend}",
        f"Study hash: {disclosure.study_hash}",
        f"Versions: {disclosure.versions}",
    ]
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
            f"<title>{escape(printable(result.title))}</title><style>{_STYLE}</style></head><body>",
            _tag("h1", result.title),
            fragment(result, None),
            "<h2>What was disclosed</h2>",
            _list(disclosure.lines()),
            "<h2>This run</h2>",
            _list([*result.notes, *facts]),
            "</body></html>\n",
        ]
    )


def fragment(result: Result, most_rows: int | None = _NOTEBOOK_ROWS) -> str:
    sections = result.sections
    conclusions = [
        text for section in sections if isinstance(section, EstimatesSection) for text in section.conclusions
    ]
    parts = [_tag("p", result.subtitle), _list(result.warnings, ' class="warnings"'), _list(conclusions[:most_rows])]
    for section in sections:
        if isinstance(section, GraphSection) and (section.order or section.edges):
            parts.append(_figure(section))
        if table := table_of(section):
            bars = _interval_bars(section) if isinstance(section, EstimatesSection) else [""] * len(table.rows)
            parts += _table(table, bars, most_rows)
    return "\n".join(parts)


def _table(table: TextTable, bars: list[str], most_rows: int | None) -> list[str]:
    headings, rows, footnote = table
    if most_rows is not None and len(rows) > most_rows:
        footnote = f"The first {most_rows} of {len(rows):,} rows. {footnote}"
    return [
        f"<table><tr>{''.join(_tag('th', heading) for heading in headings)}</tr>",
        *(
            f"<tr>{''.join(_tag('td', cell) for cell in row)}{bar}</tr>"
            for row, bar in zip(rows[:most_rows], bars, strict=False)
        ),
        f"</table><p>{_tag('small', footnote)}</p>",
    ]


def _figure(graph: GraphSection) -> str:
    # As an image, the drawing can neither run anything nor restyle a notebook.
    drawing = picture.draw(graph, "svg")
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
    # It may shrink to fit the page, but only while its labels stay legible.
    style = f"max-width: 100%; min-width: {0.7 * float(re.findall(rb'width=.([0-9.]+)pt', drawing)[0]):.0f}pt"
    image = f'<img alt="The causal graph" style="{style}" src="{source}">'
    return f"<figure>{image}{_tag('figcaption', picture.legend(graph))}</figure>"


def _interval_bars(section: EstimatesSection) -> list[str]:
    """Draw each interval beside a line at 0. Units differ between pairs, so each pair has its own scale."""
    reach: dict[tuple[str, str], float] = {}
    for row in section.rows:
        pair = row.treatment, row.outcome
        reach[pair] = max(reach.get(pair, 0), abs(row.ci_low or 0), abs(row.ci_high or 0))
    bars = []
    for row in section.rows:
        scale = 66 / (reach[row.treatment, row.outcome] or 1)
        low, middle, high = (f"{70 + scale * (value or 0):.1f}" for value in (row.ci_low, row.effect, row.ci_high))
        marks = f'<path d="M{low} 8H{high}" stroke="#1f5fa8" stroke-width="2"/><circle cx="{middle}" cy="8" r="3"/>'
        zero = '<path d="M70 0V16" stroke="#aab2ba"/>'
        bars.append(f'<td><svg width="140" height="16">{zero}{marks * (row.effect is not None)}</svg></td>')
    return bars


def _tag(name: str, text: str) -> str:
    # Notebooks typeset what stands between dollar signs, unless they are in different elements.
    return f"<{name}>{escape(printable(text)).replace('$', '<span>$</span>')}</{name}>"


def _list(items: Iterable[str], attributes: str = "") -> str:
    inner = "".join(_tag("li", item) for item in items)
    return f"<ul{attributes}>{inner}</ul>" if inner else ""
