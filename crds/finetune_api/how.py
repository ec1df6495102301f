"""The half of the spec that says how to run. It can be edited at any time."""

from typing import Annotated, Any, Literal

from pydantic import Field

from finetune_api.base import WHOLE, Count, Location, Positive, Rule, Section


class Fsdp(Section):
    sharding: Literal["full", "grad-op", "hybrid", "none"] = "full"
    """`full` shards weights, gradients and optimizer state. `grad-op` keeps weights gathered through a pass.
    `hybrid` shards within a node and replicates across nodes. `none` replicates."""


class Strategy(Section):
    type: Literal["auto", "ddp", "fsdp"] = "auto"
    """The engine. `auto` is ddp."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """The precision of the passes. `auto` is bf16 on CUDA and fp32 on CPU. Trainable master weights and optimizer
    moments are always fp32."""
    micro_batch_tokens: Positive | None = None
    """The most tokens in a forward pass, but never less than one sequence. Absent: 4096 on CUDA, 1024 on CPU."""
    activation_checkpointing: Literal["auto", "none", "full"] = "auto"
    """`full` computes each layer again in the backward pass, to save memory. `auto` is none."""
    offload: Literal["none", "optimizer", "all"] = "none"
    """What to keep in host memory: the optimizer's state, or the weights too."""
    fsdp: Fsdp = Fsdp()
    """Settings of the fsdp engine. Other engines ignore them."""

    rules = (
        Rule(
            "this engine has no such offload: fsdp takes `all`",
            "self.offload == 'none' || (self.type == 'fsdp' && self.offload == 'all')",
            lambda self: self.offload == "none" or (self.type, self.offload) == ("fsdp", "all"),
        ),
    )


Quantity = int | str


class Resources(Section):
    requests: dict[str, Quantity] = Field({}, max_length=32)
    """What each pod asks the scheduler for."""
    limits: dict[str, Quantity] = Field({}, max_length=32)
    """The most that each pod may use. GPUs go here, such as nvidia.com/gpu: 8."""


class EnvVar(Section):
    name: str = Field(min_length=1)
    """The variable's name."""
    value: str | None = None
    """The variable's value."""
    value_from: dict[str, Any] | None = None
    """Where the value comes from, as on a container, such as a secretKeyRef."""


class Workers(Section):
    nodes: Annotated[int, Field(ge=1, le=4096), WHOLE] = 1
    """The number of worker pods."""
    processes_per_node: Annotated[int, Field(ge=1, le=256), WHOLE] | None = None
    """Ranks in each pod. Absent: the GPUs in resources, else 1."""
    image: Location | None = None
    """The worker image. Absent: the operator's default at the job's first start, which is then kept."""
    resources: Resources = Resources()
    """The worker container's resources."""
    env: list[EnvVar] = []
    """Environment variables, as on a container."""
    env_from: list[dict[str, Any]] = []
    """Secrets and ConfigMaps to take environment variables from, as on a container."""
    pod_template: dict[str, Any] = {}
    """A pod's `metadata` and `spec`, merged over the generated pod. Lists of named items are merged by name. The
    container is called `worker`."""

    @property
    def processes(self) -> int:
        resources = {**self.resources.requests, **self.resources.limits}
        gpus = sum(int(count) for name, count in resources.items() if name.endswith("/gpu") and str(count).isdigit())
        return self.processes_per_node or gpus or 1


class Checkpoint(Section):
    every_seconds: Positive = 300
    """Seconds from the end of one save to the start of the next."""
    every_steps: Positive | None = None
    """Also save after each step whose number is a multiple of this."""
    keep: Positive = 2
    """How many of the newest checkpoints to keep."""


class FailurePolicy(Section):
    max_failures: Count = 3
    """The job fails after more failures than this with no new checkpoint between them. Preemptions are free."""
    hang_timeout_seconds: Positive = 600
    """A rank that makes no progress for this long has hung, which is a failure."""
    grace_period_seconds: Count = 120
    """The time that workers get to finish their step and save, when they are asked to stop."""
