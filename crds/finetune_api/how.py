"""The half of the spec that says how to run. It can be edited at any time."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from finetune_api.base import (
    WHOLE,
    Count,
    Entrypoint,
    FunctionName,
    Location,
    Name,
    Positive,
    PythonSource,
    Rule,
    Section,
)
from finetune_api.gpus import Gpus, device_count, gpus_in, is_whole_gpu

BUILT_IN_METRICS = ("exactMatch", "validJson", "jsonMatch", "toolCallMatch", "wordErrorRate")
MAX_METRICS = 16


class Fsdp(Section):
    sharding: Literal["full", "grad-op", "hybrid", "none"] = "full"
    """What FSDP shards. `full` shards the weights, the gradients and the optimizer state, like ZeRO stage 3, and
    keeps the weights gathered through a step only with memory to spare. `grad-op` always does, like ZeRO stage 2.
    `hybrid` shards within a node and replicates across nodes (HSDP). `none` replicates everything."""


class DeepSpeed(Section):
    stage: Annotated[int, Field(ge=1, le=3), WHOLE] = 2
    """The ZeRO stage. Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3 also the weights."""


_MAX_DEGREE = 1024
Degree = Annotated[int, Field(ge=1, le=_MAX_DEGREE), WHOLE]


class Parallelism(Section):
    tensor: Degree = 1
    """The degree of tensor parallelism: how many ranks share each layer's matrices."""
    pipeline: Degree = 1
    """The degree of pipeline parallelism: the number of pipeline stages, each of which holds consecutive layers."""
    expert: Degree = 1
    """The degree of expert parallelism: how many ranks share each layer's experts. They are drawn from the
    tensor-parallel, context-parallel and data-parallel ranks."""
    context: Degree = 1
    """The degree of context parallelism: how many ranks share each micro-batch's tokens, for sequences that are too
    long for one device. Every engine has it. With `strategy.type: auto`, a degree of 1 is raised if one sequence would
    not fit otherwise."""

    @property
    def splits_model(self) -> bool:
        """Whether a rank computes with only a part of the model."""
        return self.tensor * self.pipeline * self.expert > 1

    def divides(self, ranks: int) -> bool:
        """Whether a world size of `ranks` can be split into groups of these degrees."""
        return ranks % (self.tensor * self.context * self.pipeline) == 0 and ranks % (self.expert * self.pipeline) == 0

    def context_degrees(self, ranks: int) -> list[int]:
        """Lists the values of `context` that divide a world size of `ranks`, beside the other degrees."""
        others = self.tensor * self.pipeline
        return [degree for degree in range(1, min(ranks, _MAX_DEGREE) + 1) if ranks % (others * degree) == 0]

    def advice_on_context(self, ranks: int) -> str:
        """Returns a sentence to append to a refusal of `ranks`, if `context` is to blame."""
        working = self.context_degrees(ranks)
        if not working or self.context in working:
            return ""
        return f" With a world size of {ranks}, context can be one of {', '.join(map(str, working))}."


