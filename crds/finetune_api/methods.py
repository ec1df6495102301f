"""The training methods' blocks of the spec. Each block also says what the rest of the API has to know of its method."""

from typing import Annotated, ClassVar

from pydantic import Field

from finetune_api.base import (
    NAME_OR_PATH,
    WHOLE,
    Entrypoint,
    FunctionName,
    Location,
    Name,
    Positive,
    PythonSource,
    Rule,
    Section,
)


class MethodSettings(Section):
    """The block that is named after a method. It is fixed once the first step has finished."""

    method: ClassVar[str]
    # The one format of rows that the method reads.
    data_format: ClassVar[str]
    # The default peak learning rate when all weights train.
    learning_rate: ClassVar[float] = 1e-6
    # Whether the method samples from the policy. Its block then has generations, maxNewTokens and temperature.
    samples: ClassVar[bool] = False
    # The block's fields that name a frozen model, which scores the policy's tokens on every rank.
    scoring_models: ClassVar[tuple[str, ...]] = ()
    # What users see the held-out figures called. Plain "accuracy" would be taken for the share of right answers.
    loss_name: ClassVar[str] = "loss"
    accuracy_name: ClassVar[str] = "token accuracy"
    # Whether the held-out loss is a reward, negated. Users then see the reward, and no loss.
    is_rewarded: ClassVar[bool] = False


class Dpo(MethodSettings):
    method, data_format = "dpo", "preference"
    accuracy_name = "preference accuracy"

    beta: float = Field(0.1, gt=0)
    """DPO's beta, which scales the log-ratios between the policy and the reference model. The higher it is, the closer
    the model stays to the one that it started from."""


class Reward(Section):
    """One reward function for grpo."""

    name: FunctionName
    """The reward's name in the metrics and in errors."""
    weight: float = 1.0
    """The reward's weight. A completion's total reward is the sum of all rewards, each times its weight."""
    source: PythonSource | None = None
    """Python source that defines `reward(prompt, completion, **row)`, which returns a finite number or None. The
    function runs in the workers, and gets the row's other columns as keyword arguments. One that names `completions`
    scores a whole group, as in TRL."""
    entrypoint: Entrypoint | None = None
    """The reward function as module:function, from `code.path` or the image. It takes the place of `source`."""

    rules = (
        Rule(
            "set exactly one of source and entrypoint",
            "has(self.source) != has(self.entrypoint)",
            lambda self: (self.source is None) != (self.entrypoint is None),
        ),
    )


class Agent(Section):
    """The user's own code, which runs each episode by calling the model through an OpenAI client."""

    source: PythonSource | None = None
    """Python source that defines `episode(client, model, **row)`, which returns the episode's reward or None."""
    entrypoint: Entrypoint | None = None
    """The episode function as module:function, from `code.path` or the image. It takes the place of `source`."""
    external: bool = False
    """Whether the episodes are run by a script outside the job, which takes them from the client's `job.episodes()`."""

    rules = (
        Rule(
            "set exactly one of source, entrypoint and external: true",
            "[has(self.source), has(self.entrypoint), self.external].exists_one(present, present)",
            lambda self: [self.source is not None, self.entrypoint is not None, self.external].count(True) == 1,
        ),
    )


class Grpo(MethodSettings):
    method, data_format, samples = "grpo", "prompt", True
    is_rewarded = True

    generations: Annotated[int, Field(ge=2, le=1024), WHOLE] = 8
    """The group size: how many episodes are run for each row. Without an agent, an episode is one completion of the
    row's prompt. An episode's advantage comes from comparing its reward with the others of its group."""
    max_new_tokens: Positive = 256
    """The most tokens that one call of the model may generate. A completion also ends where its sequence reaches
    `data.maxLength`."""
    temperature: float = Field(1.0, ge=0.001)
    """The sampling temperature of the rollouts. It divides the logits both when sampling and in the loss, and
    overrides the temperature, top_p and top_k that an agent asks for in training."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL penalty for straying from the reference model, which is the model that the job started from.
    0 turns the penalty off."""
    rewards: list[Reward] = Field([], max_length=32)
    """The reward functions that score each episode. They are optional beside an agent, whose own reward is added."""
    agent: Agent | None = None
    """The code that runs each episode, over as many turns and tool calls as it likes. The rows then need no prompt."""
    max_calls: Positive = 32
    """The most calls of the model in one episode. A further call gets an error with the status 400."""
    max_staleness: Annotated[int, Field(ge=0, le=64), WHOLE] = 0
    """The number of steps by which the policy that samples an episode may lag behind the one that trains on it. Above
    0, generation goes on while the trainer steps."""
    max_importance_ratio: float = Field(2.0, ge=1)
    """The cap on a token's importance ratio, which is its probability under the trainer over that under the sampler.
    The ratio is 1 with the built-in sampler and no staleness."""

    rules = (
        Rule(
            "set rewards, an agent, or both",
            "size(self.rewards) > 0 || has(self.agent)",
            lambda self: self.rewards or self.agent,
        ),
        Rule(
            "each reward needs a name of its own",
            "self.rewards.all(one, self.rewards.exists_one(other, other.name == one.name))",
            lambda self: len({reward.name for reward in self.rewards}) == len(self.rewards),
        ),
    )


class Kto(MethodSettings):
    method, data_format = "kto", "unpaired"
    accuracy_name = "label accuracy"

    beta: float = Field(0.1, gt=0)
    """KTO's beta, which scales the log-ratio between the policy and the reference model. The higher it is, the closer
    the model stays to the one that it started from."""
    desirable_weight: float = Field(1.0, ge=0)
    """The weight of the loss of a row whose label is true. Raise it if such rows are the fewer."""
    undesirable_weight: float = Field(1.0, ge=0)
    """The weight of the loss of a row whose label is false. Raise it if such rows are the fewer."""

    rules = (
        Rule(
            "desirableWeight and undesirableWeight are both 0, so no row would count",
            "self.desirableWeight > 0.0 || self.undesirableWeight > 0.0",
            lambda self: self.desirable_weight or self.undesirable_weight,
        ),
    )


class Teacher(Section):
    name: Name | None = None
    """The teacher's id on the Hugging Face Hub, such as HuggingFaceTB/SmolLM2-360M-Instruct."""
    revision: Name = "main"
    """The branch, tag or commit of the teacher on the Hub. It is resolved to a commit once, and the run keeps that
    commit."""
    path: Location | None = None
    """A folder that holds the teacher and its tokenizer, given as an s3:// URI or relative to the storage root."""

    rules = (NAME_OR_PATH,)


class Distill(MethodSettings):
    method, data_format, learning_rate, samples = "distill", "prompt", 2e-5, True
    scoring_models, loss_name = ("teacher",), "reverse KL"

    teacher: Teacher
    """The frozen model that scores the student's tokens. Both have to give their tokens the same ids."""
    generations: Annotated[int, Field(ge=1, le=1024), WHOLE] = 1
    """How many completions the student samples for each row."""
    max_new_tokens: Positive = 256
    """The most tokens in a completion. It also ends where its sequence reaches `data.maxLength`."""
    temperature: float = Field(1.0, ge=0.001)
    """The temperature at which the student samples, and at which both models' log-probabilities are taken."""


METHOD_BLOCKS = {block.method: block for block in MethodSettings.__subclasses__()}


def block_of(method: str) -> type[MethodSettings]:
    """sft has no block, and goes by the defaults."""
    return METHOD_BLOCKS.get(method, MethodSettings)
