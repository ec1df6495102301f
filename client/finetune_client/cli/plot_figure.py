"""Draws the figure of `finetune plot` with matplotlib."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from finetune_client.cli.plot_curves import Curves, Values

# More steps than this are drawn in groups, as their mean and their range, so that one step's spike still shows.
_MAX_POINTS = 600
_MAX_MARKERS = 50
# A gradient norm that spans more than this factor gets a logarithmic scale.
_MAX_LINEAR_RATIO = 50
_PLAIN_NUMBER = "{x:,.10g}"
_LINE, _EVALUATION, _INTERRUPTION, _SKIPPED = "#0072b2", "#009e73", "#d55e00", "#555555"


def draw(curves: Curves, title: str) -> Figure:
    # Each metric has a panel of its own, since the user's may have any scale.
    heights = (2, *(1 for _ in (*curves.metrics, *curves.rollouts)), 1, 1)
    figure = Figure(figsize=(9, 1.3 + 1.3 * sum(heights)), dpi=150, layout="constrained")
    panels = loss, *others, norm, speed = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    figure.suptitle(f"{title}: {curves.summary}", parse_math=False)
    draw_curve(loss, curves.steps, curves.loss, curves.measure.capitalize(), label=f"training {curves.measure}")
    draw_curve(norm, curves.steps, curves.grad_norm, "Gradient norm")
    draw_curve(speed, curves.steps, curves.tokens_per_second, "Tokens per second")
    for panel, (name, points) in zip(others, curves.metrics.items(), strict=False):
        draw_curve(panel, *points, name, color=_EVALUATION)
    for panel, (name, values) in zip(others[len(curves.metrics) :], curves.rollouts.items(), strict=True):
        draw_curve(panel, curves.steps, values, name)
        panel.set_ylim(bottom=0)
    if len((points := curves.evaluations)[0]):
        marker = "o" if len(points[0]) <= _MAX_MARKERS else ""
        loss.plot(
            *points, color=_EVALUATION, marker=marker, markersize=4, label=f"evaluation {curves.measure}", zorder=4
        )
    if len(norms := curves.grad_norm[curves.grad_norm > 0]) and norms.max() > _MAX_LINEAR_RATIO * norms.min():
        norm.set_yscale("log")
    if len(skipped := _distinct(curves.steps[np.isnan(curves.grad_norm)], curves)):
        where, label = norm.get_xaxis_transform(), "update skipped (fp16 overflow)"
        norm.plot(skipped, np.full_like(skipped, 0.94), "x", color=_SKIPPED, markersize=4, transform=where, label=label)
    _mark_interruptions(panels, _distinct(curves.interrupted_after, curves) + 0.5)
    speed.set_ylim(0, 1.05 * speed.get_ylim()[1])
    margin = max(1, 0.01 * len(curves.steps))
    speed.set_xlim(curves.evaluations[0].min(initial=curves.steps.min()) - margin, curves.steps.max() + margin)
    speed.yaxis.set_major_formatter(StrMethodFormatter(_PLAIN_NUMBER))
    label_steps(speed)
    figure.align_ylabels()
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def label_steps(panel: Axes) -> None:
    panel.set_xlabel("Step")
    panel.xaxis.set_major_locator(MaxNLocator(8, integer=True, steps=(1, 2, 5, 10)))
    panel.xaxis.set_major_formatter(StrMethodFormatter(_PLAIN_NUMBER))


def draw_curve(panel: Axes, steps: Values, values: Values, name: str, color: Any = _LINE, **style: Any) -> None:
    panel.set_ylabel(name, parse_math=False)
    panel.grid(axis="y", alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
    known = ~np.isnan(values)
    steps, values = steps[known], values[known]
    if len(steps) > _MAX_POINTS:
        starts = np.arange(0, len(steps), -(-len(steps) // _MAX_POINTS))
        sizes = np.diff(starts, append=len(steps))
        lowest, highest = np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
        steps, values = np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes
        panel.fill_between(steps, lowest, highest, color=color, alpha=0.25, linewidth=0.5, zorder=2)
    marker = "o" if len(steps) <= _MAX_MARKERS else ""
    panel.plot(steps, values, color=color, linewidth=1.2, marker=marker, markersize=3, zorder=3, **style)


def _mark_interruptions(panels: list[Axes], positions: Values) -> None:
    # The lines get fainter as there are more of them, so that they do not hide the curves.
    alpha = float(np.clip(20 / max(1, len(positions)), 0.25, 0.9))
    for panel in panels if len(positions) else ():
        marks = panel.vlines(positions, 0, 1, transform=panel.get_xaxis_transform(), alpha=alpha, zorder=1)
        marks.set(color=_INTERRUPTION, linestyle="dashed", linewidth=0.9)
        if panel is panels[0]:
            marks.set_label("interruption")


def _distinct(marked: Values, curves: Curves) -> Values:
    """Leaves out marks that would fall on the same pixel, which only swell a vector file."""
    _, firsts = np.unique(marked * 4 * _MAX_POINTS // max(1, curves.steps.max()), return_index=True)
    return marked[firsts]
