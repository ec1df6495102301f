"""The half of the spec that says what to train. It is fixed once the first step has finished."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from finetune_api.base import MAX_NAME_LENGTH, NAME_PATTERN, WHOLE, Count, Location, Name, Positive, Rule, Section

COLUMNS = (
    *("messages", "conversations", "tools", "system"),
    *("instruction", "input", "output", "history"),
    *("prompt", "completion", "text"),
    *("chosen", "rejected"),
)
# The methods whose rows have one format, which no other method reads.
METHOD_FORMATS = {"dpo": "preference", "grpo": "prompt"}
HUB_DATA = "hf://datasets/"
ALL_LINEAR = "all-linear"
_S3_URI = "^s3://[-.A-Za-z0-9_]+(/[^/]+)*/?$"


class Adapter(Section):
    name: Name | None = None
    """A Hugging Face Hub id."""
    revision: Name = "main"
    """The branch, tag or commit of `name`. It is resolved to a commit once, and that commit is kept."""
    path: Location | None = None
    """A folder as PEFT saves it: an s3:// URI, or relative to the storage root."""

    rules = (
        Rule(
            "set exactly one of name and path",
            "has(self.name) != has(self.path)",
            lambda self: (self.name is None) != (self.path is None),
        ),
    )


class Model(Section):
    name: Name | None = None
    """A Hugging Face Hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct."""
    revision: Name = "main"
    """The branch, tag or commit of `name`. It is resolved to a commit once, and that commit is kept."""
    path: Location | None = None
    """A folder with a transformers model and its tokenizer: an s3:// URI, or relative to the storage root."""
    from_job: Annotated[str, Field(max_length=MAX_NAME_LENGTH, pattern=NAME_PATTERN)] | None = None
    """Another job in this namespace. This one waits for it, and then starts from its merged model, or from its model
    if it had no LoRA."""
    adapter: Adapter | None = None
    """A LoRA adapter of this model to go on training, with its own settings. Not together with `lora`."""
    chat_template: Annotated[str, Field(min_length=1, max_length=2**17)] | None = None
    """Jinja text to use instead of the tokenizer's chat template. The exported tokenizer has it too."""
    chat_template_args: dict[str, Any] = {}
    """Variables for the chat template, such as enable_thinking."""
    quantization: Literal["none", "nf4"] = "none"
    """`nf4` holds the frozen projections in four bits. It needs `lora` or `adapter`."""
    trust_remote_code: bool = False
    """Whether to run Python code that comes with the model."""

    rules = (
        Rule(
            "set exactly one of name, path and fromJob",
            "[has(self.name), has(self.path), has(self.fromJob)].exists_one(present, present)",
            lambda self: [self.name, self.path, self.from_job].count(None) == 2,
        ),
    )


class Source(Section):
    path: Location
    """A file, a folder or a glob, as an s3:// URI or relative to the storage root; or hf://datasets/<id>."""
    subset: Name | None = None
    """The configuration of a Hub data set. Absent: its default."""
    split: Name | None = None
    """The split of a Hub data set. Absent: train."""
    revision: Name | None = None
    """The branch, tag or commit of a Hub data set. Absent: main."""
    format: Literal["auto", "messages", "sharegpt", "prompt-completion", "alpaca", "text", "preference", "prompt"] = (
        "auto"
    )
    """The rows' format. `auto` is preference for dpo and prompt for grpo, and for sft goes by each row's columns."""
    columns: dict[str, Name] = Field({}, max_length=16)
    """Our column names mapped to the file's, such as {prompt: question, completion: answer}."""
    repeat: float = Field(1, gt=0, le=1000)
    """How often each row is seen in an epoch. 0.25 is a fixed quarter of the rows."""

    rules = (
        Rule(
            f"subset, split and revision are for a path that starts with {HUB_DATA}",
            f"self.path.startsWith('{HUB_DATA}') || !(has(self.subset) || has(self.split) || has(self.revision))",
            lambda self: self.path.startswith(HUB_DATA) or not (self.subset or self.split or self.revision),
        ),
        Rule(
            f"the keys of columns are our names ({', '.join(COLUMNS)}), and the values are the file's",
            f"self.columns.all(name, name in {list(COLUMNS)})",
            lambda self: set(self.columns) <= set(COLUMNS),
        ),
    )


class Data(Section):
    train: list[Source] = Field(min_length=1, max_length=256)
    """The sources of the training rows. They form one data set, in this order."""
    eval: list[Source] = Field([], max_length=256)
    """The sources of the rows that the model is evaluated on."""
    eval_fraction: float | None = Field(None, gt=0, lt=1)
    """The share of the training rows to hold out for evaluation instead."""
    max_length: Annotated[int, Field(ge=2, le=2**31 - 1), WHOLE] | None = None
    """The most tokens in a sequence. Absent: the model's context length."""
    overlong: Literal["fail", "skip", "truncate"] = "fail"
    """What to do with a row that is longer than maxLength. `truncate` keeps its start. A long `text` row is cut into
    pieces instead."""
    invalid_rows: Literal["fail", "skip"] = "fail"
    """What to do with a row that cannot be read, or has nothing to learn from."""
    supervise: Literal["all", "last"] = "all"
    """Which assistant turns of a conversation are learnt."""
    shuffle: bool = True
    """Whether each epoch has an order of its own, drawn from the seed. Otherwise rows come in file order."""

    rules = (
        Rule(
            "set eval or evalFraction, not both",
            "!has(self.evalFraction) || !has(self.eval) || size(self.eval) == 0",
            lambda self: not (self.eval and self.eval_fraction),
        ),
    )


