"""The report's charts, each as the address of an image that holds its own data."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distmeta.report.runs import Point

_PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"]
_MAX_POINTS = 500


class Line(NamedTuple):
    group: int
    x: Sequence[float]
    y: Sequence[float | None]
    spread: Sequence[float | None] | None = None
    label: str | None = None


def curve(group: int, points: Sequence[Point], every: int, label: str | None = None) -> Line:
    """The line of a score at each inner step."""
    means, spreads = ([point[part] for point in points] for part in ("mean", "ci95"))
    return Line(group, range(0, every * len(points), every), means, spreads, label)


def comparison(test: dict[str, Any], every: int) -> tuple[list[Line], str]:
    """The curves of a result or a variant, beside those of its baselines, and their metric."""
    own, others = test["by_inner_step"], test["baselines_by_inner_step"]
    prefers_loss = others and "loss" in own and "accuracy" not in own
    name = "loss" if prefers_loss else min(own, key=lambda k: k in ("loss", "penalty"))
    others = {baseline: curves for baseline, curves in others.items() if name in curves}
    lines = [curve(0, own[name], every, "learned" if others else None)]
    return lines + [curve(i, others[k][name], every, k) for i, k in enumerate(others, 1)], name


def colour(group: int) -> str:
    return _PALETTE[group % len(_PALETTE)]


def draw(axes: Axes, lines: Sequence[Line], x_label: str, y_label: str) -> None:
    for group, x, y, spread, label in lines:
        xs, ys = (_thinned(np.array(values, float)) for values in (x, y))
        marker = "o" * (len(xs) < 15)
        axes.plot(xs, ys, color=colour(group), marker=marker, markersize=3, label=label)
        if spread is not None:
            band = _thinned(np.array(spread, float))
            axes.fill_between(xs, ys - band, ys + band, color=colour(group), alpha=0.15, lw=0)
    values = np.concatenate([np.array(line.y, float) for line in lines])
    is_comparison = any(line.label for line in lines)
    ratio = 3 if is_comparison else 30
    if len(values := values[np.isfinite(values)]) and values.max() > ratio * values.min() > 0:
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.7 * values.min())
    if is_comparison:
        axes.legend(fontsize="small")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set_xlabel(x_label)
    axes.set_ylabel(y_label, parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def chart(lines: Sequence[Line], x_label: str, y_label: str) -> str:
    figure = Figure(figsize=(4.4, 3))
    figure.subplots_adjust(0.19, 0.17, 0.96, 0.96)
    draw(figure.subplots(), lines, x_label, y_label)
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "distmeta"}):  # The same runs, the same page.
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _thinned(values: np.ndarray) -> np.ndarray:
    """The means of neighbouring values, if there are more than a chart can show."""
    if len(values) <= _MAX_POINTS:
        return values
    return np.array([part.mean() for part in np.array_split(values, _MAX_POINTS)])
