"""Words a job's progress and its evaluations."""

from datetime import timedelta

from finetune_api.methods import block_of
from finetune_api.status import Baseline, Evaluated, Progress, Status


def progress_text(progress: Progress) -> str:
    parts = [] if progress.loss is None else [f"loss {progress.loss:.4f}"]
    parts += [] if progress.reward is None else [f"reward {progress.reward:.4f}"]
    if progress.tokens_per_second is not None and progress.eta_seconds is not None:
        parts += [f"{progress.tokens_per_second:,} tokens/s", f"{timedelta(seconds=progress.eta_seconds)} left"]
    return "  ".join(parts)


def baseline_line(baseline: Baseline, method: str) -> str:
    return f"Before training: {_listed(_figures(baseline, method))}"


def evaluation_line(evaluation: Evaluated, method: str) -> str:
    return f"Evaluation after step {evaluation.step}: {_listed(_figures(evaluation, method))}"


def is_only_baseline(status: Status) -> bool:
    """Until a step has been evaluated, the status's evaluation repeats the baseline."""
    latest = status.evaluation
    if not (latest and latest.baseline) or latest.best or status.phase == "Succeeded":
        return False
    return (latest.loss, latest.metrics) == (latest.baseline.loss, latest.baseline.metrics)


def results(status: Status, method: str, run: str) -> list[str]:
    """Returns a table of the held-out figures before and after, if there are any. `run` names the run to a command."""
    if not (latest := status.evaluation):
        return []
    columns = {"Before": _figures(latest.baseline, method)} if latest.baseline else {}
    if not is_only_baseline(status):
        columns[f"After step {latest.step}"] = _figures(latest, method)
    if latest.best and latest.best.step != latest.step and latest.best_loss is not None:
        best = Baseline(loss=latest.best_loss, metrics=latest.best_metrics)
        columns[f"Best, step {latest.best.step}"] = _figures(best, method)
    count = status.data and status.data.eval_rows
    rows = [[f"On {count:,} held-out row{'s' * (count != 1)}" if count else "On the held-out rows", *columns]]
    for name in dict.fromkeys(name for figures in reversed(columns.values()) for name in figures):
        rows.append([name, *(f"{figures[name]:.4f}" if name in figures else "" for figures in columns.values())])
    answers = f"The answers are in the run folder's evaluations/. To read them: finetune answers {run}"
    return [*aligned(rows, right_from=1), *([answers] if latest.metrics else ())]


def aligned(rows: list[list[str]], right_from: int | None = None) -> list[str]:
    """Pads a table's cells. The columns from `right_from` on hold numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        is_right = (right_from is not None and at >= right_from for at in range(len(row)))
        cells = zip(row, widths, is_right, strict=True)
        lines.append("   ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells))
    return [line.rstrip() for line in lines]


def _figures(source: Baseline | Evaluated, method: str) -> dict[str, float]:
    block = block_of(method)
    own = {"reward": 0 - source.loss} if block.is_rewarded else {block.loss_name: source.loss}
    if source.accuracy is not None:
        own[block.accuracy_name] = source.accuracy
    # A user's metric may have one of these names too.
    return {f"{name} (metric)" if name in own else name: value for name, value in source.metrics.items()} | own


def _listed(figures: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in figures.items())
