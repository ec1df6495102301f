"""Jobs on a cluster."""

import json
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

from finetune_api import API_VERSION, GROUP, PLURAL
from finetune_api.rollout_pods import VLLM_CONTAINER
from finetune_api.terminal import printable
from finetune_client.backend import Backend, StoredJob, Use
from finetune_client.changes import Change
from finetune_client.cluster.api import ApiError, KubeApi, core_path, jobs_path
from finetune_client.cluster.claims import default_claim, require_claim
from finetune_client.cluster.companions import apply_companion
from finetune_client.cluster.kubeconfig import KubeContext
from finetune_client.cluster.session import PodSession, no_operator
from finetune_client.cluster.storage import ClusterStorage
from finetune_client.cluster.submission import Submission, require_sound_data
from finetune_client.definition import JobDefinition
from finetune_client.display import Display
from finetune_client.errors import ConnectionLost, FinetuneError, InvalidArgument, InvalidInput, JobNotFound
from finetune_client.storage import Storage, explaining_storage_errors
from finetune_client.transfer.files import BucketFiles, FilesError
from finetune_client.transfer.uploads import Content
from finetune_operator.lifecycle.decision import Event
from finetune_operator.manifests import CONTAINER, JOB_UID_LABEL, ROLE_LABEL

# A job with this label exists for a moment, only to be given a status. See `_with_status`.
PROBE_LABEL = f"{GROUP}/probe"
_WATCH_SECONDS, _OPERATOR_SECONDS = 2, 30


