"""Keeps the list of worker replicas that should exist, which the status stores as `lifecycle.roster`.

A worker outlives attempts, and is replaced only if it is lost or outdated. Each replica index holds one worker's name.
A replacement gets a new name, and `actions.py` then deletes the old worker and creates the new one.
"""

from collections.abc import Iterable
from datetime import datetime

from finetune_api.job import FineTuneJob
from finetune_api.spec import ROLLOUT_POD_FIELDS
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle import pod_groups, roles
from finetune_operator.lifecycle.member_state import is_node_pressure, shutdown_cause
from finetune_operator.lifecycle.observed import ObservedState, Worker


def pod_template_hash(job: FineTuneJob, status: Status) -> str:
    """Returns a digest of all that cannot change in an existing pod. The status stores it as `lifecycle.shape`."""
    spec, parents = job.spec, (status.lifecycle.parent, status.lifecycle.continued)
    pod = spec.workers.digest({"profile", "image", "resources", "env", "env_from", "pod_template"})
    parts = [pod, spec.digest({"storage"}), str(spec.failure_policy.grace_period_seconds)]
    parts += [f"queue={job.queue}*{spec.workers.nodes}"] if job.queue else []
    if job.queue and spec.rollout_replicas:
        # A pod group's roles and their counts are fixed, so a change of the rollout pods needs a new group.
        parts.append(f"rollouts={spec.rollouts.digest({'replicas', 'engine', *ROLLOUT_POD_FIELDS})}")
    parts += [f"parent={parent.claim_name}" for parent in parents if parent and parent.claim_name]
    return "-".join(parts)


def attempt_is_outdated(job: FineTuneJob, status: Status) -> bool:
    """Whether an attempt is under way that no longer matches the job's spec."""
    lifecycle = status.lifecycle
    desired = job.spec.what_digest, job.spec.how_digest, pod_template_hash(job, status)
    return lifecycle.group is not None and (lifecycle.group.what, lifecycle.group.how, lifecycle.shape) != desired


def scale_to_zero(status: Status) -> None:
    lifecycle = status.lifecycle
    lifecycle.roster, lifecycle.rollouts = [], None
    lifecycle.pod_group = lifecycle.settled_at = lifecycle.short_since = None
    lifecycle.active_since = lifecycle.queued_since = None


def replace_all(status: Status) -> None:
    """Between attempts, has the next `sync` replace every replica, in a new pod group if the job has one."""
    status.lifecycle.shape = status.lifecycle.rollouts = None


def sync(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> None:
    """Replaces the replicas that are gone. Between attempts it also applies a new workers.nodes or pod template."""
    lifecycle, nodes = status.lifecycle, job.spec.workers.nodes
    lifecycle.active_since = lifecycle.active_since or now.replace(microsecond=0)
    status.start_time = status.start_time or lifecycle.active_since
    members = set(lifecycle.group.members if lifecycle.group else ())
    if not lifecycle.group:
        template_hash = pod_template_hash(job, status)
        needs_new_pod_group = (time := pod_groups.recreate_at(status, observed)) and now >= time
        kept = lifecycle.roster[:nodes] if lifecycle.shape == template_hash and not needs_new_pod_group else []
        # An empty name marks an index that gets its first worker below.
        lifecycle.roster, lifecycle.shape = kept + [""] * (nodes - len(kept)), template_hash
        if not kept:
            lifecycle.pod_group = f"{name_prefix(job)}-{lifecycle.incarnation + 1}" if job.queue else None

    def needs_replacement(name: str) -> bool:
        worker = observed.workers.get(name)
        if not worker:
            # A worker that never joined an attempt or reported is taken as not yet created, and keeps its name.
            return not name or name in members or name in observed.reports
        if worker.deletion_timestamp:
            return True
        # A worker that has crashed keeps its index until the crash has been counted.
        return name not in members and (
            worker.is_lost
            or observed.is_silent(name, job)
            or (worker.state == "exited" and not _attempt_is_terminating(status))
        )

    replace(job, status, filter(needs_replacement, lifecycle.roster))


def name_prefix(job: FineTuneJob) -> str:
    """Returns the prefix of the names of all objects that the job owns."""
    return f"{job.metadata.name}-{job.metadata.uid[:6]}"


def replace(job: FineTuneJob, status: Status, names: Iterable[str]) -> None:
    """Gives the replica indexes of the named pods, of either role, to new pods under names that were never used."""
    lifecycle = status.lifecycle
    if not (outgoing := set(names) & set(roles.replica_names(status))):
        return
    lifecycle.incarnation += 1
    lifecycle.roster = [
        f"{name_prefix(job)}-{index}-{lifecycle.incarnation}" if name in outgoing else name
        for index, name in enumerate(lifecycle.roster)
    ]
    for index, slot in enumerate(roles.rollout_slots(status)):
        if slot.name in outgoing:
            slot.name = f"{name_prefix(job)}-{roles.ROLLOUT_INDEX_PREFIX}{index}-{lifecycle.incarnation}"
            slot.is_ready = slot.has_ended = False
            slot.sampler_port = slot.chart_defaults = slot.retry_at = None


def idle_exits(status: Status, observed: ObservedState) -> list[tuple[Worker, Cause]]:
    """Returns the workers that exited outside any attempt and may well do so again, each with its cause."""
    lifecycle = status.lifecycle
    idle = [name for name in lifecycle.roster if not (lifecycle.group and name in lifecycle.group.members)]
    exited = [worker for name in idle if (worker := observed.workers.get(name)) and worker.state == "exited"]
    # A node agent exits by itself some time after its part of an attempt has succeeded.
    exited = [worker for worker in exited if not (worker.exit_code == 0 and _has_succeeded(worker, observed))]
    causes = [(each, shutdown_cause(each.name, observed)) for each in exited if not _attempt_is_terminating(status)]
    # A pod that fills its node's disk with the model's download would do so again, so that eviction has to count.
    return [
        (each, cause) for each, cause in causes if cause and (cause.kind != "Preemption" or is_node_pressure(cause))
    ]


def _has_succeeded(worker: Worker, observed: ObservedState) -> bool:
    report = observed.reports.get(worker.name)
    return bool(report and report.outcome and report.outcome.kind == "Succeeded")


def _attempt_is_terminating(status: Status) -> bool:
    return status.lifecycle.group is not None and status.lifecycle.group.order != "run"