class Dpo(Section):
    beta: float = Field(0.1, gt=0)
    """Scales the log-ratios. The higher it is, the closer the model stays to the one that it started from."""


class Reward(Section):
    name: Annotated[str, Field(max_length=63, pattern="^[A-Za-z0-9][-_.A-Za-z0-9]*$")]
    """Names it in the metrics and in errors."""
    weight: float = 1.0
    """A completion's reward is the sum of all rewards, each times its weight."""
    source: Annotated[str, Field(min_length=1, max_length=2**16)]
    """Python that defines `reward(prompt, completion, **row)`, which returns a finite number. It runs in the workers,
    and gets the row's other columns as keyword arguments."""


class Grpo(Section):
    generations: Annotated[int, Field(ge=2, le=1024), WHOLE] = 8
    """Completions that are sampled for each prompt, and compared with each other."""
    max_new_tokens: Positive = 256
    """The most tokens in a completion. It also ends where the sequence reaches data.maxLength."""
    temperature: float = Field(1.0, ge=0.001)
    """Divides the logits when sampling."""
    beta: float = Field(0.0, ge=0)
    """The weight of the penalty for straying from the model that the job started from."""
    rewards: list[Reward] = Field(min_length=1, max_length=32)
    """What a completion is scored by."""

    rules = (
        Rule(
            "each reward needs a name of its own",
            "self.rewards.all(one, self.rewards.exists_one(other, other.name == one.name))",
            lambda self: len({reward.name for reward in self.rewards}) == len(self.rewards),
        ),
    )


class Lora(Section):
    rank: Annotated[int, Field(ge=1, le=2**16), WHOLE] = 16
    """The rank of each update."""
    alpha: float = Field(32, gt=0)
    """Updates are scaled by alpha / rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input."""
    targets: list[Name] = Field([ALL_LINEAR], min_length=1, max_length=1024)
    """Names of the layers to adapt, such as q_proj. `all-linear` is every attention and feed-forward projection,
    experts included, and neither a router nor the output head."""
    also_train: list[Name] = Field([], max_length=1024)
    """Names of layers to train whole beside the adapter, such as embed_tokens, lm_head or norm."""


class Adam(Section):
    beta1: float = Field(0.9, ge=0, lt=1)
    """The decay of the gradient's running mean."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """The decay of the squared gradient's running mean."""
    epsilon: float = Field(1e-8, gt=0)
    """Added to the update's denominator."""


class Training(Section):
    epochs: float = Field(1, gt=0)
    """Passes over the data. A fraction is allowed, and is rounded up to a whole step."""
    max_steps: Positive | None = None
    """The number of optimizer steps. It wins over epochs."""
    batch_size: Annotated[int, Field(ge=1, le=2**20), WHOLE] = 32
    """Rows in one optimizer step, over all ranks. For grpo these are prompts."""
    learning_rate: float | None = Field(None, ge=0)
    """The peak learning rate. Absent: 2e-5 for sft and 1e-6 for dpo and grpo, or ten times that with an adapter."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup_steps: Count = 0
    """Steps over which the learning rate rises from zero."""
    weight_decay: float = Field(0.0, ge=0)
    """AdamW's decay, applied to tensors of two or more dimensions."""
    adam: Adam = Adam()
    """AdamW's constants."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Gradients are clipped to this global norm. 0: no clipping."""
    seed: Annotated[int, Field(ge=0, le=2**53), WHOLE] = 42
    """Decides the order of the rows, LoRA's initial weights, dropout and sampling."""


class Storage(Section):
    claim_name: Name | None = None
    """A PersistentVolumeClaim in the job's namespace that every node can mount (ReadWriteMany for several nodes).
    The run folder is <claim>/<job name>."""
    uri: Location | None = None
    """s3://bucket/prefix. The run folder is <uri>/<namespace>/<job name>. The workers take their credentials and any
    other endpoint from the AWS_* variables."""

    rules = (
        Rule(
            "set exactly one of claimName and uri",
            "has(self.claimName) != has(self.uri)",
            lambda self: (self.claim_name is None) != (self.uri is None),
        ),
        Rule(
            "uri should be s3://bucket or s3://bucket/prefix",
            f"!has(self.uri) || self.uri.matches('{_S3_URI}')",
            lambda self: self.uri is None or re.fullmatch(_S3_URI, self.uri),
        ),
    )
