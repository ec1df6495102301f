"""The text of `finetune list` and `finetune status`."""

from datetime import UTC, datetime
from typing import Any

from finetune_api.status import RolloutPods, Status, Summary
from finetune_client.figures import aligned, progress_text, results

_AGE_UNITS = (("d", 86400), ("h", 3600), ("m", 60))


def listing(manifests: list[dict[str, Any]], with_namespace: bool) -> list[str]:
    rows = [["NAMESPACE", "NAME", "PHASE", "REASON", "STEP", "LOSS", "REMAINING", "PREEMPTIONS", "AGE"]]
    for manifest in manifests:
        metadata, status = manifest["metadata"], Status.model_validate(manifest.get("status", {}))
        summary = status.summary or Summary(step="")
        cells = (status.phase, status.reason, summary.step, summary.loss, summary.remaining, str(status.preemptions))
        rows.append([metadata["namespace"], metadata["name"], *(cell or "" for cell in cells), _age(metadata)])
    return aligned([row if with_namespace else row[1:] for row in rows])


def description(manifest: dict[str, Any], arguments: str) -> list[str]:
    status = Status.model_validate(manifest.get("status", {}))
    progress, saved, output = status.progress, status.checkpoint, status.output
    setbacks = f"{status.preemptions} preemptions, {status.failures} failures, {status.lost_steps} steps done again"
    fields = {
        "Name": manifest["metadata"]["name"],
        "Phase": f"{status.phase} ({status.reason})" if status.reason else status.phase,
        "Message": status.message or "No operator has taken up the job yet.",
        "Step": progress and f"{progress.step}/{progress.total_steps}  {progress_text(progress)}",
        "Engine": status.strategy and f"{status.strategy}, world size {status.world_size}, on {status.device}",
        "Rollouts": status.rollouts and _rollouts(status.rollouts),
        "Attempts": status.attempt and f"{status.attempt} ({setbacks})",
        "Checkpoint": saved and f"step {saved.step}",
        "Model": output and (output.merged or output.model),
        "Age": _age(manifest["metadata"]),
    }
    table = results(status, manifest["spec"].get("method", "sft"), arguments)
    return [*(f"{f'{name}:':<12}{value}" for name, value in fields.items() if value), *([""] if table else ()), *table]


def _rollouts(pods: RolloutPods) -> str:
    count = f"{pods.ready} of {pods.replicas} ready" if pods.replicas else "None at present"
    return f"{count}, {pods.restarts} restarts. {pods.message or ''}".rstrip()


def _age(metadata: dict[str, Any]) -> str:
    seconds = max(0, int((datetime.now(UTC) - datetime.fromisoformat(metadata["creationTimestamp"])).total_seconds()))
    return next((f"{seconds // size}{unit}" for unit, size in _AGE_UNITS if seconds >= 2 * size), f"{seconds}s")