class Strategy(Section):
    type: Literal["auto", "ddp", "fsdp", "deepspeed", "megatron", "megatron-fsdp"] = "auto"
    """The engine that distributes the training. `auto` is ddp, or fsdp where ddp would not fit in memory."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The precision of the forward and backward passes (mixed precision). On CUDA `auto` is bf16, or fp16 on a GPU
    without bf16. On CPU it is fp32, unless only bf16 fits. Trainable master weights and optimizer moments are always
    fp32."""
    micro_batch_tokens: Positive | None = None
    """The most tokens in a micro-batch, which always holds at least one sequence. A rank runs as many micro-batches as
    its share of `training.batchSize` needs, with gradient accumulation, so this field changes memory and speed but not
    the batch. Context-parallel ranks divide these tokens among them. If absent, it is chosen to fit in memory."""
    activation_checkpointing: Literal["auto", "none", "selective", "full"] = "auto"
    """Activation (gradient) checkpointing. `full` saves the most memory, by computing each layer again in the backward
    pass. `selective` keeps the results of the large matrix products and of attention, and computes the rest again.
    `auto` takes the first of `none`, `selective` and `full` that fits in memory."""
    compile: bool = False
    """Whether the model's layers are compiled with torch.compile. If that fails, or gives other results than the
    uncompiled model, the job goes on uncompiled and says why."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What is offloaded to host (CPU) memory. `optimizer` offloads the optimizer state, and `all` also the weights."""
    encoder_cache_megabytes: Count = 16384
    """The most space, in millions of bytes, for keeping a frozen encoder's outputs, so that it sees each picture or
    clip once. Those that do not fit are computed each time, and 0 keeps none."""
    fsdp: Fsdp = Fsdp()
    """The settings of the fsdp and megatron-fsdp engines. Other engines ignore them."""
    deepspeed: DeepSpeed = DeepSpeed()
    """The settings of the deepspeed engine. Other engines ignore them."""
    parallelism: Parallelism = Parallelism()
    """The degrees of parallelism. All but `context` need the megatron engine. The remaining ranks are data parallel."""

    rules = (
        Rule(
            "offload: optimizer needs type deepspeed or megatron",
            "self.offload != 'optimizer' || self.type in ['deepspeed', 'megatron']",
            lambda self: self.offload != "optimizer" or self.type in ("deepspeed", "megatron"),
        ),
        Rule(
            "offload: all needs type fsdp, or deepspeed at stage 3",
            "self.offload != 'all' || self.type == 'fsdp' || (self.type == 'deepspeed' && self.deepspeed.stage == 3)",
            lambda self: (
                self.offload != "all" or self.type == "fsdp" or (self.type == "deepspeed" and self.deepspeed.stage == 3)
            ),
        ),
        Rule(
            "tensor, pipeline or expert parallelism above 1 needs type megatron",
            "self.type == 'megatron' || "
            "self.parallelism.tensor * self.parallelism.pipeline * self.parallelism.expert == 1",
            lambda self: self.type == "megatron" or not self.parallelism.splits_model,
        ),
    )


def _whole_or_text(quantity: object) -> object:
    if type(quantity) not in (int, str):
        raise ValueError('should be a whole number or text, such as 2, "0.5" or 16Gi')
    return quantity


Quantity = Annotated[int | str, BeforeValidator(_whole_or_text), WHOLE]


class Resources(Section):
    requests: dict[str, Quantity] = Field({}, max_length=32)
    """The resources that the worker container requests from the scheduler. Write a fraction as text, such as cpu:
    500m."""
    limits: dict[str, Quantity] = Field({}, max_length=32)
    """The most of each resource that the worker container may use. GPUs go here, such as nvidia.com/gpu: 8."""


class EnvVar(Section):
    name: str = Field(min_length=1, max_length=1024)
    """The environment variable's name."""
    value: Annotated[str, Field(max_length=2**17 - 2048)] | None = None
    """The environment variable's value."""
    value_from: dict[str, Any] | None = None
    """Where the environment variable's value comes from, such as a secretKeyRef, in the same form as on a container."""


class Workers(Section):
    nodes: Annotated[int, Field(ge=1, le=4096), WHOLE] = 1
    """The number of worker pods. The world size is this number times the ranks in each pod."""
    min_nodes: Annotated[int, Field(ge=1, le=4096), WHOLE] | None = None
    """The fewest pods that the job trains on. A value below `workers.nodes` makes the job elastic, so that it goes on
    while the other pods are missing. A job in a Kueue queue cannot be elastic."""
    settle_seconds: Count = 15
    """How many seconds further pods must have been ready before an elastic job regroups to take them in."""
    processes_per_node: Annotated[int, Field(ge=1, le=256), WHOLE] | None = None
    """The number of ranks (training processes) in each pod. If absent, there is one for each GPU that the worker
    container asks for, or one in all if it asks for none."""
    profile: Name | None = None
    """One of the chart's `worker.profiles`, which are named sets of resources, pod template and environment. The job's
    own settings win over it. An edit replaces the pods."""
    image: Location | None = None
    """The worker's container image. If absent, the job takes the operator's default, which the chart sets, and keeps
    it once it has finished a step. An edit replaces the pods."""
    resources: Resources = Resources()
    """The worker container's resource requests and limits. An edit replaces the pods."""
    env: list[EnvVar] = Field([], max_length=1024)
    """The workers' environment variables, in the same form as on a container. An edit replaces the pods."""
    env_from: list[dict[str, Any]] = Field([], max_length=256)
    """Secrets and ConfigMaps that the workers take environment variables from, in the same form as on a container. An
    edit replaces the pods."""
    pod_template: dict[str, Any] = {}
    """A pod's `metadata` and `spec`, which are merged over the generated pod. Lists of named items are merged by name,
    and the container is called `worker`. An edit replaces the pods."""

    rules = (
        Rule(
            "minNodes cannot be more than nodes",
            "!has(self.minNodes) || self.minNodes <= self.nodes",
            lambda self: (self.min_nodes or 1) <= self.nodes,
        ),
    )

    @property
    def gpus(self) -> Gpus:
        """The GPUs that the job itself asks for in each pod. The chart or a profile may give it more."""
        return gpus_in(self.pod_template, under=self.resources.to_dict())

    @property
    def processes(self) -> int:
        """The number of ranks in each pod, as far as the job itself says."""
        return self.processes_with(self.gpus)

    def processes_with(self, gpus: Gpus) -> int:
        """Returns the number of ranks in a pod that has the given GPUs."""
        return self.processes_per_node or device_count(gpus) or 1

    @property
    def may_leave_processes_to_gpus(self) -> bool:
        """Whether the pods' GPUs may decide the number of ranks, as far as the API server can tell.

        The API server's CEL rules can read neither a quantity nor a pod template's fields.
        """
        names = (*self.resources.limits, *self.resources.requests)
        may_have_gpus = bool(self.pod_template or self.profile) or any(map(is_whole_gpu, names))
        return may_have_gpus and not self.processes_per_node


