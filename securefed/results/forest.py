"""Draws estimates and their intervals as a forest plot."""

import io
import warnings
from itertools import groupby

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from securefed.names import printable
from securefed.results.content import number, on_scale
from securefed.results.picture import NO_METADATA, STYLE
from securefed.results.sections import Estimate, EstimatesSection

_MOST_PANELS, _MOST_ROWS = 8, 40
_WIDTH, _ROW_HEIGHT, _AXIS_HEIGHT = 5.0, 0.3, 0.75  # inches
_OVERALL, _CONDITIONAL = "#a9c4e4", "#1f5fa8"


def draw(section: EstimatesSection) -> bytes | None:
    """Return the plot as SVG, or None if there are no estimates or too many to take in.

    Each pair of a treatment and an outcome gets its own axis, because their units differ.
    """
    drawn = [
        row for row in section.rows if row.effect is not None and not (row.is_undetected and row.overall_low is None)
    ]
    panels = [list(rows) for _, rows in groupby(drawn, lambda row: (row.treatment, row.outcome))]
    if not 0 < len(panels) <= _MOST_PANELS or len(drawn) > _MOST_ROWS:
        return None
    height, output = _ROW_HEIGHT * len(drawn) + _AXIS_HEIGHT * len(panels), io.BytesIO()
    with mpl.rc_context(STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # an SVG viewer brings its own fonts
        figure, top = Figure((_WIDTH, height)), height
        for rows in panels:
            panel_height = _ROW_HEIGHT * len(rows)
            top -= panel_height
            _panel(figure.add_axes((0, top / height, 1, panel_height / height)), section, rows)
            top -= _AXIS_HEIGHT
        figure.savefig(output, format="svg", bbox_inches="tight", metadata=NO_METADATA)
    return output.getvalue()


def legend(section: EstimatesSection) -> str:
    has_overall = any(
        row.overall_low not in (None, row.ci_low) or row.overall_high not in (None, row.ci_high) for row in section.rows
    )
    bars = "Lines are the intervals"
    if has_overall:
        bars = "Pale bars are the overall intervals, and lines the intervals given the graph"
    return f"{bars}, at {100 * section.confidence:g}%. The dashed line is no effect."


def _panel(axes: Axes, section: EstimatesSection, rows: list[Estimate]) -> None:
    def at(*values: float | None) -> list[float]:
        """Return where these effects lie on the axis, without any that are unknown."""
        places = (on_scale(section.scale, value) for value in values)
        return [place for place in places if place is not None]

    axes.axvline(*at(0), color="#59636e", linestyle="dashed", linewidth=0.8)
    for place, row in enumerate(rows):
        if (row.overall_low, row.overall_high) != (row.ci_low, row.ci_high) and row.overall_low is not None:
            axes.plot(
                at(row.overall_low, row.overall_high), [place] * 2, color=_OVERALL, linewidth=7, solid_capstyle="butt"
            )
        axes.plot(at(row.ci_low, row.ci_high), [place] * 2, color=_CONDITIONAL, linewidth=1.6)
        axes.plot(
            at(row.effect),
            [place],
            "s",
            color=_CONDITIONAL,
            markerfacecolor="white" if row.is_undetected else _CONDITIONAL,
        )
        ends = at(row.ci_low, row.ci_high) if row.overall_low is None else at(row.overall_low, row.overall_high)
        value = "not detected" if row.is_undetected else number(on_scale(section.scale, row.effect), 3)
        text = f"{value} ({number(ends[0], 3)} to {number(ends[1], 3)})"
        axes.text(1.03, place, text, transform=axes.get_yaxis_transform(), va="center")
    labels = [_row_label(row, is_only_row=len(rows) == 1) for row in rows]
    axes.set_yticks(range(len(rows)), [printable(label)[:40] for label in labels])
    axes.set(
        ylim=(len(rows) - 0.5, -0.5),
        xlabel=printable(f"{section.scale} of {rows[0].treatment[:30]} on {rows[0].outcome[:30]}"),
    )
    axes.margins(x=0.08)
    axes.tick_params(left=False)
    axes.spines[["left", "right", "top"]].set_visible(False)
    if section.scale != "effect":
        axes.set_xscale("log")
        low, high = axes.get_xlim()
        if high < 4 * low:
            ticks = MaxNLocator(6, steps=[1, 2, 5, 10]).tick_values(low, high)
        else:
            ticks = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,)).tick_values(low, high)
        axes.set_xticks(
            sorted({1.0, *(round(tick, 12) if tick > 1e-6 else tick for tick in ticks if low <= tick <= high)})
        )
        axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))


def _row_label(row: Estimate, is_only_row: bool) -> str:
    if row.label:
        return row.label
    if is_only_row:
        return ""
    if not row.std_error:
        return "no path"
    return f"given {', '.join(row.adjustment_set) or 'nothing'}"
