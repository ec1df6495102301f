"""A FineTuneJob's status, which is also all that the operator remembers of a job between reconciles."""

from datetime import datetime
from typing import Literal

from pydantic import Field

from finetune_api.base import Document
from finetune_api.how import MAX_METRICS

Phase = Literal["Pending", "Starting", "Running", "Recovering", "Suspended", "Succeeded", "Failed"]


class Condition(Document):
    type: str
    """The condition's name: Ready, Reconciling, Stalled, Succeeded or Failed."""
    status: Literal["True", "False"]
    """Whether the condition holds."""
    reason: str
    """Why the job is in its phase, in one CamelCase word."""
    message: str
    """Why the job is in its phase, in sentences."""
    last_transition_time: datetime
    """When the condition's `status` last changed."""
    observed_generation: int
    """The generation of the spec that the condition describes."""


class DataCounts(Document):
    rows: int
    """The number of rows in one epoch of training, with their repeats."""
    skipped: int = 0
    """The number of rows that were left out as invalid or too long."""
    truncated: int = 0
    """The number of rows that were cut to `data.maxLength`."""
    eval_rows: int | None = None
    """The number of held-out rows that the model is evaluated on. Held-out rows that were skipped or cut are counted in
    `skipped` and `truncated`, with the training rows."""


class Progress(Document):
    step: int
    """The number of the last finished optimizer step."""
    total_steps: int
    """The number of optimizer steps in the whole run."""
    loss: float | None = None
    """The training loss of the last finished step."""
    reward: float | None = None
    """The mean reward of the last finished step, if the method has rewards."""
    tokens_per_second: int | None = None
    """The recent throughput in tokens per second, over all ranks."""
    eta_seconds: int | None = None
    """The seconds that are left at the recent speed."""


class SavedCheckpoint(Document):
    step: int
    """The step after which the checkpoint was saved."""
    uri: str
    """The checkpoint's folder, as the workers see it."""


class Baseline(Document):
    loss: float
    """The method's loss on the held-out rows before the job's first step."""
    accuracy: float | None = None
    """The method's accuracy on the held-out rows before the job's first step."""
    metrics: dict[str, float] = Field({}, max_length=MAX_METRICS)
    """The mean of each of `evaluation.metrics` before the job's first step."""


class Evaluated(Document):
    step: int
    """The latest step that was evaluated. Until there is one, it is the step that the job started from."""
    loss: float
    """The method's loss on the held-out rows. For grpo it is the mean reward, negated."""
    accuracy: float | None = None
    """For sft, the token accuracy: the share of supervised tokens that were the model's likeliest, given the right
    tokens before them. It is not the share of right answers, which `metrics` has. For dpo, the share of pairs that the
    model ranks correctly, and for kto the share of rows that it puts on their label's side."""
    metrics: dict[str, float] = Field({}, max_length=MAX_METRICS)
    """The mean of each of `evaluation.metrics`, over the answers that the model generated for the held-out rows."""
    baseline: Baseline | None = None
    """The same figures before the job's first step."""
    best: SavedCheckpoint | None = None
    """The best checkpoint by `evaluation.best` or else by the evaluation loss, if `evaluation.keepBest` is true."""
    best_loss: float | None = None
    """The evaluation loss of the best checkpoint."""
    best_metrics: dict[str, float] = Field({}, max_length=MAX_METRICS)
    """The mean of each of `evaluation.metrics` at the best checkpoint."""


class Output(Document):
    model: str
    """The folder of the trained model or adapter, as the workers see it."""
    merged: str | None = None
    """The folder of the model with its adapter merged in, if `output.merge` asked for it."""


class Usage(Document):
    gpu_seconds: int = 0
    """The seconds for which the job's pods have held GPUs, times those GPUs. A pod holds them from its scheduling to
    its exit, whether or not it trains."""
    tokens: int = 0
    """The tokens that the run has trained on, which is the sum of `tokens` over the lines of metrics.jsonl."""


class RolloutPods(Document):
    replicas: int
    """The number of rollout pods that the job should have now. It is 0 while the job is suspended or finished."""
    ready: int
    """The number of rollout pods whose sampler takes calls."""
    restarts: int = 0
    """The number of rollout pods that have crashed or been lost and were replaced, over the job's whole life."""
    reason: str | None = None
    """Why a rollout pod is not ready, in one CamelCase word."""
    message: str | None = None
    """Why a rollout pod is not ready, in sentences."""


class Summary(Document):
    step: str
    """The last finished step and the run's total, such as 40/100."""
    loss: str | None = None
    """The last step's loss, to four digits."""
    remaining: str | None = None
    """The time that a running job still needs at its recent speed, such as 3h20m."""


