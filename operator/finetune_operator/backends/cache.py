"""The latest known state of one job and its pods, from watches, from live reads and from the answers to writes.

These arrive in any order, so a version only ever replaces an older one.
"""

from dataclasses import dataclass, field

from finetune_api.messages import Report
from finetune_operator.lifecycle.seen import Worker
from finetune_operator.manifests import JOB_UID_LABEL, Manifest
from finetune_operator.manifests.pod_status import final_report, is_being_set_up, worker_of


@dataclass(frozen=True)
class KnownPod:
    """Far smaller than the pod, and unchanged by most of its changes."""

    uid: str
    job_uid: str | None
    worker: Worker
    final_report: Report | None
    is_being_set_up: bool

    @classmethod
    def of(cls, pod: Manifest) -> "KnownPod":
        metadata = pod["metadata"]
        job_uid = metadata["labels"].get(JOB_UID_LABEL)
        return cls(metadata["uid"], job_uid, worker_of(pod), final_report(pod), is_being_set_up(pod))


@dataclass(frozen=True)
class PodList:
    version: int
    pods: dict[str, KnownPod]


def _version(body: Manifest, deleted: bool = False) -> float:
    # A deletion may carry the version of the last change.
    return int(body["metadata"]["resourceVersion"]) + deleted / 2


@dataclass
class Cache:
    job: Manifest | None = None
    pods: dict[str, KnownPod] = field(default_factory=dict)
    _job_version: float = 0
    # Of deleted pods too, until the next list.
    _pod_versions: dict[str, float] = field(default_factory=dict)
    _list_version: float = 0

    @property
    def knows_the_job(self) -> bool:
        """Or knows that there is none."""
        return self._job_version > 0

    def offer_job(self, body: Manifest, deleted: bool = False) -> bool:
        """True if it is news."""
        if (version := _version(body, deleted)) <= self._job_version:
            return False
        metadata = {
            key: value for key, value in body["metadata"].items() if key not in ("managedFields", "annotations")
        }
        self.job, self._job_version = None if deleted else {**body, "metadata": metadata}, version
        return True

    def lose_job(self, missed: Manifest | None) -> None:
        """A live read that began when the job was `missed` has found none."""
        if self.job is missed:
            self.job, self._job_version = None, max(self._job_version, 0.5)

    def offer_pod(self, pod: Manifest, deleted: bool = False) -> bool:
        name, version = pod["metadata"]["name"], _version(pod, deleted)
        if version <= max(self._list_version, self._pod_versions.get(name, 0)):
            return False
        self._pod_versions[name] = version
        before = self.pods.pop(name, None)
        if not deleted:
            self.pods[name] = KnownPod.of(pod)
        return self.pods.get(name) != before

    def take_list(self, listed: PodList) -> None:
        if listed.version < self._list_version:
            return
        self._list_version = listed.version
        self._pod_versions = {name: at for name, at in self._pod_versions.items() if at > listed.version}
        since = {name: pod for name, pod in self.pods.items() if name in self._pod_versions}
        self.pods = {name: pod for name, pod in listed.pods.items() if name not in self._pod_versions} | since
