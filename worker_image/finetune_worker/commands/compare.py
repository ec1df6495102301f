"""`finetune compare`: sums up what a run folder says of its settings and its results, finished or not."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from finetune_api.base import Document
from finetune_api.spec import Spec
from finetune_api.status import Baseline
from finetune_worker.common.errors import RunMismatch
from finetune_worker.run import evaluations, identity, metrics
from finetune_worker.run.checksums import checksum
from finetune_worker.run.identity import Identity
from finetune_worker.run.manifest import CorruptCheckpoint
from finetune_worker.run.metrics import StepRecord
from finetune_worker.run.result import Result
from finetune_worker.run.retention import best_in_folder
from finetune_worker.storage.store import Store

# These stand for what a run has read, by the settings that would otherwise show a difference.
_CONTENTS = {"model (contents)": "model.", "data (contents)": "data.", "code (contents)": "code.path"}


class Best(Document):
    step: int
    eval_loss: float | None = None
    eval_metrics: dict[str, float] = {}


class RunSummary(Document):
    name: str
    folder: str
    # Succeeded or Unfinished by the folder, or else the job's own phase.
    phase: str
    method: str | None = None
    # The last step, and the one that the run started from, which is above 0 if it continues another.
    step: int = 0
    start_step: int = 0
    # These are the last step's. Only grpo has a reward.
    loss: float | None = None
    reward: float | None = None
    # These are the latest evaluation's.
    eval_loss: float | None = None
    eval_reward: float | None = None
    eval_metrics: dict[str, float] = {}
    baseline: Baseline | None = None
    best: Best | None = None
    # These are sums over the steps.
    tokens: int = 0
    seconds: float = 0
    # Only grpo has these: the sum of the steps' failed episodes, and the largest of their other two figures.
    failed_episodes: int | None = None
    staleness: int | None = None
    log_prob_gap: float | None = None


@dataclass(frozen=True)
class ComparedRun:
    summary: RunSummary
    # Each setting by its path below spec. Without a finished step there are none.
    settings: dict[str, Any]
    # The whole lines of metrics.jsonl.
    history: bytes


def read_run(store: Store, name: str, phase: str | None, how: dict[str, Any]) -> ComparedRun:
    """`phase` is the job's, if there is one. `how` has the spec's fields that run.json leaves out, where known."""
    run, result = identity.read(store), None
    with suppress(FileNotFoundError, ValueError):
        result = Result.read(store)
    summary = RunSummary(name=name, folder=store.uri(), phase=phase or ("Succeeded" if result else "Unfinished"))
    summary.baseline = (result and result.evaluation and result.evaluation.baseline) or evaluations.read_baseline(store)
    if not run:
        return ComparedRun(summary, {}, b"")
    # A running job may be in the middle of writing a line.
    lines = [line for line in metrics.read_lines(store) if line.endswith(b"\n") and not line.isspace()]
    try:
        spec = Spec.model_validate(run.spec)
        evaluated = _add_steps(summary, lines)
    except ValueError:
        files = f"{identity.FILE} or {metrics.FILE}"
        raise RunMismatch(f"{store.uri()}: {files} is damaged, or from a newer release.") from None
    summary.method, summary.start_step = spec.method, run.start_step
    if (step := _best_step(store, result)) in evaluated:
        best = evaluated[step]
        summary.best = Best(step=best.step, eval_loss=best.eval_loss, eval_metrics=best.eval_metrics or {})
    return ComparedRun(summary, _settings(run, spec, how, result), b"".join(lines))


def differences(runs: list[ComparedRun]) -> dict[str, list[Any]]:
    """Returns each run's value of each setting that is not the same in all. None means that a run has none."""
    paths = dict.fromkeys(path for run in runs for path in run.settings)
    differing: dict[str, list[Any]] = {}
    for path in sorted(paths, key=_CONTENTS.__contains__):
        # Only a finished run records its engine and its device.
        is_optional = path in ("strategy.type", "device")
        known = [run for run in runs if (path in run.settings if is_optional else run.settings)]
        is_explained = path in _CONTENTS and any(_names_files(other, _CONTENTS[path]) for other in differing)
        if not is_explained and any(run.settings.get(path) != known[0].settings.get(path) for run in known):
            differing[path] = [run.settings.get(path) for run in runs]
    return differing


def _names_files(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path.endswith((".path", ".name", ".fromJob", ".revision", ".split", ".subset"))


def _add_steps(summary: RunSummary, lines: list[bytes]) -> dict[int | None, StepRecord]:
    """Adds the steps' figures to the summary, and returns the evaluated steps by their numbers."""
    evaluated: dict[int | None, StepRecord] = {}
    for record in map(StepRecord.model_validate_json, lines):
        summary.step, summary.loss, summary.reward = record.step, record.loss, record.reward
        summary.tokens, summary.seconds = summary.tokens + record.tokens, summary.seconds + record.seconds
        if record.failed_episodes is not None:
            summary.failed_episodes = (summary.failed_episodes or 0) + record.failed_episodes
            summary.staleness = max(summary.staleness or 0, record.staleness or 0)
            summary.log_prob_gap = max(summary.log_prob_gap or 0, record.log_prob_gap or 0)
        if record.eval_loss is not None:
            evaluated[record.step] = record
            summary.eval_loss, summary.eval_reward = record.eval_loss, record.eval_reward
            summary.eval_metrics = record.eval_metrics or {}
    return evaluated


def _best_step(store: Store, result: Result | None) -> int | None:
    if result and result.evaluation and result.evaluation.best:
        return result.evaluation.best.step
    # A running job may delete a checkpoint while it is read.
    with suppress(CorruptCheckpoint):
        return best.step if (best := best_in_folder(store)) else None
    return None


def _settings(run: Identity, spec: Spec, how: dict[str, Any], result: Result | None) -> dict[str, Any]:
    # The spec was validated again, so a run of an earlier release has the defaults of the fields added since.
    fields = identity.defining_fields(spec)
    fields.pop("storage", None)
    settings = dict(_flattened("", fields | how))
    if result:
        settings |= {"strategy.type": result.strategy} | ({"device": result.device} if result.device else {})
    data = checksum(" ".join(run.data_fingerprints).encode())
    fingerprints = (run.model_fingerprint, data, run.code_fingerprint)
    return settings | {path: value[:8] for path, value in zip(_CONTENTS, fingerprints, strict=True) if value}


def _flattened(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flattened(f"{path}.{key}".lstrip("."), item)
    elif value != []:
        yield path, value