class Rollouts(Section):
    engine: Literal["builtin", "vllm"] = "builtin"
    """The sampler. `builtin` comes with the worker, and `vllm` is vLLM's own server in the rollout pods."""
    replicas: Annotated[int, Field(ge=0, le=256), WHOLE] = 0
    """The number of rollout pods. With 0, the built-in sampler takes turns with training on the workers' own devices.
    Above 0 it can be changed while the job trains, without a new attempt."""
    concurrency: Annotated[int, Field(ge=1, le=2**14), WHOLE] = 64
    """The most episodes that run at once, and the most calls of rewards."""
    episode_timeout_seconds: Positive = 600
    """An episode that takes more seconds than this has failed, and is left out of its group."""
    tensor_parallel: Degree = 1
    """The number of GPUs in each rollout pod that vLLM splits the model over."""
    image: Location | None = None
    """The sampler's container image in the rollout pods. If absent, it is the workers' image for `builtin`, and the
    chart's image of vLLM for `vllm`. An edit replaces the rollout pods."""
    resources: Resources = Resources()
    """The sampler's resource requests and limits in each rollout pod. An edit replaces the rollout pods."""
    env: list[EnvVar] = Field([], max_length=1024)
    """The rollout pods' environment variables, in addition to `workers.env`. An edit replaces the rollout pods."""
    pod_template: dict[str, Any] = {}
    """A pod's `metadata` and `spec`, which are merged over each rollout pod as `workers.podTemplate` is over a worker.
    An edit replaces the rollout pods."""

    rules = (
        Rule(
            "engine vllm needs replicas above 0, since it runs in pods of its own",
            "self.engine != 'vllm' || self.replicas > 0",
            lambda self: self.engine != "vllm" or self.replicas,
        ),
        Rule(
            "tensorParallel above 1 needs engine vllm",
            "self.tensorParallel == 1 || self.engine == 'vllm'",
            lambda self: self.tensor_parallel == 1 or self.engine == "vllm",
        ),
    )


class Checkpoint(Section):
    every_seconds: Positive = 300
    """The seconds from the end of one checkpoint's save to the start of the next."""
    every_steps: Positive | None = None
    """A checkpoint is also saved after each step whose number is a multiple of this."""
    keep: Positive = 2
    """How many of the newest checkpoints are kept."""


