"""Render matplotlib charts as SVG. Text stays text, so the browser draws it with the reader's fonts."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

Point = tuple[float, float]

_MAX_LABELLED_POINTS = 20
_MAX_MARKED_POINTS = 29


def render_line_chart(series: Mapping[str, Sequence[Point]], x_label: str, y_label: str) -> str:
    def draw_lines(axes: Axes) -> None:
        for name, points in series.items():
            if points:
                marker = "o" if len(points) <= _MAX_MARKED_POINTS else None
                axes.plot(*zip(*points, strict=True), label=name, marker=marker)

    return _render_svg(draw_lines, x_label, y_label)


def render_scatter_plot(
    points: Mapping[str, Point], paper_points: Mapping[str, Point], x_label: str, y_label: str, diagonal: bool = False
) -> str:
    """Plot labelled `points` over `paper_points`, on logarithmic axes. `diagonal` adds the line y = x."""

    def draw_points(axes: Axes) -> None:
        for name, series, colour in (("the paper (large-v3)", paper_points, "#c9bd9a"), ("ours", points, "C0")):
            if positive_points := [point for point in series.values() if min(point) > 0]:
                x_values, y_values = zip(*positive_points, strict=True)
                axes.scatter(x_values, y_values, label=name, color=colour, s=22)
        if len(points) <= _MAX_LABELLED_POINTS:
            for label, point in points.items():
                axes.annotate(label, point, xytext=(4, 4), textcoords="offset points", fontsize=8)
        if axes.collections:
            axes.set(xscale="log", yscale="log")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
                axis.set_major_formatter(StrMethodFormatter("{x:g}"))
                axis.set_minor_formatter(NullFormatter())
            if diagonal:
                axes.axline((10, 10), (20, 20), color="grey", linewidth=0.8)

    return _render_svg(draw_points, x_label, y_label)


def render_box_plot(groups: Mapping[str, Sequence[float]], x_label: str) -> str:
    """Plot a horizontal box and the individual values of each non-empty group, the first at the top."""

    def draw_boxes(axes: Axes) -> None:
        rows = {name: values for name, values in reversed(list(groups.items())) if values}
        if rows:
            axes.boxplot(list(rows.values()), orientation="horizontal", tick_labels=list(rows), showfliers=False)
        for row_number, values in enumerate(rows.values(), 1):
            axes.scatter(values, [row_number] * len(values), s=12, color="C0", alpha=0.5)

    return _render_svg(draw_boxes, x_label, "")


def _render_svg(draw_axes: Callable[[Axes], None], x_label: str, y_label: str) -> str:
    buffer = io.StringIO()
    with (
        rc_context({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9}),
        # matplotlib warns of glyphs that its own fonts lack.
        warnings.catch_warnings(action="ignore"),
    ):
        figure = Figure((4.1, 3.1), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        draw_axes(axes)
        legend_handles, _ = axes.get_legend_handles_labels()
        if len(legend_handles) > 1:
            axes.legend(frameon=False, ncols=2, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    document = buffer.getvalue()
    return document[document.index("<svg") :]
