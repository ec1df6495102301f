"""A FineTuneJob's spec: what to train and, apart from that, how to run it."""

from typing import Literal

from finetune_api.base import Count, Positive, Rule, Section, digest_of
from finetune_api.how import Checkpoint, Evaluation, Export, FailurePolicy, Rollouts, Strategy, Tracking, Workers
from finetune_api.methods import METHOD_BLOCKS, Agent, Distill, Dpo, Grpo, Kto, Reward, block_of
from finetune_api.what import METHOD_FORMATS, Code, ContinueFrom, Data, Lora, Model, Storage, Training

# These fields say what to train, and are fixed once the first step has finished.
WHAT = ("model", "data", "method", *METHOD_BLOCKS, "lora", "training", "storage", "continue_from", "code")
# The workers are not told of these fields, so an edit of them does not make the job regroup.
FOR_THE_OPERATOR = ("suspend", "ttl_seconds_after_finished", "active_deadline_seconds")
# These fields of `rollouts` say what its pods are made of, and the workers are not told of them either.
ROLLOUT_POD_FIELDS = ("image", "resources", "env", "pod_template")

DEFAULT_LEARNING_RATES = {"sft": 2e-5} | {method: block.learning_rate for method, block in METHOD_BLOCKS.items()}
METHODS = tuple(DEFAULT_LEARNING_RATES)
ADAPTER_RATE_FACTOR = 10


def _format_rule(name: str) -> Rule:
    first, *others = readers = [method for method, its_format in METHOD_FORMATS.items() if its_format == name]
    fits = f"all(source, source.format == 'auto' || (source.format == '{name}') == (self.method in {readers}))"
    also = "".join(f", as does {method}" for method in others)
    return Rule(
        f"method {first} needs data of the format {name}{also}, and no other method reads that",
        f"self.data.train.{fits} && (!has(self.data.eval) || self.data.eval.{fits})",
        lambda self: all(
            source.format == "auto" or (source.format == name) == (self.method in readers)
            for source in (*self.data.train, *self.data.eval)
        ),
    )


