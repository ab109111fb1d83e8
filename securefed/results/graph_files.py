"""Reads back the GraphML and DOT files that `export.py` writes."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

import networkx as nx

from securefed.errors import InputError
from securefed.results.export import EXACT_NAME

_QUOTED = r'"(?:[^"\\]|\\["\\])*"'
_ATTRIBUTE = rf"(\w+)=({_QUOTED}|\w+)"
_STATEMENT = re.compile(
    rf"(?P<first>{_QUOTED})(?: -> (?P<second>{_QUOTED}))?(?: \[(?P<attributes>{_ATTRIBUTE}(?:, {_ATTRIBUTE})*)\])?;"
)


def read_graphml(data: bytes) -> nx.Graph:
    """Read GraphML. Entities need a document type, so a file that has one is refused before it is parsed."""
    text = _as_text(data)
    if "<!DOCTYPE" in text:
        raise InputError("a GraphML file may not declare a document type or entities; remove its <!DOCTYPE>")
    try:
        graph = nx.parse_graphml(text)
    except (ParseError, nx.NetworkXError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"this is no GraphML file, or it is damaged ({error}); save the graph again") from None
    return _with_exact_names(graph)


def read_dot(data: bytes) -> nx.Graph:
    """Read DOT as we write it, with one node or edge on each line. The rest of the language is refused."""
    lines = [line.strip() for line in _as_text(data).rstrip().split("\n")]
    if lines[0] != "digraph {" or lines[-1] != "}":
        raise _not_our_dot("its first or last line")
    graph = nx.DiGraph()
    for number, line in enumerate(lines[1:-1], start=2):
        statement = _STATEMENT.fullmatch(line)
        if not statement:
            raise _not_our_dot(f"line {number}")
        attributes = {name: _unquoted(value) for name, value in re.findall(_ATTRIBUTE, statement["attributes"] or "")}
        if statement["second"]:
            _add_dot_edge(graph, _unquoted(statement["first"]), _unquoted(statement["second"]), attributes)
        else:
            graph.add_nodes_from([(_unquoted(statement["first"]), attributes)])
    return _with_exact_names(graph)


def _add_dot_edge(graph: nx.DiGraph, source: str, target: str, attributes: Mapping[str, str]) -> None:
    """Take the edge as it is drawn, unless it says what its direction rests on."""
    if attributes.get("label") == "misfit":
        return  # the line joins a pair that failed the fit check, and is no edge
    has_no_arrow = attributes.get("dir") == "none"
    as_drawn = ""
    if attributes.get("style") == "dotted":
        as_drawn = "weak"
    elif has_no_arrow and "label" in attributes:  # only a discovered edge has a weight
        as_drawn = "open"
    direction = attributes.get("direction", as_drawn)
    graph.add_edge(source, target, direction=direction)
    if has_no_arrow:
        graph.add_edge(target, source, direction=direction)


def _unquoted(text: str) -> str:
    if not text.startswith('"'):
        return text
    return re.sub(r"\\(.)", r"\1", text[1:-1]).replace("&amp;", "&")


def _not_our_dot(where: str) -> InputError:
    return InputError(
        f"only a DOT file that securefed wrote can be read, and this one differs in {where}; give a CSV file with the "
        "columns 'from' and 'to'"
    )


def _as_text(data: bytes) -> str:
    """Refuse NUL too, since an XML parser would take it as a sign of UTF-16, and read another text than we checked."""
    try:
        text = data.decode("utf-8-sig")
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("the file's text is not in UTF-8; save it in that encoding")
    return text


def _with_exact_names(graph: Any) -> nx.Graph:
    encoded = nx.get_node_attributes(graph, EXACT_NAME)
    return nx.relabel_nodes(graph, {node: unquote(str(name)) for node, name in encoded.items()})
