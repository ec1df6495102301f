"""The numbers that `finetune plot` draws, from the lines of metrics.jsonl."""

import json
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow
import pyarrow.json
from numpy.typing import NDArray

from finetune_api.status import Baseline

Values = NDArray[np.float64]
# Steps, and a value for each.
Series = tuple[Values, Values]

_COLUMNS = ("step", "gradNorm", "tokens", "seconds", "attempt", "writer")
_LOSSES, _REWARDS = ("loss", "evalLoss"), ("reward", "evalReward")
_OF_ROLLOUTS = {"failedEpisodes": "Failed episodes", "staleness": "Staleness", "logProbGap": "Log-prob gap"}


@dataclass(frozen=True)
class Curves:
    """A run's metrics as arrays with a value for each step, which is NaN where the step has none."""

    steps: Values
    loss: Values
    eval_loss: Values
    grad_norm: Values
    tokens_per_second: Values
    # This array holds the last step before each interruption.
    interrupted_after: Values
    # This says whether `loss` and `eval_loss` hold the "loss" or the "reward".
    measure: str = "loss"
    # Each of evaluation.metrics by its name, from before the first step if that is known.
    metrics: dict[str, Series] = field(default_factory=dict)
    # The evaluation's loss or reward before the first step.
    before: float = np.nan
    # grpo's figures of its rollouts by their labels, without those that are 0 throughout.
    rollouts: dict[str, Values] = field(default_factory=dict)

    @classmethod
    def parse(cls, lines: bytes, baseline: Baseline | None = None) -> Self:
        """Parses the lines of metrics.jsonl. It raises ValueError for lines that are not a run's metrics."""
        schema = pyarrow.schema([(name, pyarrow.float64()) for name in (*_COLUMNS, *_LOSSES, *_REWARDS, *_OF_ROLLOUTS)])
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(pyarrow.BufferReader(lines), parse_options=options)
        for name in ("step", "loss"):
            if table[name].null_count:
                raise ValueError(f"it has a line with no {name}.")
        # A run with rewards has those drawn instead, because its loss says little.
        measure, drawn = ("reward", _REWARDS) if table["reward"].null_count < len(table) else ("loss", _LOSSES)
        steps, norm, tokens, seconds, *origin = (table[name].to_numpy() for name in _COLUMNS)
        loss, eval_loss = (table[name].to_numpy() for name in drawn)
        # Both columns are compared, since `attempt` restarts when the job is created again and `writer` does not.
        changed = np.diff(np.nan_to_num(origin)).any(axis=0)
        speed = tokens / np.where(seconds > 0, seconds, np.nan)
        # grpo's evaluation loss is its reward, negated.
        before = baseline.loss * (-1 if measure == "reward" else 1) if baseline else np.nan
        metrics = _metrics(lines, steps[0] - 1, baseline.metrics if baseline else {})
        figures = {label: table[name].to_numpy() for name, label in _OF_ROLLOUTS.items()}
        rollouts = {label: values for label, values in figures.items() if (values > 0).any()}
        return cls(steps, loss, eval_loss, norm, speed, steps[:-1][changed], measure, metrics, before, rollouts)

    @property
    def evaluations(self) -> Series:
        steps, values = np.append(self.steps[0] - 1, self.steps), np.append(self.before, self.eval_loss)
        return steps[~np.isnan(values)], values[~np.isnan(values)]

    @property
    def summary(self) -> str:
        counts = {"step": len(self.steps), "interruption": len(self.interrupted_after)}
        return ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())


def _metrics(lines: bytes, start: float, before: dict[str, float]) -> dict[str, Series]:
    points = {name: [(start, value)] for name, value in before.items()}
    try:
        for line in (json.loads(line) for line in lines.splitlines() if b'"evalMetrics"' in line):
            for name, value in (line.get("evalMetrics") or {}).items():
                points.setdefault(name, []).append((line["step"], float(value)))
    except (AttributeError, TypeError):
        raise ValueError("it has a line whose evalMetrics are not numbers by name.") from None
    return {name: (np.array(pairs)[:, 0], np.array(pairs)[:, 1]) for name, pairs in points.items()}
