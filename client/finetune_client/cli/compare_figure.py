"""Draws the figure of `finetune compare`: a panel for each kind of figure, with a colour for each run."""

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from finetune_client.cli.plot_curves import Curves, Series
from finetune_client.cli.plot_figure import draw_curve, label_steps

_COLOURS = [colormaps["tab10"](index) for index in range(10)]
_STYLES: tuple[LineStyleType, ...] = ("solid", "dashed", "dotted", "dashdot")


def draw(runs: list[tuple[str, Curves]]) -> Figure:
    """Takes each run's label and curves."""
    series = [_series_of(curves) for _, curves in runs]
    names = sorted(dict.fromkeys(name for each in series for name in each), key=lambda name: name[0])
    figure = Figure(figsize=(9, 1 + 2.2 * len(names) + 0.22 * len(runs)), dpi=150, layout="constrained")
    panels = dict(zip(names, figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], strict=True))
    handles = []
    for index, of_run in enumerate(series):
        colour, style = _COLOURS[index % len(_COLOURS)], _STYLES[index // len(_COLOURS) % len(_STYLES)]
        handles.append(Line2D([], [], color=colour, linestyle=style))
        for name, (steps, values) in of_run.items():
            draw_curve(panels[name], steps, values, name[1], color=colour, linestyle=style)
    label_steps(panels[names[-1]])
    figure.align_ylabels()
    legend = figure.legend(handles, [label for label, _ in runs], loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _series_of(curves: Curves) -> dict[tuple[int, str], Series]:
    """Returns a run's series by their panels' order and names."""
    series = {
        (0, f"Training {curves.measure}"): (curves.steps, curves.loss),
        (1, f"Evaluation {curves.measure}"): curves.evaluations,
        **{(2, name): points for name, points in curves.metrics.items()},
    }
    return {name: points for name, points in series.items() if len(points[0])}