class ClusterBackend(Backend):
    def __init__(self, display: Display, namespace: str | None, context: str | None) -> None:
        super().__init__(display)
        self._api = KubeApi(KubeContext.load(context))
        self._chosen_namespace, self._chosen_context = namespace, context
        self._namespace = namespace or self._api.context.namespace

    def submit(self, definitions: Sequence[JobDefinition]) -> list[StoredJob]:
        first, content_of = definitions[0], cache(Content.of)
        namespace = self._namespace_for(first)
        for definition in definitions:
            if not definition.inherited_paths:
                require_sound_data(definition)
        for companion in first.companions:
            self.display.line(f"Applied the {apply_companion(self._api, companion, namespace, first.source)}.")
        # This fails before any file is read through, if the cluster takes no jobs from this user.
        self._api.find(f"{jobs_path(namespace)}/{first.name}")
        submissions = [
            Submission.of(each, namespace, content_of) for each in self._with_storage(definitions, namespace)
        ]
        for path in {given.path for submission in submissions for given in submission.paths_outside_storage()}:
            self.display.line(f"{path} is not on this machine, so the workers' pods have to have it.", "yellow")
        for submission in submissions:
            submission.apply(self._api, dryRun="All")
        by_storage: dict[str, list[Submission]] = {}
        for submission in submissions:
            by_storage.setdefault(json.dumps(submission.job.spec["storage"]), []).append(submission)
        for group in by_storage.values():
            self._store_inputs(group)
        return [self._start(submission) for submission in submissions]

    def get(self, name: str, namespace: str | None = None) -> StoredJob:
        namespace = namespace or self._namespace
        if manifest := self._api.find(f"{jobs_path(namespace)}/{name}"):
            return StoredJob(manifest)
        raise JobNotFound(
            f"There is no job {name} in the namespace {namespace}: `finetune list` shows those there are."
        )

    def jobs(self, all_namespaces: bool = False) -> list[StoredJob]:
        path = f"/apis/{API_VERSION}/{PLURAL}" if all_namespaces else jobs_path(self._namespace)
        return [StoredJob(manifest) for manifest in self._api.items(path, labelSelector=f"!{PROBE_LABEL}")]

    def versions_after(self, job: StoredJob) -> Iterator[StoredJob]:
        query = {"fieldSelector": f"metadata.name={job.name}", "timeoutSeconds": _WATCH_SECONDS, "watch": "true"}
        version = job.manifest["metadata"]["resourceVersion"]
        for line in self._api.lines(jobs_path(job.namespace), resourceVersion=version, **query):
            change = json.loads(line) if line.endswith(b"\n") else {}
            if change.get("type") == "ERROR":
                # The server no longer has what came after a version this old, so the job is polled until it changes.
                time.sleep(_WATCH_SECONDS / 2)
            if change.get("type") != "MODIFIED":
                return
            yield StoredJob(change["object"])

    def events(self, job: StoredJob) -> dict[str, Event]:
        events = []
        # Following a job is worth more than its events, for a user who may not list them.
        with suppress(ApiError):
            events = self._api.items(core_path(job.namespace, "events"), fieldSelector=f"involvedObject.uid={job.uid}")
        return {
            each["metadata"]["uid"]: Event(each.get("reason", ""), each.get("message", ""), each["type"] == "Warning")
            for each in sorted(events, key=lambda each: int(each["metadata"]["resourceVersion"]))
        }

    def set_suspended(self, job: StoredJob, suspended: bool) -> StoredJob:
        # Only an edit starts a failed job again, so the field is first set to what it is not.
        values = (True, False) if job.status.phase == "Failed" and not suspended else (suspended,)
        for value in values:
            patch = {"metadata": {"uid": job.uid}, "spec": {"suspend": value}}
            job = StoredJob(self._api.call("PATCH", f"{jobs_path(job.namespace)}/{job.name}", patch))
        return job

    def delete(self, job: StoredJob) -> None:
        options = {"preconditions": {"uid": job.uid}, "propagationPolicy": "Background"}
        with self._api.ignoring_not_found():
            self._api.call("DELETE", f"{jobs_path(job.namespace)}/{job.name}", options)

    def storage(self, job: StoredJob, use: Use) -> AbstractContextManager[Storage]:
        return self._storage(job, use, lambda: job)

    def forwarded(self, job: StoredJob, port: int) -> AbstractAsyncContextManager[int]:
        from finetune_client.cluster.port_forward import forwarded_port

        if not (group := job.status.lifecycle.group):
            raise ConnectionLost(f"The job {job.name} is between two attempts.")
        return forwarded_port(self._api, job.namespace, group.members[0], port)

    def worker_output(self, job: StoredJob) -> Iterator[str]:
        path = core_path(job.namespace, "pods")
        for pod in self._api.items(path, labelSelector=f"{JOB_UID_LABEL}={job.uid},!{ROLE_LABEL}"):
            yield from self._container_output(f"{path}/{pod['metadata']['name']}", CONTAINER)
        for pod in self._api.items(path, labelSelector=f"{JOB_UID_LABEL}={job.uid},{ROLE_LABEL}"):
            name, containers = pod["metadata"]["name"], {each["name"] for each in pod["spec"]["containers"]}
            for container in filter(containers.__contains__, (CONTAINER, VLLM_CONTAINER)):
                lines = self._container_output(f"{path}/{name}", container)
                yield from (f"[{name}/{container}] {line}" for line in lines)

    def inputs_folder(self, job: StoredJob) -> Path | None:
        return None

    def options_for(self, job: StoredJob) -> str:
        namespace = f" -n {job.namespace}" if job.namespace != self._api.context.namespace else ""
        return namespace + (f" --context {shlex.quote(self._chosen_context)}" if self._chosen_context else "")

    def _container_output(self, pod_path: str, container: str) -> Iterator[str]:
        try:
            lines = self._api.lines(f"{pod_path}/log", container=container)
            yield from (printable(line.decode(errors="replace").rstrip()) for line in lines)
        except ApiError as error:
            # A container that has not started has no log.
            if error.lacks_right:
                raise

    def _namespace_for(self, definition: JobDefinition) -> str:
        written = definition.job.metadata.namespace if "namespace" in definition.metadata else None
        if written and self._chosen_namespace not in (None, written):
            raise InvalidArgument(
                f"{definition.source} is for the namespace {written}, and not {self._chosen_namespace}: leave out -n, "
                "or remove metadata.namespace."
            )
        return written or self._namespace

    def _with_storage(self, definitions: Sequence[JobDefinition], namespace: str) -> list[JobDefinition]:
        if all(definition.job.spec.storage for definition in definitions):
            return list(definitions)
        claim = default_claim(self._api, namespace)
        self.display.line(f"The job names no storage, so it gets the namespace's only claim, {claim}.")
        return [
            each if each.job.spec.storage else each.edited([Change("storage.claimName", claim)]) for each in definitions
        ]

    def _store_inputs(self, submissions: list[Submission]) -> None:
        """The submissions have the same storage."""
        job, uploads = submissions[0].job, {each.path: each for one in submissions for each in one.uploads}
        claim = require_claim(self._api, job.namespace, job.claim_name) if job.claim_name else None
        # A claim that has no volume yet may take minutes to get one.
        can_glance = not claim or claim["status"].get("phase") == "Bound"
        expected = dict.fromkeys(given.path for each in submissions for given in each.expected_on_storage)
        if not uploads and not (can_glance and expected):
            if expected:
                self.display.line(f"Not on this machine, so expected on the claim: {', '.join(expected)}.", "yellow")
            return
        try:
            with self._storage(
                job, Use.UPLOAD if uploads else Use.GLANCE, cache(partial(self._with_status, job))
            ) as storage:
                root = storage.at(storage.root)
                for submission in submissions:
                    submission.require_on(root)
                for upload in uploads.values():
                    try:
                        upload.send(root, self.display)
                    except FilesError as error:
                        if not isinstance(root, BucketFiles):
                            raise
                        # This machine's credentials may be for reading only.
                        self.display.line(f"{error} Trying with the job's own credentials.")
                        upload.send(root := storage.through_pod(storage.root), self.display)
        except FinetuneError as error:
            if uploads or isinstance(error, InvalidInput):
                raise
            self.display.line(f"The job's files were not looked for on its storage. {error}", "yellow")

    def _start(self, submission: Submission) -> StoredJob:
        job = submission.apply(self._api)
        if job.is_finished and job.status.phase == "Failed" and not job.spec.get("suspend"):
            job = self.set_suspended(job, False)
        is_new = job.manifest["metadata"]["generation"] == 1 and not job.is_current
        self.display.line(
            f"{'Submitted' if is_new else 'Applied'} the job {job.name} in the namespace {job.namespace}."
        )
        return job

    @contextmanager
    def _storage(self, job: StoredJob, use: Use, with_status: Callable[[], StoredJob]) -> Iterator[ClusterStorage]:
        with (
            explaining_storage_errors(),
            closing(PodSession(self._api, with_status, use, self.display.line)) as session,
        ):
            yield ClusterStorage(job.spec, job.namespace, job.name, session)

    def _with_status(self, job: StoredJob) -> StoredJob:
        """Learns the image and the chart's settings that the operator would give a job that does not exist yet.

        A tenant cannot read the chart. So a suspended copy is created, which gets a status and no pods, and is deleted
        at once. The job itself is created only when its files are all there.
        """
        path, deadline = jobs_path(job.namespace), time.monotonic() + _OPERATOR_SECONDS
        labels = job.manifest["metadata"].get("labels", {}) | {PROBE_LABEL: str(int(time.time()))}
        metadata = {
            "generateName": "finetune-probe-",
            "labels": labels,
            "annotations": job.manifest["metadata"]["annotations"],
        }
        self._delete_stale_probes(job.namespace)
        copy = job.manifest | {"metadata": metadata, "spec": job.spec | {"suspend": True}}
        probe = StoredJob(self._api.call("POST", path, copy))
        try:
            while time.monotonic() < deadline:
                if seen := next((each for each in self.versions_after(probe) if each.is_current), None):
                    return StoredJob(seen.manifest | {"metadata": job.manifest["metadata"] | {"uid": probe.uid}})
            raise no_operator(job.namespace)
        finally:
            self.delete(probe)

    def _delete_stale_probes(self, namespace: str) -> None:
        for manifest in self._api.items(jobs_path(namespace), labelSelector=PROBE_LABEL):
            made = manifest["metadata"]["labels"][PROBE_LABEL]
            if not made.isdecimal() or int(made) < time.time() - 2 * _OPERATOR_SECONDS:
                self.delete(StoredJob(manifest))
