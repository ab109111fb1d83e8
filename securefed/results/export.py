"""Writes a result in the format that the file's name asks for."""

import csv
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path

import networkx as nx

from securefed.errors import InputError, unknown
from securefed.files import PathLike, write_atomically
from securefed.names import listed
from securefed.results.content import kept_apart, without_controls
from securefed.results.replacing import check_replaceable
from securefed.results.result import Result
from securefed.results.sections import Edge, EstimatesSection, GraphSection, TableSection
from securefed.tables.edge_lists import FORMULA_STARTS


def save(result: Result, path: PathLike) -> None:
    _write(path, Path(path).suffix.lower(), writer_for(path)(result))


def save_report(results: Sequence[Result], path: PathLike) -> None:
    """Write one page of several results, such as a baseline table and two effects, with all that they disclosed."""
    if not (results := listed(results)) or not all(isinstance(result, Result) for result in results):
        raise InputError("a report takes one or more results, as the analyses or load_result return them")
    _write(path, ".html", as_html(*results))


def _write(path: PathLike, ending: str, contents: bytes) -> None:
    check_replaceable(path, ending, contents)
    write_atomically(path, contents)


def writer_for(path: PathLike, has_graph: bool = True) -> Callable[[Result], bytes]:
    if (suffix := Path(path).suffix.lower()) not in _WRITERS:
        raise InputError(f"{path}: {unknown('ending', suffix, _WRITERS)}")
    if not has_graph and suffix not in (".json", ".csv", ".html"):
        raise InputError(f"{path}: this result will have no graph; save it as .json, .csv or .html")
    return _WRITERS[suffix]


def as_json(result: Result) -> bytes:
    return (json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n").encode()


def _csv(result: Result) -> bytes:
    """Write the graph's edges, or for a result without a graph its estimates or table."""
    rows: list[Sequence[object]]
    estimates = [section for section in result.sections if isinstance(section, EstimatesSection)]
    if (
        any(row.adjustment_set for section in estimates for row in section.rows)
        and not result.section(GraphSection).edges
    ):
        frame = result.to_frame().dropna(axis=1, how="all")
        frame["adjustment_set"] = frame["adjustment_set"].map(", ".join)
        rows = [list(frame), *frame.astype(object).where(frame.notna(), "").to_numpy().tolist()]
    elif any(isinstance(section, GraphSection) for section in result.sections):
        extra = _columns(graph := result.section(GraphSection))
        rows = [["from", "to", *extra]]
        rows += [[edge.source, edge.target, *map(_attributes(graph, edge).get, extra)] for edge in graph.arcs]
    else:
        table = result.section(TableSection)
        rows = [table.headings, *table.rows]
    text = io.StringIO()
    csv.writer(text).writerows(
        ["'" + cell if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell for cell in row]
        for row in rows
    )
    # Excel needs the byte order mark to read anything but ASCII as UTF-8.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")


def _columns(graph: GraphSection) -> list[str]:
    has_directions = any(edge.direction for edge in graph.edges)
    columns = ["weight", "std_error"] * bool(graph.order) + ["direction", "certainty"] * has_directions
    return columns + ["misfit"] * bool(has_directions or graph.misfits)


def _attributes(graph: GraphSection, edge: Edge) -> dict[str, object]:
    values = {name: graph.is_misfit(edge) if name == "misfit" else getattr(edge, name) for name in _columns(graph)}
    return {name: value for name, value in values.items() if value is not None}


def _graphml(result: Result) -> bytes:
    section, graph, output = result.section(GraphSection), nx.DiGraph(), io.BytesIO()
    names = kept_apart(section.nodes, without_controls)
    graph.add_nodes_from(names.values())
    for edge in section.arcs:
        graph.add_edge(names[edge.source], names[edge.target], **_attributes(section, edge))
    if section.misfits:  # also those that no edge joins
        graph.graph["misfits"] = json.dumps([[names[a], names[b]] for a, b in section.misfits], ensure_ascii=False)
    nx.write_graphml(graph, output)
    return output.getvalue()


def _dot(result: Result) -> bytes:
    section = result.section(GraphSection)
    names = kept_apart(section.nodes, without_controls)

    def quote(name: str) -> str:
        # Graphviz reads backslash escapes and HTML entities even inside quotes.
        return '"' + names[name].replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") + '"'

    lines = [f"  {quote(name)};" for name in section.nodes]
    for edge in section.edges:
        looks = [] if edge.weight is None else [f'label="{edge.weight:.3g}"']
        looks += ["dir=none"] * (not edge.is_directed) + ["style=dotted"] * edge.is_doubtful
        looks += ["color=red"] * section.is_misfit(edge)
        look = f" [{', '.join(looks)}]" if looks else ""
        lines.append(f"  {quote(edge.source)} -> {quote(edge.target)}{look};")
    for a, b in section.unjoined_misfits:
        lines.append(
            f'  {quote(a)} -> {quote(b)} [label="misfit", dir=none, style=dashed, color=red, constraint=false];'
        )
    return "\n".join(["digraph {", *lines, "}\n"]).encode()


# Matplotlib takes a second to import, so these three load it only when they are called.
def _png(result: Result) -> bytes:
    from securefed.results.picture import draw

    return draw(result.section(GraphSection), "png")


def _svg(result: Result) -> bytes:
    from securefed.results.picture import draw

    return draw(result.section(GraphSection), "svg")


def as_html(*results: Result) -> bytes:
    from securefed.results.page import page

    return page(results).encode()


_WRITERS: dict[str, Callable[[Result], bytes]] = {
    ".json": as_json,
    ".csv": _csv,
    ".graphml": _graphml,
    ".dot": _dot,
    ".png": _png,
    ".svg": _svg,
    ".html": as_html,
}