class Metric(Section):
    """One way to score the model's answers to the held-out rows."""

    name: FunctionName
    """The metric's name. The built-in ones, which need nothing else, are exactMatch, validJson, jsonMatch,
    toolCallMatch and wordErrorRate."""
    source: PythonSource | None = None
    """Python source that defines `metric(prompt, completion, expected, **row)`, which returns a finite number."""
    entrypoint: Entrypoint | None = None
    """The metric's function as module:function, from `code.path` or the image. It takes the place of `source`."""

    rules = (
        Rule(
            "set source or entrypoint, not both",
            "!has(self.source) || !has(self.entrypoint)",
            lambda self: self.source is None or self.entrypoint is None,
        ),
        Rule(
            f"a metric needs source or entrypoint, unless it is one of {', '.join(BUILT_IN_METRICS)}",
            f"has(self.source) || has(self.entrypoint) || self.name in {list(BUILT_IN_METRICS)}",
            lambda self: not self.is_built_in or self.name in BUILT_IN_METRICS,
        ),
    )

    @property
    def is_built_in(self) -> bool:
        return self.source is None and self.entrypoint is None


def is_error_rate(metric: str) -> bool:
    """Whether a lower value of the metric with this name is the better one."""
    return "".join(filter(str.isalnum, metric)).lower().endswith("errorrate")


class Evaluation(Section):
    every_steps: Positive | None = None
    """The model is evaluated after each step whose number is a multiple of this. It is always evaluated before the
    first step and after the last."""
    keep_best: bool = True
    """Whether each evaluated step is saved, and the best checkpoint is kept beside the newest ones."""
    metrics: list[Metric] = Field([], max_length=MAX_METRICS)
    """The metrics of generated answers. With any, each evaluation lets the model answer every held-out row greedily,
    stores the answers in the run folder, and reports each metric's mean."""
    max_new_tokens: Positive = 256
    """The most tokens in an answer that is generated for `evaluation.metrics`."""
    best: FunctionName | None = None
    """The one of `evaluation.metrics` that picks the best checkpoint, by its highest value, or by its lowest if its
    name ends in ErrorRate. If absent, the lowest evaluation loss does."""

    rules = (
        Rule(
            "each metric needs a name of its own",
            "self.metrics.all(one, self.metrics.exists_one(other, other.name == one.name))",
            lambda self: len({metric.name for metric in self.metrics}) == len(self.metrics),
        ),
        Rule(
            "best has to be the name of one of the metrics",
            "!has(self.best) || self.metrics.exists(metric, metric.name == self.best)",
            lambda self: self.best is None or any(metric.name == self.best for metric in self.metrics),
        ),
    )


class TensorBoard(Section):
    pass


class Mlflow(Section):
    uri: Location | None = None
    """The MLflow tracking server. If absent, it is MLFLOW_TRACKING_URI. Credentials come from the MLFLOW_*
    variables."""
    experiment: Name | None = None
    """The MLflow experiment, which is created if need be. If absent, it is the job's name."""


class Wandb(Section):
    project: Name | None = None
    """The Weights & Biases project. If absent, it is WANDB_PROJECT, or else `finetune`. The API key comes from
    WANDB_API_KEY."""


class Tracking(Section):
    tensorboard: TensorBoard | None = None
    """If present, as {}, TensorBoard event files are written into tensorboard/ in the run folder."""
    mlflow: Mlflow | None = None
    """If present, even as {}, the metrics of all attempts are logged to one MLflow run."""
    wandb: Wandb | None = None
    """If present, even as {}, the metrics of all attempts are logged to one Weights & Biases run."""


class Export(Section):
    merge: bool = False
    """Whether a job that trains an adapter also writes merged/, the whole model with the adapter merged into its
    weights."""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The dtype of the exported weights, an adapter's too. `auto` keeps the dtype that the base model is stored in."""
    snapshot_every_steps: Positive | None = None
    """A loadable model or adapter is written into snapshots/ after each step whose number is a multiple of this."""


class FailurePolicy(Section):
    max_failures: Count = 3
    """The job fails after more failures than this with no new checkpoint between them. Preemptions do not count."""
    hang_timeout_seconds: Positive = 600
    """A rank that makes no progress for this many seconds has hung, which counts as a failure."""
    reward_timeout_seconds: Positive = 60
    """The job fails if one call of a reward's or a metric's function takes more seconds than this, or than
    `failurePolicy.hangTimeoutSeconds`."""
    grace_period_seconds: Count = 120
    """The seconds that workers get to finish their step and save a checkpoint when they are asked to stop. An edit
    replaces the pods."""
    handover_seconds: Count = 0
    """An evicted pod saves, and then trains on while its replacement starts, for at most this many seconds and half of
    `failurePolicy.gracePeriodSeconds`. Its node has to live that long, and for one more save."""
