"""Static charts, drawn with Matplotlib: the Pareto plot of runs, and the curves of an evaluation."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from io import BytesIO, StringIO
from itertools import cycle, product
from math import ceil, floor, log10
from textwrap import fill, shorten
from typing import Any, NamedTuple

import matplotlib.style
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.scale import SymmetricalLogScale
from matplotlib.text import Text
from matplotlib.transforms import Bbox

from nas.report import formatting as fmt
from nas.report.plot_data import GREY, PALETTE, RED, CostAxis, PlotData, PlotPoint, PointKind, Score
from nas.scoring.evaluation_results import ClassCurves, LesionDetection, ModelResult, Points

_PNG_DPI = 250
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8ebef",
    "grid.linewidth": 0.5,
    "figure.labelsize": 8,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a `$` in a user's name is not mathtext
    "svg.hashsalt": "nas",  # makes SVG output reproducible
}
_MARKERS: dict[PointKind, dict[str, Any]] = {
    "trial": {"marker": "o", "ms": 3, "alpha": 0.28, "mew": 0, "zorder": 2},
    "trial_front": {"marker": "o", "ms": 4.5, "mew": 0, "zorder": 4},
    "finalist": {"marker": "o", "ms": 4.5, "mfc": "white", "mew": 0.9, "zorder": 3},
    "front": {"marker": "o", "ms": 6.5, "mec": "white", "mew": 0.7, "zorder": 5},
    "reference": {"marker": "D", "ms": 5.5, "mec": "white", "mew": 0.7, "zorder": 4},
    "rival": {"marker": "*", "ms": 14, "mec": "white", "mew": 0.5, "zorder": 4},
    "over_budget": {"marker": "X", "ms": 7.5, "mec": "white", "mew": 0.5, "zorder": 4},
}
_SCALING_CURVE_STYLE: dict[str, Any] = {"ls": (0, (3, 1.5)), "lw": 0.9, "zorder": 2.5}
_LEADER_LINE_STYLE = {"arrowstyle": "-", "color": GREY, "linewidth": 0.4, "shrinkA": 0, "shrinkB": 3}
_LABEL_BACKGROUND = {"facecolor": "white", "alpha": 0.75, "linewidth": 0, "pad": 0.5}
# A label's offset from its point in typographic points, and its horizontal and vertical alignment. Nearest first.
_LABEL_OFFSETS = [
    (x * scale, y * scale, "right" if x < 0 else "left", "bottom" if y > 0 else "top")
    for scale, (x, y) in product((1.2, 3, 5), ((-2.5, 4), (2.5, -5), (2.5, 4), (-2.5, -5)))
]
_TICK_MANTISSAS = ([n / 10 for n in range(10, 100)], [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8], [1, 2, 3, 5], [1, 2, 5], [1])
_MAX_TICKS = 8
_UNIT_BOUNDS = (-0.02, 1.02)

_LabelPosition = tuple[tuple[float, float], tuple[float, float, str, str]]  # an anchor in data units, and an offset
_PanelPoint = tuple[PlotPoint, float, Score]  # with its cost and score in one panel


class Series(NamedTuple):
    """One line of a chart, with a marker at its operating point if it has one, and else at each point."""

    points: Points
    operating_point: tuple[float, float] | None = None
    drawstyle: str = "default"


@contextmanager
def _use_style() -> Iterator[None]:
    """Apply `_STYLE` over Matplotlib's defaults, ignoring the user's settings, and suppress missing-glyph warnings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in a non-Latin script must not fail
        yield


def render_pareto_plot(plot: PlotData) -> dict[str, bytes]:
    """Return the contents of the PNG and SVG files of `plot`, under the keys `png` and `svg`."""
    images = {}
    with _use_style():
        figure = draw_pareto_plot(plot)
        for suffix, metadata in (("png", {}), ("svg", {"Date": None})):
            buffer = BytesIO()
            figure.savefig(buffer, format=suffix, dpi=_PNG_DPI, metadata=metadata)
            images[suffix] = buffer.getvalue()
    return images


