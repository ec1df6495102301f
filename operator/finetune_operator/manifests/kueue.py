"""The labels, annotations and other names with which Kueue manages a group of plain pods."""

from finetune_api.job import QUEUE_LABEL, FineTuneJob
from finetune_operator.lifecycle import pod_groups
from finetune_operator.manifests import Manifest

GROUP_LABEL = "kueue.x-k8s.io/pod-group-name"
FINALIZER = "kueue.x-k8s.io/managed"
PREEMPTED_CONDITION = "TerminationTarget"
# A group's Workload has the group's name. Kueue serves v1beta2 from 0.15 on.
API_VERSIONS = ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1")
_SIZE_ANNOTATION = "kueue.x-k8s.io/pod-group-total-count"
_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"


def group_metadata(job: FineTuneJob) -> Manifest:
    if not (group := job.status.lifecycle.pod_group):
        return {}
    labels = {name: value for name, value in job.metadata.labels.items() if name in (QUEUE_LABEL, _PRIORITY_LABEL)}
    return {"labels": {**labels, GROUP_LABEL: group}, "annotations": {_SIZE_ANNOTATION: str(pod_groups.size(job))}}
