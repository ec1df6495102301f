"""With failurePolicy.handoverSeconds, an attempt trains on while the replacement of an evicted pod starts.

The evicted pod's node agent saves at once and keeps the time limit, so neither depends on the operator.
"""

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle.member_state import MemberState, is_ready
from finetune_operator.lifecycle.observed import ObservedState
from finetune_operator.lifecycle.progress import leader_report


def is_under_way(
    job: FineTuneJob, status: Status, observed: ObservedState, members: list[MemberState], causes: list[Cause]
) -> bool:
    """Whether an attempt that has these causes to end gains by waiting."""
    if not job.spec.failure_policy.handover_seconds:
        return False
    report, roster = leader_report(job, status, observed), status.lifecycle.roster
    # A pod that its kubelet stops, for a shortage or a shutdown, is not deleted and may have far less time.
    has_full_notice = all(each.worker and each.worker.deletion_timestamp for each in members if each.shutdown_cause)
    return (
        has_full_notice
        and not any(observed.is_silent(each.name, job) for each in members)
        and all(cause.kind == "Preemption" for cause in causes)
        and bool(report and report.run.stage == "Training")
        # A replacement that is held up may need the very GPUs that the evicted pod holds.
        and not any(map(observed.blocker_of, roster))
        and not all(is_ready(name, observed) for name in roster)
    )
