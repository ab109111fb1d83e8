"""Draws a result's graph as SVG or PNG."""

import io
import math
import re
import warnings
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from securefed.errors import quoted, warn
from securefed.names import printable
from securefed.results.arrangement import Point, arrange
from securefed.results.content import kept_apart
from securefed.results.sections import Edge, EffectCurve, GraphSection

_MOST_ARROWS = 160  # more arrows hide each other, and a matrix reads better
_LONGEST_LABEL, _FONT_SIZE, _NODE_HEIGHT = 32, 10, 20
_POSITIVE, _NEGATIVE, _PLAIN, _OPEN = "#1f5fa8", "#c4501b", "#3c4650", "#8a6fb3"
_CURVED = "#14805e"
_PANEL_WIDTH, _PANEL_HEIGHT, _PANELS_IN_A_ROW, _MOST_PANELS = 2.3, 1.9, 4, 24  # sizes in inches
_BAND: dict[str, Any] = {"color": "#f9c4d3", "linewidth": 5, "zorder": 0}
_PURPLE = "Purple edges have no known direction."
NO_METADATA = dict.fromkeys(["Creator", "Date", "Format", "Type"])
# Without the first two settings, a name such as $x^$ would be typeset as mathematics.
STYLE = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "securefed",
    "font.size": _FONT_SIZE,
}


def draw(graph: GraphSection, kind: Literal["svg", "png"]) -> bytes:
    edges, output = graph.edges, io.BytesIO()
    labels = kept_apart(graph.nodes, _label)
    with mpl.rc_context(STYLE), warnings.catch_warnings(record=True) as caught:  # type: ignore[arg-type]
        warnings.filterwarnings("always", "Glyph .* missing")
        figure = _arrows(graph, edges, labels) if len(edges) <= _MOST_ARROWS else _matrix(graph, labels)
        _add_curves(figure, graph.curves[:_MOST_PANELS], labels)
        if doubts := _doubts(graph, len(edges) > _MOST_ARROWS):
            figure.text(0, 1 + 0.25 / figure.get_figheight(), "\n".join(doubts), size=8, color=_PLAIN)
        metadata = NO_METADATA if kind == "svg" else None
        dpi = min(150, 8000 / max(figure.get_size_inches()))
        figure.savefig(output, format=kind, dpi=dpi, bbox_inches="tight", metadata=metadata)
    lacking = {chr(int(code)) for warning in caught for code in re.findall(r"^Glyph (\d+)", str(warning.message))}
    names = [name for name, label in labels.items() if lacking.intersection(label)]
    if names and kind == "png":  # an SVG viewer brings its own fonts
        warn(f"the picture's font lacks characters of {quoted(names)}, which show as boxes; save it as .svg or .html")
    return output.getvalue()


def legend(graph: GraphSection) -> str:
    is_matrix = len(graph.edges) > _MOST_ARROWS
    sentences = ["A mark is an edge from its row to its column." if is_matrix else "Arrows run from cause to effect."]
    colours = "Blue is a positive weight, orange a negative one." if graph.order else _PURPLE
    if graph.curves:
        colours += " Green is a curved effect, which is drawn below with its 95% interval."
    return " ".join([*sentences, colours])


def _doubts(graph: GraphSection, is_matrix: bool) -> list[str]:
    """Explain the marks of doubt. The text goes into the picture itself, which may be shared without its page."""
    doubtful, misfit = ("A dot", "A pink cross") if is_matrix else ("A dotted arrow", "A pink band")
    sentences = []
    if any(edge.is_doubtful for edge in graph.edges):
        sentences.append(f"{doubtful}: the direction is in doubt.")
    if any(edge.direction == "open" for edge in graph.edges):
        sentences.append(_PURPLE)
    if len(graph.curves) > _MOST_PANELS:
        sentences.append(f"Only the first {_MOST_PANELS} of {len(graph.curves)} curves are drawn.")
    if graph.misfits:
        sentences.append(f"{misfit}: the model does not fit that pair.")
    return sentences


def _label(name: str) -> str:
    text, half = printable(name), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[:half]}…{text[1 - half :]}"


def _add_curves(figure: Figure, curves: Sequence[EffectCurve], labels: dict[str, str]) -> None:
    """Draw each curved effect in a panel under the graph. Saving the figure then extends it to include them."""
    width, height = figure.get_size_inches()
    first_left = (width - min(len(curves), _PANELS_IN_A_ROW) * _PANEL_WIDTH) / 2 + 0.6
    for number, curve in enumerate(curves):
        row, column = divmod(number, _PANELS_IN_A_ROW)
        left, bottom = first_left + column * _PANEL_WIDTH, 0.3 - (row + 1) * _PANEL_HEIGHT
        axes = figure.add_axes(
            (left / width, bottom / height, (_PANEL_WIDTH - 0.8) / width, (_PANEL_HEIGHT - 0.7) / height)
        )
        changes, margins = np.array(curve.changes), 1.96 * np.array(curve.std_errors)
        axes.fill_between(curve.values, changes - margins, changes + margins, color=_CURVED, alpha=0.2, linewidth=0)
        axes.plot(curve.values, changes, color=_CURVED, linewidth=1.4)
        axes.set_xlabel(labels[curve.cause], size=8)
        axes.set_ylabel(f"change in\n{labels[curve.effect]}", size=8)
        axes.tick_params(labelsize=7)
        axes.spines[["right", "top"]].set_visible(False)