class Spec(Section):
    model: Model
    """The base model that training starts from."""
    data: Data
    """The data to train and evaluate on, and how its rows become sequences and loss masks."""
    method: Literal["sft", "dpo", "grpo", "kto", "distill"] = "sft"
    """The training objective. `sft` (supervised fine-tuning) learns from answers, `dpo` (direct preference
    optimization) from chosen and rejected answers, `kto` (Kahneman-Tversky optimization) from answers that are rated
    good or bad, `grpo` (group relative policy optimization) from rewards for the model's own rollouts, and `distill`
    from a teacher's scores for them."""
    dpo: Dpo = Dpo()
    """The settings of the method dpo. Other methods ignore them."""
    grpo: Grpo | None = None
    """The settings of the method grpo, which requires them. Other methods ignore them."""
    kto: Kto = Kto()
    """The settings of the method kto. Other methods ignore them."""
    distill: Distill | None = None
    """The settings of the method distill, which requires them. Other methods ignore them."""
    lora: Lora | None = None
    """If present, even as {}, the job trains a new LoRA adapter on a frozen base model. Without `lora` and
    `model.adapter`, all weights train (full fine-tuning)."""
    training: Training = Training()
    """The run's length, the global batch size, the optimizer and its schedule."""
    storage: Storage | None = None
    """The storage root, which holds the run folder and which relative paths start from. A cluster requires it, and
    `finetune run` does not."""
    continue_from: ContinueFrom | None = None
    """Another run, the parent, whose checkpoint this job copies and goes on from, with the optimizer's state and the
    step's number. The model and the adapter have to be the parent's, and all else may differ."""
    code: Code | None = None
    """The job's own Python, for the `entrypoint` of an agent, rewards and metrics, and the packages that they need."""

    strategy: Strategy = Strategy()
    """The engine that distributes the training, and the settings that trade memory for speed."""
    workers: Workers = Workers()
    """The number of worker pods and ranks, and what the pods are made of."""
    rollouts: Rollouts = Rollouts()
    """Where grpo and distill generate, and how many episodes run at once. Other methods ignore it."""
    checkpoint: Checkpoint = Checkpoint()
    """When checkpoints are saved, and how many are kept."""
    evaluation: Evaluation = Evaluation()
    """When and how the model is evaluated, if the job has held-out rows."""
    output: Export = Export()
    """Which models are written in addition to the final one in model/."""
    tracking: Tracking = Tracking()
    """The experiment trackers that get the metrics, in addition to metrics.jsonl. A tracker's trouble never fails or
    stalls the job."""
    failure_policy: FailurePolicy = FailurePolicy()
    """How many failures the job survives, and how long it waits for a rank, a reward or a shutdown."""
    suspend: bool = False
    """Whether the job is paused. Setting it to true saves a checkpoint and frees the pods, and setting it back resumes
    from the same step."""
    ttl_seconds_after_finished: Count | None = None
    """The job and its pods are deleted this many seconds after it has succeeded or failed. Its files stay."""
    active_deadline_seconds: Positive | None = None
    """The job saves a checkpoint and fails this many seconds after its pods were first asked for. Time in a Kueue
    queue does not count, and a suspension starts that clock again."""

    rules = (
        # Where the GPUs decide the number of ranks, this rule passes and the operator makes the check instead.
        Rule(
            "the ranks (workers.nodes times workers.processesPerNode) must be a multiple of "
            "strategy.parallelism's tensor times context times pipeline, and of its expert times pipeline",
            "(!has(self.workers.processesPerNode) && "
            "(size(dyn(self.workers.podTemplate)) > 0 || has(self.workers.profile) || "
            "self.workers.resources.limits.exists(name, name.endsWith('/gpu')) || "
            "self.workers.resources.requests.exists(name, name.endsWith('/gpu')))) || "
            "[self.strategy.parallelism.tensor * self.strategy.parallelism.context, "
            "self.strategy.parallelism.expert].all(degree, "
            "self.workers.nodes * (has(self.workers.processesPerNode) ? self.workers.processesPerNode : 1) "
            "% (degree * self.strategy.parallelism.pipeline) == 0)",
            lambda self: (
                self.workers.may_leave_processes_to_gpus
                or self.strategy.parallelism.divides(self.workers.nodes * self.workers.processes)
            ),
            lambda self: self.strategy.parallelism.advice_on_context(self.workers.nodes * self.workers.processes),
        ),
        Rule(
            "method grpo needs grpo.rewards or grpo.agent",
            "self.method != 'grpo' || has(self.grpo)",
            lambda self: self.method != "grpo" or self.grpo,
        ),
        Rule(
            "method distill needs distill.teacher",
            "self.method != 'distill' || has(self.distill)",
            lambda self: self.method != "distill" or self.distill,
        ),
        *map(_format_rule, dict.fromkeys(METHOD_FORMATS.values())),
        Rule(
            "set lora or model.adapter, not both: an adapter brings its own settings",
            "!has(self.lora) || !has(self.model.adapter)",
            lambda self: not (self.lora and self.model.adapter),
        ),
        Rule(
            "model.quantization nf4 needs lora or model.adapter, since quantized weights cannot train",
            "self.model.quantization == 'none' || has(self.lora) || has(self.model.adapter)",
            lambda self: self.model.quantization == "none" or self.trains_adapter,
        ),
        Rule(
            "model.quantization nf4 needs strategy.type auto, ddp or fsdp",
            "self.model.quantization == 'none' || self.strategy.type in ['auto', 'ddp', 'fsdp']",
            lambda self: self.model.quantization == "none" or self.strategy.type in ("auto", "ddp", "fsdp"),
        ),
        Rule(
            "evaluation.everySteps needs data.eval or data.evalFraction",
            "!has(self.evaluation.everySteps) || has(self.data.evalFraction) || "
            "(has(self.data.eval) && size(self.data.eval) > 0)",
            lambda self: not self.evaluation.every_steps or self.data.eval or self.data.eval_fraction,
        ),
        Rule(
            "evaluation.metrics needs data.eval or data.evalFraction",
            "size(self.evaluation.metrics) == 0 || has(self.data.evalFraction) || "
            "(has(self.data.eval) && size(self.data.eval) > 0)",
            lambda self: not self.evaluation.metrics or self.data.eval or self.data.eval_fraction,
        ),
    )

    @property
    def trains_adapter(self) -> bool:
        return bool(self.lora or self.model.adapter)

    @property
    def exports_adapter(self) -> bool:
        """Whether model/ is an adapter. With an audio encoder it is always a whole model."""
        return self.trains_adapter and not self.model.audio_encoder

    @property
    def sampling(self) -> Grpo | Distill | None:
        """The block of the job's method, if that method samples from the policy."""
        block = getattr(self, self.method, None)
        return block if block and block.samples else None

    @property
    def scoring_models(self) -> dict[str, Model]:
        """The frozen models that score the policy's tokens, such as a teacher, by the fields that name them."""
        return {
            f"{self.method}.{name}": Model.model_validate(getattr(getattr(self, self.method), name).to_dict())
            for name in block_of(self.method).scoring_models
        }

    @property
    def rewards(self) -> list[Reward]:
        """The functions that score the job's episodes, if its method has any."""
        return self.grpo.rewards if self.grpo and self.method == "grpo" else []

    @property
    def agent(self) -> Agent | None:
        """The code that runs the job's episodes, if its method has any."""
        return self.grpo.agent if self.grpo and self.method == "grpo" else None

    @property
    def max_staleness(self) -> int:
        return self.grpo.max_staleness if self.grpo and self.method == "grpo" else 0

    @property
    def rollout_replicas(self) -> int:
        """The number of rollout pods, which is 0 for a method that samples nothing."""
        return self.rollouts.replicas if self.sampling else 0

    @property
    def learning_rate(self) -> float:
        """The peak learning rate, which is the method's default unless the job sets one."""
        if self.training.learning_rate is not None:
            return self.training.learning_rate
        return DEFAULT_LEARNING_RATES[self.method] * (ADAPTER_RATE_FACTOR if self.trains_adapter else 1)

    @property
    def what_digest(self) -> str:
        """A digest of the fields that say what to train."""
        return self.digest(set(WHAT))

    @property
    def how_digest(self) -> str:
        """A digest of the fields that say how to run. When it changes, the job saves and regroups."""
        fields = set(Spec.model_fields) - {*WHAT, *FOR_THE_OPERATOR, "rollouts"}
        values = self.model_dump(mode="json", include=fields, exclude_defaults=True)
        rollouts = self.rollouts.model_dump(
            mode="json", exclude={"replicas", *ROLLOUT_POD_FIELDS}, exclude_defaults=True
        )
        # Rollout pods come and go within an attempt, which only has to know whether there are any.
        rollouts |= {"hasPods": True} if self.rollout_replicas else {}
        return digest_of(values | ({"rollouts": rollouts} if rollouts and self.sampling else {}))
