"""A job, its workers and their node agents in memory, for driving the lifecycle one reconcile at a time."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.messages import Outcome, Report, Resumption, RunReport
from finetune_api.status import Cause, Output, Progress, SavedCheckpoint, Status
from finetune_operator.lifecycle.decide import decide
from finetune_operator.lifecycle.decision import AssignWorker, CreateWorker, DeleteWorker
from finetune_operator.lifecycle.observed import ObservedState, Worker
from finetune_operator.lifecycle.roles import is_rollout_pod
from finetune_operator.manifests.merge import merge
from tests.support.jobs import manifest

UNREACHABLE = Cause(kind="Waiting", reason="AgentUnreachable", message="It does not answer.")
UNSCHEDULABLE = Cause(kind="Waiting", reason="Unschedulable", message="0/2 nodes are available.")


def job(name="job", labels=None, **spec):
    body = manifest(name, **spec)
    body["metadata"] |= {"uid": "abcdef-123", "labels": labels or {}}
    return FineTuneJob.model_validate(body)


class World:
    """One job and its workers. Methods pick a worker by its node rank in the attempt, or else by its replica index."""

    def __init__(self, nodes=2, parent=None, **spec):
        self.parent = parent
        # A test may change these, as the chart or the API server would.
        self.default_image, self.vllm_image, self.chart_defaults, self.refusal = "ours", "vllm", "first", None
        self.settings = {**spec, "workers": {"nodes": nodes, **spec.get("workers", {})}}
        self.job = job(**self.settings)
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.workers, self.reports, self.events, self.silences = {}, {}, [], {}
        self.decide()

    @classmethod
    def training(cls, nodes=2, **spec):
        world = cls(nodes, **spec)
        world.come_up()
        world.train(from_step=0, to_step=5)
        return world

    @property
    def status(self):
        return self.job.status

    @property
    def counts(self):
        return {"preemptions": self.status.preemptions, "failures": self.status.failures}

    @property
    def names(self):
        lifecycle = self.status.lifecycle
        return lifecycle.group.members if lifecycle.group else lifecycle.roster

    @property
    def orders(self):
        return [self.workers[name].assigned[0] for name in self.names if name in self.workers]

    def decide(self, seconds_later=0):
        self.now += timedelta(seconds=seconds_later)
        observed = ObservedState(
            dict(self.workers),
            dict(self.reports),
            self.refusal,
            self.default_image,
            self.chart_defaults,
            can_look_up_jobs=True,
            parent_job=self.parent,
            silences=self.silences,
            vllm_image=self.vllm_image,
        )
        self.decision = decision = decide(self.job, observed, self.now)
        # The status goes through JSON, as it does when the API server stores it.
        self.job = self.job.model_copy(update={"status": Status.model_validate_json(decision.status.to_json())})
        self.events += decision.events
        for action in decision.actions:
            match action:
                case CreateWorker(name, _, excluded_nodes) if not self.refusal:
                    group = self.status.lifecycle.pod_group
                    self.workers[name] = Worker(
                        name, "pending", created_at=self.now, excluded_nodes=excluded_nodes, pod_group=group
                    )
                case AssignWorker(name, assignment):
                    self.workers[name] = replace(
                        self.workers[name],
                        assigned=(assignment.order, assignment.attempt),
                        assigned_servers=assignment.rollout_servers,
                    )
                case DeleteWorker(name):
                    del self.workers[name]
        return decision

    def edit(self, **spec):
        self.settings = merge(self.settings, spec)
        metadata = self.job.metadata.model_copy(update={"generation": self.job.metadata.generation + 1})
        self.job = self.job.model_copy(update={"spec": job(**self.settings).spec, "metadata": metadata})
        self.decide()

    def come_up(self, *indexes):
        """Starts the pending workers with these replica indexes, or else all. Replica N lands on node-N.

        The rollout pods' indexes are "r0", "r1" and so on.
        """
        for name, worker in self.workers.items():
            index = name.split("-")[-2]
            if worker.state == "pending" and (index in map(str, indexes) or not indexes):
                self.workers[name] = replace(
                    worker, state="running", address="worker", node=f"node-{index}", blocker=None
                )
                self.reports[name] = Report(
                    prepared=True, rendezvous_port=1234, sampler_port=8000 if is_rollout_pod(name) else None
                )
        self.decide()

    def change(self, index, **fields):
        self.workers[self.names[index]] = replace(self.workers[self.names[index]], **fields)
        self.decide()

    def change_replica(self, index, **fields):
        name = self.status.lifecycle.roster[index]
        self.workers[name] = replace(self.workers[name], **fields)
        self.decide()

    def actions(self, kind):
        return [action for action in self.decision.actions if isinstance(action, kind)]

    def remove(self, index):
        del self.workers[self.names[index]]
        self.decide()

    def report(self, index, **fields):
        before = self.reports[self.names[index]]
        if before.attempt != self.status.attempt:
            before = before.model_copy(update={"attempt": self.status.attempt, "outcome": None, "run": RunReport()})
        self.reports[self.names[index]] = before.model_copy(update=fields)
        self.decide()

    def train(self, from_step, to_step, saved=None, reached=0):
        """The leader reports that it has trained these steps, each of which takes a second."""
        resumption = Resumption(step=from_step, reached_step=reached, kept_seconds=from_step, time=self.now.timestamp())
        self.now += timedelta(seconds=to_step - from_step)
        run = RunReport(
            stage="Training",
            run_id="run",
            strategy="ddp",
            resumption=resumption,
            progress=Progress(step=to_step, total_steps=100),
            kept_seconds=to_step,
            tokens=100 * to_step,
            step_ended_at=self.now.timestamp(),
            checkpoint=saved and SavedCheckpoint(step=saved, uri=f"step-{saved}"),
        )
        self.report(0, run=run)

    def end(self, *kinds):
        """The members report these outcomes, in order of node rank. None stands for no report."""
        for index, kind in enumerate(kinds):
            if kind and self.status.lifecycle.group:
                self.report(index, outcome=Outcome(kind=kind, reason=f"{kind}Reason", message=f"{kind} on {index}."))

    def finish(self):
        self.report(0, outcome=Outcome(kind="Succeeded"), run=RunReport(output=Output(model="model")))