class Cause(Document):
    """Why an attempt ended, or why a job cannot go on."""

    kind: Literal["Requested", "Preemption", "Failure", "Invalid", "Waiting"]
    """The kind of cause, which decides whether it counts as a preemption, as a failure or as neither."""
    reason: str
    """The cause in one CamelCase word."""
    message: str
    """The cause in a sentence."""


class Group(Document):
    """The process group of one attempt."""

    members: list[str]
    """The names of the attempt's pods, by node rank. The first is the leader, which runs rank 0."""
    leader: str
    """The leader's address, at which the ranks rendezvous."""
    what: str
    """A digest of the spec's fields that say what the attempt trains."""
    how: str
    """A digest of the spec's fields that say how the attempt runs."""
    order: Literal["run", "drain", "abort"] = "run"
    """The operator's order to the attempt's node agents. `run` trains, `drain` saves and stops, and `abort` stops at
    once."""
    cause: Cause | None = None
    """Why the attempt is ending, as far as is known."""
    deadline: datetime | None = None
    """When the operator gives up on the attempt's pods that have not stopped."""
    resumed: bool = False
    """Whether the steps that this attempt has to do again have been added to `status.lostSteps`."""
    notices: int = 0
    """How many of the leader's warnings have become events."""
    step_downs: int = 0
    """How many times `auto` steps down from its first choice to leaner memory settings in this attempt."""
    can_step_down: bool = False
    """Whether the workers have leaner settings left, should they run out of memory."""


class SteppedDown(Document):
    times: int
    """How often the job has run out of memory and gone on with leaner settings."""
    under: str
    """A digest of the fields that decide the memory use. Once one of them is edited, `auto` chooses afresh."""


class Clock(Document):
    since: float
    """When the first step began, in Unix seconds, moved later by the time that the job has spent suspended."""
    inherited_seconds: float
    """The seconds of training steps that the run folder already held when this job began."""
    suspended_at: float | None = None
    """When the present suspension began, in Unix seconds."""


class Suspect(Document):
    """A node that has failed the job or gone silent, and may be excluded for that."""

    node: str
    """The Kubernetes node's name."""
    failures: int = 0
    """How many of the job's failures began on the node."""
    avoided: bool = False
    """Whether the node is excluded, so that the job's new pods are kept off it."""
    lacks_gpus: bool = False
    """Whether a pod on the node could not use the GPUs that it asked for."""
    until: datetime
    """When the operator forgets this record of the node."""


class Parent(Document):
    name: str
    """The name of the parent job, which is the one in `model.fromJob` or `continueFrom.job`."""
    folder: str
    """The parent job's run folder, as this job's workers see it."""
    claim_name: str | None = None
    """The parent job's PersistentVolumeClaim, if it differs from this job's."""
    storage: str | None = None
    """A digest of this job's `storage`, on which the parent's `folder` and `claimName` depend."""


class RolloutSlot(Document):
    """One index among a job's rollout pods, whose counts outlast the pod that holds it."""

    name: str
    """The name of the index's present pod."""
    is_ready: bool = False
    """Whether the attempt's leader is told to call the pod."""
    sampler_port: int | None = None
    """The port of the pod's sampler, once that has been ready."""
    chart_defaults: str | None = None
    """A digest of the chart's settings that the pod was made from."""
    has_ended: bool = False
    """Whether the pod has crashed or been lost, and waits to be replaced."""
    retry_at: datetime | None = None
    """When the back-off ends, so that the pod is replaced."""
    setback: Cause | None = None
    """Why the index's last pod ended, until a new one is ready."""
    failures: int = 0
    """The number of this index's pods that have crashed since the last new checkpoint or edit."""
    interruptions: int = 0
    """The number of them that have ended for any other cause in that time."""


class RolloutRoster(Document):
    shape: str
    """A digest of the fields that the rollout pods were made from. When it changes, they are replaced."""
    slots: list[RolloutSlot] = []
    """The rollout pods that should exist, by index."""
    failure: Cause | None = None
    """The cause with which the rollout pods fail the job, once its attempt has saved."""


