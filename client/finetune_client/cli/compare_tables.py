"""Prints the two tables of `finetune compare`."""

import json
from datetime import timedelta
from typing import Any

import typer
from rich.cells import cell_len

from finetune_api.methods import block_of
from finetune_api.terminal import printable
from finetune_worker.commands.compare import RunSummary

_NONE = "-"
_LONGEST_VALUE, _SETTINGS_IN_A_LEGEND = 44, 3


def show(runs: list[RunSummary], differing: dict[str, list[Any]]) -> None:
    if differing:
        rows = [["Setting", *(run.name for run in runs)], *([path, *_values(each)] for path, each in differing.items())]
        if len(runs) > len(differing):
            # A sweep has many runs and few settings, and fits the terminal the other way round.
            rows = [list(column) for column in zip(["Run", *rows[0][1:]], *rows[1:], strict=True)]
        _print(rows)
        typer.echo()
    elif len(runs) > 1:
        typer.echo("The runs do not differ in what they train.\n")
    results = [_results(run, runs) for run in runs]
    names = [name for name in results[0] if any(result[name] != _NONE for result in results)]
    _print([names, *([result[name] for name in names] for result in results)])


def legend_of(run: RunSummary, index: int, differing: dict[str, list[Any]]) -> str:
    """Names a run in the picture, with its settings if few of them differ."""
    settings = [f"{path.rpartition('.')[2]} {_values(each)[index]}" for path, each in differing.items()]
    return _one_line(f"{run.name} ({', '.join(settings)})" if 0 < len(settings) <= _SETTINGS_IN_A_LEGEND else run.name)


def _results(run: RunSummary, runs: list[RunSummary]) -> dict[str, str]:
    before, is_rewarded = run.baseline, block_of(run.method or "sft").is_rewarded
    own_metrics = before.metrics if before else {}
    metrics = dict.fromkeys(
        name for each in runs for name in (*each.eval_metrics, *(each.baseline.metrics if each.baseline else ()))
    )
    loss_before = before.loss if before else None
    return {
        "Run": run.name,
        "Phase": run.phase,
        "Steps": f"{run.start_step:,} → {run.step:,}" if run.start_step else f"{run.step:,}",
        # The loss of grpo says little, and its evaluation loss is the reward, negated.
        "Last loss": _NONE if is_rewarded else _number(run.loss),
        "Last reward": _number(run.reward),
        "Eval loss": _NONE if is_rewarded else _change(loss_before, run.eval_loss),
        "Eval reward": _change(loss_before and -loss_before, run.eval_reward) if is_rewarded else _NONE,
        **{f"{name} ": _change(own_metrics.get(name), run.eval_metrics.get(name)) for name in metrics},
        "Failed episodes": _NONE if run.failed_episodes is None else f"{run.failed_episodes:,}",
        "Most staleness": _NONE if run.staleness is None else str(run.staleness),
        "Most log-prob gap": _number(run.log_prob_gap),
        "Best step": f"{run.best.step:,}" if run.best else _NONE,
        "Time": str(timedelta(seconds=round(run.seconds))),
    }


def _number(value: float | None) -> str:
    return _NONE if value is None else f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 or not value else f"{value:.2e}"


def _change(before: float | None, after: float | None) -> str:
    return _number(after) if before is None else f"{_number(before)} → {_number(after)}"


def _values(values: list[Any]) -> list[str]:
    """Shortens long values around the place where they begin to differ."""
    texts = [_NONE if v is None else v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for v in values]
    long = [text for text in texts if len(text) > _LONGEST_VALUE]
    shared = next((index for index, column in enumerate(zip(*long, strict=False)) if len(set(column)) > 1), None)
    shared = min(map(len, long), default=0) if shared is None else shared

    def shortened(text: str) -> str:
        start = max(0, min(shared - _LONGEST_VALUE // 3, len(text) - _LONGEST_VALUE))
        end = start + _LONGEST_VALUE
        return f"{'…' * (start > 0)}{text[start:end]}{'…' * (end < len(text))}"

    return list(map(shortened, texts))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _print(rows: list[list[str]]) -> None:
    """Prints each row on one line, however narrow the terminal is, so that grep and sort can take them."""
    cells = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for number, row in enumerate(cells):
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        typer.secho("  ".join(padded).rstrip(), bold=number == 0)
