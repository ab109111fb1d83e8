"""Draws survival curves with their confidence bands, and the numbers at risk beneath them."""

import io
import warnings
from collections.abc import Iterator
from itertools import cycle

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from securefed.names import printable
from securefed.results.picture import NO_METADATA, STYLE
from securefed.results.sections import Curve, CurvesSection

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"
"""Okabe and Ito's palette, which readers with colour blindness can tell apart."""
_DASHES = "solid", "dashed", "dashdot"
_WIDTH, _HEIGHT, _AXIS_HEIGHT, _ROW_HEIGHT = 6.0, 3.2, 0.75, 0.22  # inches
_MOST_CURVES = 12
_NEAREST_TIMES = 0.09
"""How near two numbers at risk may stand, as a share of the axis."""


def draw(section: CurvesSection) -> bytes | None:
    """Return the plot as SVG, or None if there are too many curves to take in."""
    curves, output = section.curves, io.BytesIO()
    if not 0 < len(curves) <= _MOST_CURVES:
        return None
    table_height = _ROW_HEIGHT * len(curves)
    height = _HEIGHT + _AXIS_HEIGHT + table_height
    end, times = section.until or 1, _times_with_room(section)
    with mpl.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG viewer brings its own fonts
        figure = Figure((_WIDTH, height))
        axes = figure.add_axes((0, 1 - _HEIGHT / height, 1, _HEIGHT / height))
        beneath = figure.add_axes((0, 0, 1, table_height / height), sharex=axes)
        for row, (curve, colour, dashes) in enumerate(zip(curves, cycle(_COLOURS), cycle(_DASHES))):
            _curve(axes, curve, colour, dashes)
            for point in (point for point in curve.table if point.time in times):
                beneath.text(point.time, row, f"{point.at_risk:,}", color=colour, ha="center", va="center")

        axes.set(xlim=(-0.04 * end, end), ylim=(_lowest_shown(section), 1.005))
        axes.set(xlabel=printable(section.time[:60]), ylabel=printable(f"without the event ({section.event[:40]})"))
        axes.set_xticks(sorted({0, *times}))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["right", "top"]].set_visible(False)
        if len(curves) > 1:
            axes.legend(axes.lines, [printable(curve.label[:40]) for curve in curves], frameon=False)

        beneath.set_ylim(len(curves) - 0.5, -0.5)
        beneath.set_yticks(range(len(curves)), [printable(curve.label[:40]) for curve in curves])
        beneath.set_title("Number at risk", loc="left", fontsize="medium", pad=3)
        beneath.tick_params(left=False, bottom=False, labelbottom=False, pad=10)
        beneath.spines[:].set_visible(False)
        figure.savefig(output, format="svg", bbox_inches="tight", metadata=NO_METADATA)
    return output.getvalue()


def legend(section: CurvesSection) -> str:
    text = f"Kaplan-Meier curves, with {100 * section.confidence:g}% intervals shaded."
    if _lowest_shown(section):
        text += " The vertical axis does not start at 0."
    return f"{text} {section.test}".strip()


def _times_with_room(section: CurvesSection) -> list[float]:
    times: list[float] = []
    for point in section.curves[0].table:
        if point.time <= section.until and (not times or point.time - times[-1] >= _NEAREST_TIMES * section.until):
            times.append(point.time)
    return times


def _lowest_shown(section: CurvesSection) -> float:
    """Curves that stay high would be hard to tell apart on the whole axis."""
    shown = (low for curve in section.curves for time, (_, low, _) in _drawn_steps(curve) if time <= section.until)
    lowest = min(shown)
    return next(floor for floor in (0.9, 0.8, 0.7, 0.5, 0) if lowest >= floor)


def _drawn_steps(curve: Curve) -> Iterator[tuple[float, tuple[float, float, float]]]:
    """Yield each time at which the curve drops, with the survival and its interval from then on."""
    yield 0, (1, 1, 1)
    for time, step in zip(curve.drops, curve.steps, strict=True):
        yield time, (step.survival or 0, step.ci_low or 0, step.ci_high or 0)


def _curve(axes: Axes, curve: Curve, colour: str, dashes: str) -> None:
    drops, values = zip(*_drawn_steps(curve), strict=True)
    times = [*drops, max(curve.end, drops[-1])]
    survival, low, high = zip(*values, values[-1], strict=True)
    axes.fill_between(times, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    axes.step(times, survival, where="post", color=colour, linestyle=dashes, linewidth=1.4)
