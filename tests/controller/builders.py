"""A job, its workers and their agents in memory, for driving the lifecycle pass by pass."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.messages import Outcome, Report, Resumption, RunReport
from finetune_api.status import Cause, Output, Progress, SavedCheckpoint, Status
from finetune_operator.lifecycle.decide import decide
from finetune_operator.lifecycle.decision import Assign, Create, Delete
from finetune_operator.lifecycle.seen import Seen, Worker
from finetune_operator.manifests.merge import merge
from tests.support.jobs import manifest

UNREACHABLE = Cause(kind="Waiting", reason="AgentUnreachable", message="It does not answer.")
UNSCHEDULABLE = Cause(kind="Waiting", reason="Unschedulable", message="0/2 nodes are available.")


def job(name="job", labels=None, **spec):
    body = manifest(name, **spec)
    body["metadata"] |= {"uid": "abcdef-123", "labels": labels or {}}
    return FineTuneJob.model_validate(body)


class World:
    """Workers are named by their slot in the attempt under way, or else in the roster."""

    def __init__(self, nodes=2, parent=None, **spec):
        self.parent = parent
        self.settings = {**spec, "workers": {"nodes": nodes, **spec.get("workers", {})}}
        self.job = job(**self.settings)
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.workers, self.reports, self.events = {}, {}, []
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
        state = self.status.lifecycle
        return state.group.members if state.group else state.roster

    @property
    def orders(self):
        return [self.workers[name].told[0] for name in self.names if name in self.workers]

    def decide(self, seconds_later=0):
        self.now += timedelta(seconds=seconds_later)
        seen = Seen(dict(self.workers), dict(self.reports), None, "ours", knows_jobs=True, parent=self.parent)
        self.decision = decision = decide(self.job, seen, self.now)
        # Through JSON, as the API server stores it.
        self.job = self.job.model_copy(update={"status": Status.model_validate_json(decision.status.to_json())})
        self.events += decision.events
        for action in decision.actions:
            match action:
                case Create(name, _, avoid):
                    group = self.status.lifecycle.pod_group
                    self.workers[name] = Worker(name, "pending", created_at=self.now, avoids=avoid, pod_group=group)
                case Assign(name, assignment):
                    self.workers[name] = replace(self.workers[name], told=(assignment.order, assignment.attempt))
                case Delete(name):
                    del self.workers[name]
        return decision

    def edit(self, **spec):
        self.settings = merge(self.settings, spec)
        metadata = self.job.metadata.model_copy(update={"generation": self.job.metadata.generation + 1})
        self.job = self.job.model_copy(update={"spec": job(**self.settings).spec, "metadata": metadata})
        self.decide()

    def come_up(self, *slots):
        """Those in these slots of the roster, or else all. Slot N's worker lands on node-N."""
        for name, worker in self.workers.items():
            slot = int(name.split("-")[-2])
            if worker.state == "pending" and (slot in slots or not slots):
                self.workers[name] = replace(
                    worker, state="running", address="worker", node=f"node-{slot}", obstacle=None
                )
                self.reports[name] = Report(prepared=True, rendezvous_port=1234)
        self.decide()

    def change(self, slot, **fields):
        self.workers[self.names[slot]] = replace(self.workers[self.names[slot]], **fields)
        self.decide()

    def change_spare(self, slot, **fields):
        name = self.status.lifecycle.roster[slot]
        self.workers[name] = replace(self.workers[name], **fields)
        self.decide()

    def actions(self, kind):
        return [action for action in self.decision.actions if isinstance(action, kind)]

    def remove(self, slot):
        del self.workers[self.names[slot]]
        self.decide()

    def report(self, slot, **fields):
        before = self.reports[self.names[slot]]
        if before.attempt != self.status.attempt:
            before = before.model_copy(update={"attempt": self.status.attempt, "outcome": None, "run": RunReport()})
        self.reports[self.names[slot]] = before.model_copy(update=fields)
        self.decide()

    def train(self, from_step, to_step, saved=None, reached=0):
        """Each step takes a second."""
        resumption = Resumption(step=from_step, reached_step=reached, kept_seconds=from_step, time=self.now.timestamp())
        self.now += timedelta(seconds=to_step - from_step)
        run = RunReport(
            stage="Training",
            run_id="run",
            strategy="ddp",
            resumption=resumption,
            progress=Progress(step=to_step, total_steps=100),
            kept_seconds=to_step,
            step_ended_at=self.now.timestamp(),
            checkpoint=saved and SavedCheckpoint(step=saved, uri=f"step-{saved}"),
        )
        self.report(0, run=run)

    def end(self, *kinds):
        """The members report these outcomes, in slot order. None says nothing."""
        for slot, kind in enumerate(kinds):
            if kind and self.status.lifecycle.group:
                self.report(slot, outcome=Outcome(kind=kind, reason=f"{kind}Reason", message=f"{kind} on {slot}."))

    def finish(self):
        self.report(0, outcome=Outcome(kind="Succeeded"), run=RunReport(output=Output(model="model")))
