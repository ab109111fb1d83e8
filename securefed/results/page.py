"""One self-contained HTML page, and the fragment that a notebook shows."""

import base64
import re
from collections.abc import Iterable, Sequence
from html import escape

from securefed.names import printable
from securefed.results import forest, picture, report, survival_plot
from securefed.results.content import TextTable, table_of
from securefed.results.presentable import Presentable
from securefed.results.sections import CurvesSection, EstimatesSection, FitCheck, GraphSection, TableSection

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1d242b; max-width: 1100px; margin: 2em auto; padding: 0 1em; }
h1 { margin-bottom: 0; } h2 { margin-top: 1.6em; border-bottom: 1px solid #d9dee3; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .2em 1.2em .2em 0; text-align: left; border-bottom: 1px solid #edf0f3; }
figure { margin: 1em 0; overflow-x: auto; } li, p { overflow-wrap: anywhere; }
small, figcaption, h2 + p, .notes { color: #59636e; }
.conclusions { font-weight: 600; list-style: none; padding: 0; }
.warnings { background: #fff6dd; border-left: 4px solid #d9a400; padding: .6em 1em .6em 2em; }
@media print { img { min-width: 0 !important; } }
"""
_AS_WARNINGS = ' class="warnings"'
_NOTEBOOK_ROWS = 50


def page(results: Sequence[Presentable]) -> str:
    """Return a whole page. The results come first, for co-authors. What was disclosed follows, for auditors."""
    is_one = len(results) == 1
    title = results[0].title if is_one else "Report"
    headings = report.headings(results)
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">',
        f"<title>{escape(printable(title))}</title><style>{_STYLE}</style></head><body>",
        _tag("h1", title),
        _tag("h2", "Flow of patients"),
        *_table(report.flow_of_patients(results, headings), most_rows=None),
    ]

    shared_warnings, own_warnings = report.once([result.warnings for result in results])
    shared_notes, own_notes = report.once([result.notes for result in results])
    parts.append(_list(shared_warnings, _AS_WARNINGS))
    for result, heading, warnings, notes in zip(results, headings, own_warnings, own_notes, strict=True):
        parts += [_tag("h2", heading), _tag("p", result.subtitle), _list(warnings, _AS_WARNINGS)]
        parts += [*_sections(result, most_rows=None), _list(notes, ' class="notes"')]
    if shared_notes:
        parts += [_tag("h2", "Notes on several analyses"), _list(shared_notes)]

    appendices = {"What was disclosed": [result.disclosure.lines() for result in results]}
    appendices["This run"] = list(map(_facts, results))
    for name, lines in appendices.items():
        shared, own = report.once(lines)
        parts += [_tag("h2", name), _list(shared)]
        for heading, own_lines in zip(headings, own, strict=True):
            if own_lines and not is_one:
                parts.append(_tag("h3", heading))
            parts.append(_list(own_lines))
    return "\n".join([*parts, "</body></html>\n"])


def fragment(result: Presentable) -> str:
    """Return one result as HTML for a notebook, with long tables cut short."""
    remarks = _list(result.warnings, _AS_WARNINGS), _list([*result.patient_flow, *result.notes])
    return "\n".join([_tag("p", result.subtitle), *remarks, *_sections(result, _NOTEBOOK_ROWS)])


def _sections(result: Presentable, most_rows: int | None) -> list[str]:
    # The estimates come before the graph that led to them.
    sections = sorted(result.sections, key=lambda section: isinstance(section, GraphSection))
    parts = []
    for section in sections:
        if isinstance(section, EstimatesSection):
            parts += [_list(section.conclusions[:most_rows], ' class="conclusions"'), _list(section.about)]
            drawing = forest.draw(section)
            if drawing:
                parts.append(_figure(drawing, "A forest plot of the estimates", forest.legend(section)))
        elif isinstance(section, GraphSection) and (section.order or section.edges):
            if not section.order:  # beside estimates, the graph needs a heading of its own
                parts.append(_tag("h3", "Graph"))
            parts.append(_figure(picture.draw(section, "svg"), "The causal graph", picture.legend(section)))
        elif isinstance(section, CurvesSection):
            drawing = survival_plot.draw(section)
            caption = survival_plot.legend(section)
            parts.append(_figure(drawing, "Survival curves", caption) if drawing else _tag("p", section.test))
        elif isinstance(section, FitCheck):
            parts += [_tag("p", line) for line in section.lines()]
        elif isinstance(section, TableSection) and section.title:
            parts.append(_tag("h3", section.title))
        if table := table_of(section):
            parts += _table(table, most_rows)
    return parts


def _facts(result: Presentable) -> list[str]:
    disclosure = result.disclosure
    facts = {
        "Date": disclosure.date,
        "Command": disclosure.command,
        "Sites": ", ".join(disclosure.contributors),
        "Backend": disclosure.backend,
        "Study hash": disclosure.study_hash,
        "Versions": disclosure.versions,
    }
    return [f"{name}: {fact}" for name, fact in facts.items() if fact]


def _table(table: TextTable, most_rows: int | None) -> list[str]:
    headings, rows, footnote = table
    if most_rows is not None and len(rows) > most_rows:
        footnote = f"The first {most_rows} of {len(rows):,} rows. {footnote}"
    return [
        f"<table><tr>{''.join(_tag('th', heading) for heading in headings)}</tr>",
        *(f"<tr>{''.join(_tag('td', cell) for cell in row)}</tr>" for row in rows[:most_rows]),
        f"</table><p>{_tag('small', footnote)}</p>",
    ]


def _figure(drawing: bytes, what: str, caption: str) -> str:
    # As an image, the drawing can neither run anything nor restyle a notebook.
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
    # The drawing may shrink to fit the page, but only so far that its labels stay legible.
    width = float(re.findall(rb"width=.([0-9.]+)pt", drawing)[0])
    style = f"max-width: 100%; min-width: {0.7 * width:.0f}pt"
    return f'<figure><img alt="{what}" style="{style}" src="{source}">{_tag("figcaption", caption)}</figure>'


def _tag(name: str, text: str) -> str:
    # Notebooks typeset what stands between dollar signs, unless they are in different elements.
    return f"<{name}>{escape(printable(text)).replace('$', '<span>$</span>')}</{name}>"


def _list(items: Iterable[str], attributes: str = "") -> str:
    inner = "".join(_tag("li", item) for item in items)
    return f"<ul{attributes}>{inner}</ul>" if inner else ""