class Lifecycle(Document):
    roster: list[str] = []
    """The names of the job's replicas, which are the pods that should exist, by slot."""
    rollouts: RolloutRoster | None = None
    """The same for the job's rollout pods."""
    incarnation: int = 0
    """A counter that rises whenever a slot gets a new pod, so that no pod name is used twice."""
    shape: str | None = None
    """A digest of the fields that the replicas were made from. When it changes, the pods are replaced."""
    pod_group: str | None = None
    """The name of the Kueue pod group that the replicas form."""
    parent: Parent | None = None
    """The finished job that this one starts from. It is recorded here because that job may be deleted."""
    continued: Parent | None = None
    """The job that this one continues, which is recorded likewise."""
    active_since: datetime | None = None
    """The time that `activeDeadlineSeconds` counts from."""
    queued_since: datetime | None = None
    """Since when the job has waited for Kueue. That time does not count towards `activeDeadlineSeconds`."""
    short_since: datetime | None = None
    """Since when the job's pods have held some nodes or some of a quota, but too little to train."""
    chart_defaults: str | None = None
    """A digest of the chart's settings that the job's waiting pods were made from."""
    metered_at: datetime | None = None
    """The time up to which `status.usage.gpuSeconds` has been counted."""
    metered_gpus: int = 0
    """The number of GPUs that the job's pods held at that time."""
    saved_at: datetime | None = None
    """When the newest checkpoint was first reported."""
    group: Group | None = None
    """The process group of the attempt that is under way."""
    setback: Cause | None = None
    """The cause that the job is recovering from."""
    retry_at: datetime | None = None
    """When the present back-off ends, so that the next attempt may start."""
    refill_at: datetime | None = None
    """When the operator tries again to replace a pod that exited before it could join the attempt."""
    settled_at: datetime | None = None
    """When an elastic job stops waiting for more pods, and starts or regroups with those that are ready."""
    suspects: list[Suspect] = []
    """The records for node exclusion: the nodes that have lately failed the job or gone silent."""
    fruitless_preemptions: int = 0
    """The number of preemptions since the last new checkpoint or edit."""
    waits: int = 0
    """The number of tries since the last new checkpoint or edit that found storage, the Hub or a node unavailable."""
    revivals: int = 0
    """The number of times that an edit has started the job again after it had failed."""
    stepped_down: SteppedDown | None = None
    """How far `auto` has stepped down to leaner settings after running out of memory."""
    clock: Clock | None = None
    """The times that `status.goodput` is measured from."""


class Status(Document):
    phase: Phase = "Pending"
    """The job's phase: Pending, Starting, Running, Recovering, Suspended, Succeeded or Failed."""
    reason: str | None = None
    """Why the job is in its phase, in one CamelCase word."""
    message: str | None = None
    """Why the job is in its phase, and what to do about it if there is a cure."""
    observed_generation: int = -1
    """The generation of the spec that this status describes. It is -1 until the operator has seen the job."""
    conditions: list[Condition] = []
    """The job's conditions: Ready (running or succeeded), Reconciling, Stalled, Succeeded and Failed."""
    run_id: str | None = None
    """The run's id. It is set when the first step has finished, and from then on the fields that say what to train are
    fixed."""
    attempt: int = 0
    """The number of the latest attempt, counted from 1. Each attempt is a new process group."""
    preemptions: int = 0
    """The number of attempts that the cluster ended. They do not count towards `failurePolicy.maxFailures`."""
    failures: int = 0
    """The number of attempts that ended in a crash or a hang, over the job's whole life."""
    consecutive_failures: int = 0
    """The number of failures since the last new checkpoint or edit. The job fails once it is above
    `failurePolicy.maxFailures`."""
    strategy: str | None = None
    """The engine that the job runs under, with `auto` resolved."""
    device: str | None = None
    """The device that the leader trains on: cpu, or the GPU's name. For a finished run it is the device of the last
    step."""
    world_size: int | None = None
    """The world size: the number of ranks in the latest attempt."""
    rollouts: RolloutPods | None = None
    """The state of the job's rollout pods, if it has had any."""
    worker_image: str | None = None
    """The operator's default image, which the job keeps once it has finished a step. The pods use it unless
    `workers.image` is set."""
    platform: str | None = None
    """The chart's settings for this job's pods as JSON, unless all are defaults. The client builds its pod for moving
    files from them, since a job's owner cannot read the chart."""
    start_time: datetime | None = None
    """When the operator first asked for the job's pods."""
    completion_time: datetime | None = None
    """When the job succeeded or failed. It is cleared if an edit starts a failed job again."""
    usage: Usage = Usage()
    """What the job has used, over all its attempts."""
    data: DataCounts | None = None
    """How many rows are trained on, held out, skipped and truncated."""
    progress: Progress | None = None
    """How far the run is. It is updated at most every 10 seconds, and less often when the operator has many jobs."""
    summary: Summary | None = None
    """The progress in the short texts that `kubectl get` shows."""
    evaluation: Evaluated | None = None
    """The latest evaluation on the held-out rows, and the best checkpoint."""
    checkpoint: SavedCheckpoint | None = None
    """The newest complete checkpoint."""
    resumed_from_step: int | None = None
    """The step of the checkpoint that the latest attempt started from."""
    lost_steps: int = 0
    """The number of finished steps that had to be done again after an interruption."""
    goodput: float | None = None
    """The share of the job's time that went into kept steps: their seconds, over the seconds since the first step
    began, less any suspension."""
    episode_port: int | None = None
    """With `grpo.agent.external`, the loopback port in the leader's pod at which the attempt offers its episodes."""
    output: Output | None = None
    """The folders of the models that the job has written."""
    lifecycle: Lifecycle = Lifecycle()
    """The operator's own records, which it keeps between reconciles. Their form may change between releases."""