def _colour(graph: GraphSection, edge: Edge) -> str:
    if not edge.is_directed:
        return _OPEN
    if graph.is_curved(edge):
        return _CURVED
    if edge.weight is None:
        return _PLAIN
    return _POSITIVE if edge.weight > 0 else _NEGATIVE


def _arrows(graph: GraphSection, edges: list[Edge], labels: dict[str, str]) -> Figure:
    font = mpl.font_manager.FontProperties(size=_FONT_SIZE)
    widths = {
        name: 16 + text_to_path.get_text_width_height_descent(labels[name], font, False)[0] for name in graph.nodes
    }
    layout = arrange(widths, edges)
    corners = [
        (x + side * widths[name] / 2, y + side * _NODE_HEIGHT / 2)
        for name, (x, y) in layout.nodes.items()
        for side in (-1, 1)
    ]
    points = np.array(corners + [point for route in layout.routes for point in route])
    (left, top), (right, bottom) = points.min(axis=0) - 4, points.max(axis=0) + 4
    figure = Figure(((right - left) / 72, (bottom - top) / 72))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    ports = _ports(layout.routes, {place: widths[name] for name, place in layout.nodes.items()})
    for edge, route in zip(edges, ports, strict=True):
        _draw_edge(axes, graph, edge, route)
    for pair in graph.unjoined_misfits:
        first, second = sorted(map(layout.nodes.__getitem__, pair))
        # Bowed, so that it does not run behind the boxes between its ends.
        bow = f"arc3,rad={min(0.5, 50 / math.dist(first, second))}"
        axes.add_patch(FancyArrowPatch(first, second, arrowstyle="-", connectionstyle=bow, clip_on=False, **_BAND))
    for name, (x, y) in layout.nodes.items():
        corner, fill = (x - widths[name] / 2, y - _NODE_HEIGHT / 2), "#fdeeb8" if name in graph.marked else "#f3f6f9"
        style = "round,pad=0,rounding_size=5"
        axes.add_patch(FancyBboxPatch(corner, widths[name], _NODE_HEIGHT, style, facecolor=fill, edgecolor=_PLAIN))
        axes.text(x, y, labels[name], ha="center", va="center_baseline")
    return figure


def _ports(routes: list[list[Point]], widths: dict[Point, float]) -> list[list[Point]]:
    """Spread the ends of the edges along each box, so that arrowheads do not cover each other."""
    moved = [list(route) for route in routes]
    for end, neighbour, side in ((0, 1, 1), (-1, -2, -1)):
        for (x, y), width in widths.items():
            here = sorted((route[neighbour][0], number) for number, route in enumerate(routes) if route[end] == (x, y))
            step = min(8, (width - 6) / max(len(here), 1))
            for place, (_, number) in enumerate(here):
                moved[number][end] = x + step * (place - (len(here) - 1) / 2), y + side * _NODE_HEIGHT / 2
    return moved


def _draw_edge(axes: Axes, graph: GraphSection, edge: Edge, route: list[Point]) -> None:
    points = [route[0]]
    for (x0, y0), (x1, y1) in pairwise(route):
        points += [(x0, (y0 + y1) / 2), (x1, (y0 + y1) / 2 - 4), (x1, y1)]
    path = Path(points, [Path.MOVETO] + [Path.CURVE4] * (len(points) - 1))
    style, dashes = "-", "dashed"
    if edge.is_directed:
        style = "-|>"
        dashes = "dotted" if edge.is_doubtful else "solid"
    if graph.is_misfit(edge):
        axes.add_patch(FancyArrowPatch(path=path, arrowstyle="-", **_BAND))
    axes.add_patch(
        FancyArrowPatch(path=path, arrowstyle=style, mutation_scale=10, color=_colour(graph, edge), linestyle=dashes)
    )


def _matrix(graph: GraphSection, labels: dict[str, str]) -> Figure:
    names, colours = graph.order or graph.nodes, ["white", _POSITIVE, _NEGATIVE, _PLAIN, _OPEN, _CURVED]
    marks, place = np.zeros((len(names), len(names))), {name: position for position, name in enumerate(names)}
    for edge in graph.arcs:
        marks[place[edge.source], place[edge.target]] = colours.index(_colour(graph, edge))
    figure = Figure((0.18 * len(names),) * 2)
    axes = figure.add_axes((0, 0, 1, 1), xlabel="effect", ylabel="cause")
    axes.imshow(marks, ListedColormap(colours), vmin=0, vmax=len(colours) - 1, interpolation="none")
    doubtful = [(edge.source, edge.target) for edge in graph.edges if edge.is_doubtful]
    for pairs, marker, colour in ((doubtful, ".", "white"), (graph.misfits, "x", "#f0508c")):
        axes.scatter([place[b] for _, b in pairs], [place[a] for a, _ in pairs], 30, colour, marker=marker)
    for axis, rotation in ((axes.xaxis, 90), (axes.yaxis, 0)):
        axis.set_ticks(range(len(names)), [labels[name] for name in names], rotation=rotation)
        axis.set_ticks(np.arange(len(names) + 1) - 0.5, minor=True)
    axes.grid(which="minor", color="#e3e7eb")
    axes.tick_params(which="both", length=0)
    return figure
