"""Writes a result in the format that the file's name asks for."""

import csv
import io
import json
from collections.abc import Callable
from pathlib import Path

import networkx as nx

from securefed.errors import InputError, unknown
from securefed.files import PathLike, write_atomically
from securefed.report.content import Document, arcs_of, edges_of, printable
from securefed.tables.edge_lists import FORMULA_STARTS


def save(result: Document, path: PathLike) -> None:
    write_atomically(path, writer_for(path)(result))


def writer_for(path: PathLike) -> Callable[[Document], bytes]:
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise InputError(f"{path}: {unknown('ending', suffix, _WRITERS)}")
    return _WRITERS[suffix]


def as_json(result: Document) -> bytes:
    return (json.dumps(result, indent=2, allow_nan=False) + "\n").encode()


def _edge_list(result: Document) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    extra = ["weight", "std_error"] if "edges" in result else []
    writer.writerow(["from", "to", *extra])
    for edge in arcs_of(result):
        ends = ["'" + name if name.startswith(FORMULA_STARTS) else name for name in (edge.source, edge.target)]
        writer.writerow([*ends, *(getattr(edge, column) for column in extra)])
    # Excel needs the byte order mark to read anything but ASCII as UTF-8.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def _graphml(result: Document) -> bytes:
    graph, output = nx.DiGraph(), io.BytesIO()
    graph.add_nodes_from(map(printable, result["variables"]))
    for edge in arcs_of(result):
        known = {name: value for name in ("weight", "std_error") if (value := getattr(edge, name)) is not None}
        graph.add_edge(printable(edge.source), printable(edge.target), **known)
    nx.write_graphml(graph, output)
    return output.getvalue()


def _dot(result: Document) -> bytes:
    def quote(name: str) -> str:
        # Graphviz reads backslash escapes and HTML entities even inside quotes.
        return '"' + printable(name).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'

    lines = [f"  {quote(name)};" for name in result["variables"]]
    for edge in edges_of(result):
        look = f' [label="{edge.weight:.3g}"]' if edge.weight is not None else "" if edge.is_directed else " [dir=none]"
        lines.append(f"  {quote(edge.source)} -> {quote(edge.target)}{look};")
    return "\n".join(["digraph {", *lines, "}\n"]).encode()


# Matplotlib takes a second to import, so these three load it only when they are called.
def _png(result: Document) -> bytes:
    from securefed.report.picture import draw

    return draw(result, "png")


def _svg(result: Document) -> bytes:
    from securefed.report.picture import draw

    return draw(result, "svg")


def as_html(result: Document) -> bytes:
    from securefed.report.page import page

    return page(result).encode()


_WRITERS = {
    ".json": as_json,
    ".csv": _edge_list,
    ".graphml": _graphml,
    ".dot": _dot,
    ".png": _png,
    ".svg": _svg,
    ".html": as_html,
}
