"""Writes a result in the format that the file's name asks for."""

import csv
import io
import json
import urllib.parse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from securefed.errors import InputError, unknown
from securefed.files import PathLike, write_atomically
from securefed.names import without_controls
from securefed.results.content import kept_apart
from securefed.results.presentable import Presentable
from securefed.results.replacing import check_replaceable
from securefed.results.sections import CurvesSection, Edge, EstimatesSection, GraphSection, TableSection
from securefed.tables.edge_lists import FORMULA_STARTS

if TYPE_CHECKING:
    import pandas as pd

EXACT_NAME = "column"
"""The attribute that holds a node's name in percent-encoding, if GraphML or DOT has to show the name in another way."""


def save(result: Presentable, path: PathLike) -> None:
    _write(path, Path(path).suffix.lower(), writer_for(path)(result))


def save_page(results: Sequence[Presentable], path: PathLike) -> None:
    _write(path, ".html", as_html(*results))


def _write(path: PathLike, ending: str, contents: bytes) -> None:
    check_replaceable(path, ending, contents)
    write_atomically(path, contents)


def writer_for(path: PathLike, has_graph: bool = True) -> Callable[[Presentable], bytes]:
    """Return the writer for this file name's ending. Call it before an analysis, to refuse a bad name early."""
    suffix = Path(path).suffix.lower()
    if suffix not in _WRITERS:
        raise InputError(f"{path}: {unknown('ending', suffix, _WRITERS)}")
    if not has_graph and suffix not in (".json", ".csv", ".html"):
        raise InputError(f"{path}: this result will have no graph; save it as .json, .csv or .html")
    return _WRITERS[suffix]


def as_json(result: Presentable) -> bytes:
    return (json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n").encode()


def _csv(result: Presentable) -> bytes:
    """Write the graph's edges or, for a result without a graph, its estimates, its curves or its table."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in _csv_rows(result):
        writer.writerow(map(_not_a_formula, row))
    # Excel needs the byte order mark to read anything but ASCII as UTF-8.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def _csv_rows(result: Presentable) -> list[Sequence[object]]:
    """Return the headings, and then the rows."""
    if any(isinstance(section, CurvesSection) for section in result.sections):
        return _frame_rows(result.to_frame())
    if not any(isinstance(section, GraphSection) for section in result.sections):
        table = result.section(TableSection)
        return [table.headings, *table.rows]
    graph = result.exported_graph
    estimates = [row for section in result.sections if isinstance(section, EstimatesSection) for row in section.rows]
    if not graph.edges and any(row.adjustment_set for row in estimates):
        frame = result.to_frame().dropna(axis=1, how="all")
        frame["adjustment_set"] = frame["adjustment_set"].map(", ".join)
        return _frame_rows(frame)
    names = _attribute_names(graph)
    rows: list[Sequence[object]] = [["from", "to", *names]]
    for edge in graph.arcs:
        rows.append([edge.source, edge.target, *map(_attributes(graph, edge).get, names)])
    return rows


def _frame_rows(frame: "pd.DataFrame") -> list[Sequence[object]]:
    return [list(frame), *frame.astype(object).where(frame.notna(), "").to_numpy().tolist()]


def _not_a_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS):
        return "'" + cell
    return cell


def _attribute_names(graph: GraphSection) -> list[str]:
    """List what an exported graph says of each edge."""
    has_directions = any(edge.direction for edge in graph.edges)
    names = []
    if graph.order:
        names += ["weight", "std_error"]
    if has_directions:
        names += ["direction", "certainty"]
    if has_directions or graph.misfits:
        names.append("misfit")
    if graph.curves:
        names.append("curved")
    return names


def _attributes(graph: GraphSection, edge: Edge) -> dict[str, object]:
    known = msgspec.structs.asdict(edge) | {"misfit": graph.is_misfit(edge), "curved": graph.is_curved(edge)}
    return {name: known[name] for name in _attribute_names(graph) if known[name] is not None}


def _exact_name(name: str, shown: str) -> dict[str, str]:
    """Return the attributes from which a reader can restore a node's name."""
    return {} if shown == name else {EXACT_NAME: urllib.parse.quote(name, errors="replace")}


def _graphml(result: Presentable) -> bytes:
    import networkx as nx

    section = result.exported_graph
    graph, output = nx.DiGraph(), io.BytesIO()
    names = kept_apart(section.nodes, without_controls)
    graph.add_nodes_from((shown, _exact_name(name, shown)) for name, shown in names.items())
    for edge in section.arcs:
        graph.add_edge(names[edge.source], names[edge.target], **_attributes(section, edge))
    if section.misfits:  # listed for the whole graph, since a pair may fail without an edge between them
        graph.graph["misfits"] = json.dumps([[names[a], names[b]] for a, b in section.misfits], ensure_ascii=False)
    nx.write_graphml(graph, output)
    return output.getvalue()


def _dot(result: Presentable) -> bytes:
    section = result.exported_graph
    names = kept_apart(section.nodes, without_controls)

    def quote(name: str) -> str:
        # Graphviz reads backslash escapes and HTML entities even inside quotes.
        return '"' + names[name].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'

    lines = []
    for name, shown in names.items():
        exact = "".join(f' [{attribute}="{value}"]' for attribute, value in _exact_name(name, shown).items())
        lines.append(f"  {quote(name)}{exact};")
    for edge in section.edges:
        styles = []
        if edge.weight is not None:
            styles.append(f'label="{edge.weight:.3g}"')
        elif section.is_curved(edge):
            styles.append('label="curved"')
        if not edge.is_directed:
            styles.append("dir=none")
        if edge.is_doubtful:
            styles.append("style=dotted")
        if section.is_misfit(edge):
            styles.append("color=red")
        if edge.direction:
            styles.append(f"direction={edge.direction}")
        look = f" [{', '.join(styles)}]" if styles else ""
        lines.append(f"  {quote(edge.source)} -> {quote(edge.target)}{look};")
    for a, b in section.unjoined_misfits:
        lines.append(
            f'  {quote(a)} -> {quote(b)} [label="misfit", dir=none, style=dashed, color=red, constraint=false];'
        )
    return "\n".join(["digraph {", *lines, "}\n"]).encode()


# Matplotlib takes a second to import, so the functions below load it only when they are called.
def _png(result: Presentable) -> bytes:
    from securefed.results.picture import draw

    return draw(result.section(GraphSection), "png")


def _svg(result: Presentable) -> bytes:
    from securefed.results.picture import draw

    return draw(result.section(GraphSection), "svg")


def as_html(*results: Presentable) -> bytes:
    from securefed.results.page import page

    return page(results).encode()


def for_notebook(result: Presentable) -> str:
    from securefed.results.page import fragment

    return fragment(result)


_WRITERS: dict[str, Callable[[Presentable], bytes]] = {
    ".json": as_json,
    ".csv": _csv,
    ".graphml": _graphml,
    ".dot": _dot,
    ".png": _png,
    ".svg": _svg,
    ".html": as_html,
}