def draw_pareto_plot(plot: PlotData) -> Figure:
    """Return a 7.2-inch-wide figure of the overall score against `plot.default_axis`, with one panel per split.

    Warnings and omitted networks are listed above the panels. If `plot` has no cost axis, a message replaces the
    panels.
    """
    figure = Figure(figsize=(7.2, 4.8), layout="constrained")
    FigureCanvasAgg(figure)
    key = plot.default_axis
    caveats = [fmt.SIMULATED_WARNING if plot.simulated else "", *plot.warnings, plot.omissions[key][0] if key else ""]
    if any(caveats):
        figure.suptitle(fill(" ".join(filter(None, caveats)), 120), x=0.01, ha="left", color=RED, fontsize=8)
    if key is None:
        figure.text(0.5, 0.5, "No trial has a score yet.", ha="center", color=GREY, fontsize=11)
        return figure
    subfigure = figure.add_subfigure(figure.add_gridspec()[0])
    panels = subfigure.subplots(1, len(plot.panel_titles), sharex=True, sharey=True, squeeze=False)[0]
    points = {split: _select_points(plot, key, split) for split in plot.panel_titles}
    for panel, (split, title) in zip(panels, plot.panel_titles.items(), strict=True):
        _draw_axes(panel, title, plot.cost_axes[key], plot.score_axes[0].bounds)
        _draw_points(panel, plot, points[split], step_axis=key if split == "validation" else None)
    panels[0].set_ylabel(fill(shorten(plot.score_axes[0].title, 90), 45))
    subfigure.supxlabel(plot.cost_axes[key].title)
    _draw_legend(figure, plot, {point.kind for panel_points in points.values() for point, _, _ in panel_points})
    # Label placement measures the final layout, so compute the layout and then freeze it.
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for panel, split in zip(panels, plot.panel_titles, strict=True):
        _draw_labels(panel, plot, points[split], split)
    return figure


def _select_points(plot: PlotData, key: str, split: str) -> list[_PanelPoint]:
    """Return (point, cost, overall score) for each point of `plot` that has a score and the cost `key` on `split`.

    A point is one network's marker. `key` is a key of `COST_LABELS`, and `split` is `validation` or `test`.
    """
    points = [point for point in plot.points if split in point.scores and key in point.costs[split]]
    return [(point, point.costs[split][key], score) for point in points if (score := point.scores[split][0])]


def _get_colour(plot: PlotData, run_index: int, kind: PointKind) -> str:
    """Return the colour that `plot` assigns to `kind` if any, and else the colour of the run at `run_index`."""
    return plot.kind_colours.get(kind, plot.runs[run_index].colour)


def _draw_axes(panel: Axes, title: str, axis: CostAxis, score_bounds: tuple[float, float]) -> None:
    """Set the title, scales and ticks of `panel`, draw the limits of `axis`, and shade the costs above the highest."""
    panel.set(title=title, xscale="log", xlim=axis.bounds, ylim=score_bounds)
    ticks = _compute_log_ticks(*axis.bounds)
    panel.set_xticks(ticks, [fmt.format_si(tick) for tick in ticks])
    panel.minorticks_off()
    panel.set_yticks([tick for tick in panel.get_yticks() if max(0, score_bounds[0]) <= tick <= 1.0001])
    panel.set_ylim(score_bounds)
    max_cost = axis.bounds[1]
    if axis.limits and axis.limits[-1][0] < max_cost:
        panel.axvspan(axis.limits[-1][0], max_cost, color=RED, alpha=0.05, lw=0)
    for limit, label in axis.limits:
        if limit < max_cost:
            panel.axvline(limit, color=RED, lw=0.9, ls=(0, (4, 2)))
        if label:
            text = label if limit < max_cost else f"{label}, off the axis"
            anchor = (min(limit, max_cost), 0.13)
            annotation = panel.annotate(text, anchor, (-2, 0), ("data", "axes fraction"), "offset points")
            annotation.set(annotation_clip=False, in_layout=False, rotation=90, ha="right", va="bottom")
            annotation.set(color=RED)


