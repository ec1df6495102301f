"""The work that both sides do: one model, and the same rows with the same supervised tokens."""

import json
import random
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tests.support.command import FINETUNE
from tests.support.jobs import manifest
from tests.support.models import save_tiny_model, write_rows

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_MODEL = "random-1b"
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64, "max_position_embeddings": 8192}


@dataclass(frozen=True)
class Work:
    folder: Path
    model: str
    source: dict[str, Any]
    steps: int
    batch: int
    precision: str

    def job(self, lora: bool, **spec: Any) -> dict[str, Any]:
        training = {"maxSteps": self.steps, "batchSize": self.batch, "schedule": "constant"}
        folder = Path(self.model).absolute()
        return manifest(
            model={"path": str(folder)} if folder.is_dir() else {"name": self.model, "path": None},
            data={"train": [self.source], "shuffle": False},
            lora={} if lora else None,
            training=training | {"learningRate": 2e-4 if lora else 2e-5},
            storage=None,
            **spec | {"strategy": {"precision": self.precision, **spec.get("strategy", {})}},
        )

    def check(self, job: dict[str, Any], rows: int = 0) -> dict[str, Any]:
        (file := self.folder / "check.yaml").write_text(json.dumps(job))
        command = [FINETUNE, "check", file, "--show", str(rows), "-o", "json"]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    @cached_property
    def sequences(self) -> list[dict[str, list[int]]]:
        """`ids` and `labels` of each row, in the order of the steps."""
        samples = self.check(self.job(lora=False), self.steps * self.batch)["samples"]
        if len(samples) < self.steps * self.batch or any(len(sample["sequences"]) != 1 for sample in samples):
            raise SystemExit(f"The data needs {self.steps * self.batch} rows, each of one sequence.")
        return [sample["sequences"][0] for sample in samples]


def source_of(path: Path) -> dict[str, Any]:
    """GSM8K's columns are recognised. Any other file has to be in one of the formats."""
    with path.open("rb") as file:
        start = file.read(2**12)
    columns = {"prompt": "question", "completion": "answer"} if b'"question"' in start else {}
    return {"path": str(path.absolute()), "columns": columns}


def generate_rows(path: Path, count: int, words: int) -> Path:
    """Sums in words, with answers of about this many. No two begin alike, beyond what the template adds."""
    draw = random.Random(0)
    things = ["apples", "pencils", "coins", "tickets", "stamps", "bricks", "eggs", "books"]

    def text(words: int) -> str:
        sums = [(draw.randint(2, 9), draw.randint(2, 9), draw.choice(things)) for _ in range(max(1, words // 8))]
        return " ".join(f"{a} {thing} and {b} more make {a + b} {thing}." for a, b, thing in sums)

    sizes = [(draw.randint(words // 4, words), draw.randint(words // 3, words * 5 // 3)) for _ in range(count)]
    return write_rows(path, [{"prompt": text(asked), "completion": text(answered)} for asked, answered in sizes])


def random_llama(folder: Path, **sizes: int) -> str:
    """Of 1.2 billion parameters unless told otherwise, for a machine that reaches no Hub."""
    return str(save_tiny_model(folder, dtype=torch.bfloat16, initializer_range=0.02, **_BILLION | sizes))
