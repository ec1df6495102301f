"""Checks what the CRD's schema cannot check: the job's labels, the world size that GPUs give, and the spec's size."""

import json

from finetune_api.job import QUEUE_LABEL, FineTuneJob
from finetune_api.messages import MAX_SPEC_BYTES
from finetune_api.status import Cause
from finetune_operator.lifecycle.assigned_spec import assigned_spec

INVALID_SPEC = "InvalidSpec"
# Each pod holds a copy of the spec, and the operator reads all of a job's pods at once.
_MAX_COPIED_BYTES = 32 * 2**20


def indivisible_ranks(job: FineTuneJob, processes_per_node: int) -> str | None:
    """Returns why the parallel degrees do not fit pods with this many ranks, or None if they do."""
    degrees, ranks = job.spec.strategy.parallelism, job.spec.workers.nodes * processes_per_node
    if degrees.divides(ranks):
        return None
    return (
        f"The number of ranks is {ranks}, and has to be a multiple of strategy.parallelism's tensor times context "
        "times pipeline, and of its expert times pipeline. Change the degrees, or workers.nodes or processesPerNode."
        f"{degrees.advice_on_context(ranks)}"
    )


def invalid_spec(job: FineTuneJob) -> Cause | None:
    """Returns why the job's spec cannot be run, or None if it can."""
    workers = job.spec.workers
    if job.queue and (workers.min_nodes or workers.nodes) < workers.nodes:
        message = f"Kueue admits a fixed number of pods. Remove workers.minNodes, or the label {QUEUE_LABEL}."
    # A profile may bring GPUs, so its job's ranks are checked where the profiles are known.
    elif not workers.profile and (problem := indivisible_ranks(job, workers.processes)):
        message = problem
    elif (size := len(json.dumps(assigned_spec(job), ensure_ascii=False).encode())) > MAX_SPEC_BYTES:
        message = f"The spec takes {size} bytes without its workers, and the limit is {MAX_SPEC_BYTES}. Shorten it."
    elif (copied := _copied_bytes(job, size)) > _MAX_COPIED_BYTES:
        pods = "workers.nodes and rollouts.replicas" if job.spec.rollout_replicas else "workers.nodes"
        message = (
            f"The spec times {pods} takes {copied} bytes, and the limit is {_MAX_COPIED_BYTES}. "
            "Move large values to a ConfigMap or a Secret."
        )
    else:
        return None
    return Cause(kind="Invalid", reason=INVALID_SPEC, message=message)


def _copied_bytes(job: FineTuneJob, assigned_bytes: int) -> int:
    spec = job.spec
    in_worker = assigned_bytes + len(spec.workers.to_json())
    return in_worker * spec.workers.nodes + (in_worker + len(spec.rollouts.to_json())) * spec.rollout_replicas
