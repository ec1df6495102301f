"""An in-memory API server, kubelets and node agents, to take the real backend through thousands of faults a second."""

import copy
import itertools
import json
from datetime import UTC, datetime, timedelta

from finetune_api.messages import ASSIGNMENT_ANNOTATION, Outcome, Report, RunReport
from finetune_api.status import Cause, Output
from finetune_operator.backends.kube import ApiError, KubeClient
from finetune_operator.lifecycle.observed import UNREACHABLE
from finetune_operator.lifecycle.roles import is_rollout_pod
from finetune_operator.manifests.merge import merge
from tests.support.jobs import manifest


class Crash(Exception):
    """The operator has died in a call."""


class FakeApi:
    find = KubeClient.find

    def __init__(self, on_write, **spec):
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self._versions, self._on_write = itertools.count(1), on_write
        self.version, self.pods, self.history = 0, {}, []
        # This counts down at both ends of each write, since a crash may come before or after it has taken effect.
        self.crash_countdown = None
        self.job = merge(manifest(**spec), {"metadata": {"namespace": "team", "uid": "abcdef", "generation": 1}})
        self.store(self.job)

    def store(self, body, deleted=False):
        body["metadata"]["resourceVersion"] = str(version := next(self._versions))
        self.version = version
        self.history.append((copy.deepcopy(body), deleted))
        return copy.deepcopy(body)

    def edit(self, **spec):
        self.job["spec"] = merge(self.job["spec"], spec)
        self.job["metadata"]["generation"] += 1
        self.store(self.job)

    def delete(self, name):
        pod = self.pods[name]
        pod["metadata"].setdefault("deletionTimestamp", (self.now + timedelta(seconds=125)).isoformat())
        return self.store(pod)

    def remove(self, name):
        self.store(self.pods.pop(name), deleted=True)

    async def create(self, path, build):
        return await self.call("POST", path, build())

    async def call(self, method, path, body=None, **_):
        if method == "GET":
            return copy.deepcopy(self._get(path))
        self._count_down()
        answer = self._write(method, path, copy.deepcopy(body))
        self._count_down()
        return answer

    def _count_down(self):
        if self.crash_countdown is not None:
            self.crash_countdown -= 1
            if self.crash_countdown < 0:
                raise Crash

    def _get(self, path):
        if path.endswith("/pods"):
            return {"metadata": {"resourceVersion": str(self.version)}, "items": list(self.pods.values())}
        return {"spec": {"accessModes": ["ReadWriteMany"]}} if "persistentvolumeclaims" in path else self.job

    def _write(self, method, path, body):
        name = path.rpartition("/")[2]
        if name == "status":
            if body["metadata"]["resourceVersion"] != self.job["metadata"]["resourceVersion"]:
                raise ApiError(409, "modified", "Conflict")
            self._on_write("status", body["status"])
            self.job["status"] = body["status"]
            return self.store(self.job)
        if name == "pods":
            if (name := body["metadata"]["name"]) in self.pods:
                raise ApiError(409, "exists", "AlreadyExists")
            self._on_write("create", name)
            body["metadata"] |= {"uid": str(self.version), "creationTimestamp": self.now.isoformat()}
            self.pods[name] = body
            return self.store(body)
        if "/pods/" not in path:
            return body
        if name not in self.pods:
            raise ApiError(404, "not found")
        if method == "DELETE":
            return self.delete(name)
        self.pods[name]["metadata"]["annotations"] |= body["metadata"]["annotations"]
        self._on_write("assign", (name, assignment_of(self.pods[name])))
        return self.store(self.pods[name])


def assignment_of(pod):
    return json.loads(pod["metadata"]["annotations"][ASSIGNMENT_ANNOTATION])


class Nodes:
    def __init__(self, api):
        self._api = api
        # Node agents' reports, and the pods whose nodes are cut off, are kept by pod name.
        self.agents, self.cut_off = {}, set()

    def work(self, name):
        """One pod's kubelet and node agent do the next thing that is due."""
        pod, report = self._api.pods[name], self.agents.get(name)
        if name in self.cut_off:
            return
        if "deletionTimestamp" in pod["metadata"]:
            self.vanish(name)
        elif "status" not in pod:
            pod["spec"]["nodeName"] = f"node-{pod['metadata']['uid']}"
            self.agents[name] = Report(
                prepared=True, rendezvous_port=1, sampler_port=2 if is_rollout_pod(name) else None
            )
            self._set_state(pod, {"running": {}})
        elif report:
            self._obey(pod, report, assignment_of(pod))

    def end(self, name, kind):
        if (
            (report := self.agents.get(name))
            and not report.outcome
            and (report.attempt or (is_rollout_pod(name) and kind == "Failed"))
        ):
            report.outcome = Outcome(kind=kind, reason="Crashed")
            report.run = RunReport(output=Output(model="model") if kind == "Succeeded" else None)

    def exit(self, name, code):
        if self.agents.pop(name, None):
            self._set_state(self._api.pods[name], {"terminated": {"exitCode": code}})

    def vanish(self, name):
        self.agents.pop(name, None)
        self.cut_off.discard(name)
        self._api.remove(name)

    def lose(self, name):
        if name in self.agents:
            self.cut_off.add(name)
            conditions = [{"type": "Ready", "status": "False"}, {"type": "ContainersReady", "status": "True"}]
            self._api.pods[name]["status"]["conditions"] = conditions
            self._api.store(self._api.pods[name])

    def _obey(self, pod, report, assignment):
        name, order = pod["metadata"]["name"], assignment["order"]
        if assignment["attempt"] > report.attempt:
            report.attempt, report.outcome, report.run = assignment["attempt"], None, RunReport(stage="Training")
        if order in ("drain", "abort"):
            self.end(name, "Stopped")
        elif order == "exit":
            self.exit(name, 0)

    def _set_state(self, pod, state):
        name = pod["metadata"]["name"]
        pod["status"] = {"podIP": name, "containerStatuses": [{"name": "worker", "state": state}]}
        self._api.store(pod)


class FakeAgentPoller:
    """Stands in for AgentPoller. Its reports are brought up to date only by `poll`."""

    def __init__(self):
        self.targets, self.reports, self.unreachable, self.silences = set(), {}, {}, {}

    def set_targets(self, addresses):
        self.targets = set(addresses)
        self.unreachable = {name: cause for name, cause in self.unreachable.items() if name in addresses}

    def retain_reports(self, names):
        self.reports = {name: report for name, report in self.reports.items() if name in names}

    def poll(self, nodes):
        for name in self.targets:
            if name in nodes.agents and name not in nodes.cut_off:
                self.reports[name] = nodes.agents[name].model_copy(deep=True)
                self.unreachable.pop(name, None)
            else:
                self.unreachable[name] = Cause(kind="Waiting", reason=UNREACHABLE, message="")
