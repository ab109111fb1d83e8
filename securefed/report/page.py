"""One self-contained HTML page, and the fragment that a notebook shows."""

import base64
import re
from collections.abc import Iterable
from html import escape

import msgspec

from securefed.federation.disclosure import Disclosure
from securefed.report import picture
from securefed.report.content import Document, edges_of, printable, subtitle_of, table_of, title_of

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


def page(result: Document) -> str:
    disclosure = msgspec.convert(result["disclosure"], Disclosure)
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
            f"<title>{title_of(result)}</title><style>{_STYLE}</style></head><body>",
            _tag("h1", title_of(result)),
            fragment(result, None),
            "<h2>What was disclosed</h2>",
            _list(disclosure.lines()),
            "<h2>This run</h2>",
            _list([*result["notes"], *facts]),
            "</body></html>\n",
        ]
    )


def fragment(result: Document, most_rows: int | None = _NOTEBOOK_ROWS) -> str:
    headings, rows, footnote = table_of(result)
    if most_rows is not None and len(rows) > most_rows:
        footnote = f"The first {most_rows} of {len(rows):,} rows. {footnote}"
    bars = _interval_bars(result) if "effects" in result else [""] * len(rows)
    body = (
        f"<tr>{''.join(_tag('td', cell) for cell in row)}{bar}</tr>"
        for row, bar in zip(rows[:most_rows], bars, strict=False)
    )
    return "\n".join(
        [
            _tag("p", subtitle_of(result)),
            _list(result["warnings"], ' class="warnings"'),
            _list(conclusion["text"] for conclusion in result.get("conclusions", [])[:most_rows]),
            _figure(result) if "edges" in result or edges_of(result) else "",
            f"<table><tr>{''.join(_tag('th', heading) for heading in headings)}</tr>",
            *body,
            f"</table><p>{_tag('small', footnote)}</p>",
        ]
    )


def _figure(result: Document) -> str:
    # As an image, the drawing can neither run anything nor restyle a notebook.
    drawing = picture.draw(result, "svg")
    source = "data:image/svg+xml;base64," + base64.b64encode(drawing).decode()
    # It may shrink to fit the page, but only while its labels stay legible.
    style = f"max-width: 100%; min-width: {0.7 * float(re.findall(rb'width=.([0-9.]+)pt', drawing)[0]):.0f}pt"
    image = f'<img alt="The causal graph" style="{style}" src="{source}">'
    return f"<figure>{image}{_tag('figcaption', picture.legend(result))}</figure>"


def _interval_bars(result: Document) -> list[str]:
    """Draw each interval beside a line at 0. Units differ between pairs, so each pair has its own scale."""
    reach: dict[tuple[str, str], float] = {}
    for row in result["effects"]:
        pair = row["treatment"], row["outcome"]
        reach[pair] = max(reach.get(pair, 0), abs(row["ci_low"] or 0), abs(row["ci_high"] or 0))
    bars = []
    for row in result["effects"]:
        scale = 66 / (reach[row["treatment"], row["outcome"]] or 1)
        low, middle, high = (f"{70 + scale * (row[key] or 0):.1f}" for key in ("ci_low", "effect", "ci_high"))
        marks = f'<path d="M{low} 8H{high}" stroke="#1f5fa8" stroke-width="2"/><circle cx="{middle}" cy="8" r="3"/>'
        zero = '<path d="M70 0V16" stroke="#aab2ba"/>'
        bars.append(f'<td><svg width="140" height="16">{zero}{marks * (row["effect"] is not None)}</svg></td>')
    return bars


def _tag(name: str, text: str) -> str:
    # Notebooks typeset what stands between dollar signs, unless they are in different elements.
    return f"<{name}>{escape(printable(text)).replace('$', '<span>$</span>')}</{name}>"


def _list(items: Iterable[str], attributes: str = "") -> str:
    inner = "".join(_tag("li", item) for item in items)
    return f"<ul{attributes}>{inner}</ul>" if inner else ""
