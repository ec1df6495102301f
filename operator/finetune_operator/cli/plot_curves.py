"""The numbers that `finetune plot` draws, from the lines of metrics.jsonl."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow
import pyarrow.json
from numpy.typing import NDArray

Values = NDArray[np.float64]

_COLUMNS = ("step", "loss", "evalLoss", "gradNorm", "tokens", "seconds", "attempt", "writer")


@dataclass(frozen=True)
class Curves:
    """A value for each step, which is NaN where the step has none."""

    steps: Values
    loss: Values
    eval_loss: Values
    grad_norm: Values
    tokens_per_second: Values
    # The last step before each interruption.
    interrupted_after: Values

    @classmethod
    def parse(cls, lines: bytes) -> Self:
        """Raises ValueError for lines that are not a run's."""
        schema = pyarrow.schema([(name, pyarrow.float64()) for name in _COLUMNS])
        options = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(pyarrow.BufferReader(lines), parse_options=options)
        for name in ("step", "loss"):
            if table[name].null_count:
                raise ValueError(f"it has a line with no {name}.")
        steps, loss, eval_loss, norm, tokens, seconds, *origin = (table[name].to_numpy() for name in _COLUMNS)
        # `attempt` starts again when the job is created again, and `writer` does not.
        changed = np.diff(np.nan_to_num(origin)).any(axis=0)
        return cls(steps, loss, eval_loss, norm, tokens / np.where(seconds > 0, seconds, np.nan), steps[:-1][changed])

    @property
    def summary(self) -> str:
        counts = {"step": len(self.steps), "interruption": len(self.interrupted_after)}
        return ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