def _compute_log_ticks(low: float, high: float) -> list[float]:
    """Return the densest set of at most `_MAX_TICKS` round values from `low` to `high`, in ascending order.

    If even the powers of ten exceed that count, they are all returned. `low` must be positive.
    """
    decades = [10.0**power for power in range(floor(log10(low)), ceil(log10(high)) + 1)]
    for mantissas in _TICK_MANTISSAS:
        ticks = [mantissa * decade for decade in decades for mantissa in mantissas if low <= mantissa * decade <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    return ticks


def _draw_points(panel: Axes, plot: PlotData, points: Sequence[_PanelPoint], *, step_axis: str | None) -> None:
    """Draw on `panel` the markers and intervals of `points`, and a curve through each run's unpruned networks.

    A run's front is joined by a step line if its cost axis is `step_axis`; None draws no step line. Dominated finalists
    have no interval.
    Each of `points` is (a network's marker, its cost, its score).
    """
    for run_index, run in enumerate(plot.runs):
        run_points = [entry for entry in points if entry[0].run_index == run_index]
        if curve := sorted((cost, score.value) for point, cost, score in run_points if point.unpruned):
            colour = _get_colour(plot, run_index, "reference")
            panel.plot(*zip(*curve, strict=True), color=colour, gid=f"scaling-{run_index}", **_SCALING_CURVE_STYLE)
        for kind, marker in _MARKERS.items():
            group = sorted((cost, score) for point, cost, score in run_points if point.kind == kind)
            if not group:
                continue
            colour = _get_colour(plot, run_index, kind)
            costs = [cost for cost, _ in group]
            scores = [score.value for _, score in group]
            panel.plot(costs, scores, ls="", color=colour, gid=f"{kind}-{run_index}", **marker)
            if kind in ("front", "trial_front") and step_axis == run.cost_axis:
                panel.step(costs, scores, where="post", color=colour, lw=1.1, zorder=3)
            intervals = [(cost, score.low, score.high) for cost, score in group if score.low is not None]
            if intervals and kind != "finalist":
                panel.vlines(*zip(*intervals, strict=True), color=colour, lw=0.9, alpha=0.45, zorder=2)


def _draw_legend(figure: Figure, plot: PlotData, kinds: set[PointKind]) -> None:
    """Add a legend below `figure`: the point `kinds`, any scaling curve, and each run if there are several."""
    is_overlay = len(plot.runs) > 1
    handles: list[Line2D | Patch] = []
    for kind, label in plot.legend.items():
        if kind in kinds:
            colour = GREY if is_overlay else _get_colour(plot, 0, kind)
            handles.append(Line2D([], [], ls="", color=colour, label=label, **_MARKERS[kind]))
    if plot.scaling_curve_label:
        colour = GREY if is_overlay else _get_colour(plot, 0, "reference")
        handles.append(Line2D([], [], color=colour, label=plot.scaling_curve_label, **_SCALING_CURVE_STYLE))
    for run in plot.runs if is_overlay else ():
        handles.append(Patch(color=run.colour, label=run.name if len(run.name) <= 36 else f"…{run.name[-35:]}"))
    figure.legend(handles=handles, loc="outside lower center", handletextpad=0.4)


def _draw_labels(panel: Axes, plot: PlotData, points: Sequence[_PanelPoint], split: str) -> None:
    """Draw on `panel` the reference lines of `plot` for `split`, and label them and `points` without overlap.

    Points with a priority are labelled first, then the lines, then the other points if `plot` has only one run. A label
    with no free position is omitted. The figure's layout must be final.
    Each of `points` is (a network's marker, its cost, its score).
    """
    radius = 3 * panel.figure.dpi / 72
    centres = [panel.transData.transform((cost, score.value)) for point, cost, score in points if point.kind != "trial"]
    occupied = [Bbox([centre - radius, centre + radius]) for centre in centres]
    occupied += [text.get_window_extent() for text in panel.texts]

    def label_points(selected_points: Iterable[_PanelPoint]) -> None:
        """Label `selected_points` in order, updating `occupied`. Priority 0 tries only the four nearest offsets."""
        for point, cost, score in selected_points:
            positions = product([(cost, score.value)], _LABEL_OFFSETS if point.label_priority else _LABEL_OFFSETS[:4])
            text = fill(shorten(point.label, 60, placeholder="…"), 18)
            _insert_label(panel, text, _get_colour(plot, point.run_index, point.kind), positions, occupied, leader=True)

    by_priority = sorted(points, key=lambda entry: -entry[0].label_priority)
    label_points(entry for entry in by_priority if entry[0].label_priority)
    edges = [(panel.get_xlim()[0], 3, "left"), (panel.get_xlim()[1], -3, "right")]  # x, offset and alignment
    bottom, top = plot.score_axes[0].bounds
    for line in plot.reference_lines:
        if score := line.scores.get(split, [None])[0]:
            panel.axhline(score.value, color=line.colour, lw=0.8, ls=(0, (1, 2)))
            y = max(score.value, bottom + (top - bottom) / 1000)
            positions = [
                ((x, y), (dx, sign * (2 + 11 * row), alignment, "bottom" if sign > 0 else "top"))
                for row, sign, (x, dx, alignment) in product(range(6), (1, -1), edges)
            ]
            suffix = ", off the axis" if score.value <= bottom else ""
            text = f"{line.label[:50]}: {fmt.format_score(score.value)}{suffix}"
            _insert_label(panel, text, line.colour, positions, occupied, leader=False)
    if len(plot.runs) == 1:
        label_points(entry for entry in points if entry[0].label and not entry[0].label_priority)


def _insert_label(
    panel: Axes, text: str, colour: str, positions: Iterable[_LabelPosition], occupied: list[Bbox], *, leader: bool
) -> None:
    """Draw `text` at the first of `positions` that is inside `panel` and overlaps no box in `occupied`, if any.

    The label's box, in pixels, is appended to `occupied`. `leader` adds a line from the label to its anchor.
    A position is ((x, y) in data units, (dx, dy in typographic points, horizontal and vertical alignment)).
    """
    for anchor, (dx, dy, ha, va) in positions:
        arrow = _LEADER_LINE_STYLE | {"relpos": (ha == "right", va == "top")} if leader else None
        annotation = panel.annotate(text, anchor, (dx, dy), textcoords="offset points", ha=ha, va=va, arrowprops=arrow)
        annotation.set(annotation_clip=False, color=colour, zorder=2.5, bbox=_LABEL_BACKGROUND)
        annotation.update_positions(panel.figure.canvas.get_renderer())  # type: ignore[attr-defined]
        box = Text.get_window_extent(annotation)  # excludes the leader line
        if panel.bbox.contains(*box.min) and panel.bbox.contains(*box.max) and not box.count_overlaps(occupied):
            occupied.append(box.padded(1))
            return
        annotation.remove()


def render_class_curves(curves: Sequence[ClassCurves]) -> dict[str, Markup]:
    """Return the precision-recall, ROC and calibration charts of `curves` as SVG by title, coloured by `PALETTE`."""
    precision_recall = [Series(curve.precision_recall, (curve.recall, curve.precision)) for curve in curves]
    roc = [Series(curve.roc, (curve.false_positive_rate, curve.recall)) for curve in curves]
    calibration = [Series(curve.calibration) for curve in curves]
    return {
        "Precision-recall": _render_line_chart(precision_recall, "Recall (sensitivity)", "Precision"),
        "ROC": _render_line_chart(roc, "False positive rate", "Recall (sensitivity)", diagonal=True),
        "Calibration": _render_line_chart(calibration, "Predicted probability", "Observed frequency", diagonal=True),
    }


def render_lesion_chart(detections: Sequence[LesionDetection]) -> Markup:
    """Return an SVG of the lesion detection rate of each of `detections` against its false alarms per hour.

    The x axis is logarithmic, except between zero and the first tick.
    """
    first_tick = 10.0 ** floor(log10(1 / detections[0].hours))
    max_rate = max(rate for detection in detections for rate, _ in detection.curve)
    ticks = [0, first_tick, 10 * first_tick]
    while ticks[-1] < max_rate:
        ticks.append(10 * ticks[-1])
    series = []
    for detection in detections:
        operating_point = (detection.false_alarms_per_hour, detection.detected_count / detection.lesion_count)
        series.append(Series([(0, 0), *detection.curve], operating_point, "steps-post"))
    x_axis: dict[str, Any] = {"xscale": SymmetricalLogScale(None, linthresh=first_tick), "xticks": ticks}
    x_axis |= {"xticklabels": list(map(fmt.format_si, ticks)), "xlim": (-first_tick / 10, ticks[-1])}
    return _render_line_chart(series, "False alarms per hour", "Fraction of lesions detected", settings=x_axis)


def render_robustness_charts(models: Sequence[ModelResult]) -> dict[str, Markup]:
    """Return, by capitalized perturbation kind, an SVG of score against strength with a line for each of `models`.

    All charts share one score range. At least one model must have robustness results.
    """
    results = [result for model in models for result in model.robustness]
    min_score = min(floor(min(result.score for result in results) * 10) / 10, 0.9)
    settings = {"xticks": range(4), "xticklabels": ["none", "mild", "medium", "strong"], "ylim": (min_score, 1.01)}
    charts = {}
    for kind in dict.fromkeys(result.kind for result in results if result.strength):
        series = []
        for model in models:
            selected = [result for result in model.robustness if result.kind == kind or not result.strength]
            series.append(Series([(result.strength, result.score) for result in selected]))
        charts[kind[0].upper() + kind[1:]] = _render_line_chart(series, "Strength", "Score", settings=settings)
    return charts


@_use_style()
def _render_line_chart(
    series: Sequence[Series], x_label: str, y_label: str, *, diagonal: bool = False, settings: Any = None
) -> Markup:
    """Return an `<svg>` element for HTML, with a line for each of `series`, coloured in the order of `PALETTE`.

    Both axes span 0 to 1 by default. `settings` are keyword arguments for `Axes.set`; with them, only the y axis keeps
    that default. `diagonal` adds the dashed line y = x.
    """
    figure = Figure(figsize=(3, 2.46))
    axes = figure.add_axes((0.17, 0.17, 0.78, 0.8), xlabel=x_label, ylabel=y_label, ylim=_UNIT_BOUNDS)
    for (points, operating_point, drawstyle), colour in zip(series, cycle(PALETTE)):
        marker = "" if operating_point else "o"
        axes.plot(*zip(*points, strict=True), color=colour, lw=1.3, marker=marker, ms=3.5, drawstyle=drawstyle)
        if operating_point:
            axes.plot(*operating_point, "o", color=colour, ms=8, mec="white", clip_on=False, zorder=3)
    if diagonal:
        axes.plot([0, 1], [0, 1], color=GREY, lw=0.8, ls="--", zorder=1)
    axes.set(**settings or {"xlim": _UNIT_BOUNDS})
    buffer = StringIO()
    figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return Markup(svg[svg.index("<svg") :])  # without the XML prolog
