"""The half of the spec that says what to train. It is fixed once the first step has finished."""

import re
from typing import Annotated, Literal

from pydantic import Field

from finetune_api.base import MAX_NAME_LENGTH, NAME_PATTERN, WHOLE, Count, Location, Name, Positive, Rule, Section

COLUMNS = ("messages", "tools", "prompt", "completion")
ALL_LINEAR = "all-linear"
_S3_URI = "^s3://[-.A-Za-z0-9_]+(/[^/]+)*/?$"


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

    rules = (
        Rule(
            "set exactly one of name, path and fromJob",
            "[has(self.name), has(self.path), has(self.fromJob)].exists_one(present, present)",
            lambda self: [self.name, self.path, self.from_job].count(None) == 2,
        ),
    )


class Source(Section):
    path: Location
    """A JSON Lines file in UTF-8: an s3:// URI, or relative to the storage root."""
    format: Literal["auto", "messages", "prompt-completion"] = "auto"
    """The rows' format. `auto` goes by each row's columns."""
    columns: dict[str, Name] = Field({}, max_length=16)
    """Our column names mapped to the file's, such as {prompt: question, completion: answer}."""

    rules = (
        Rule(
            f"the keys of columns are our names ({', '.join(COLUMNS)}), and the values are the file's",
            f"self.columns.all(name, name in {list(COLUMNS)})",
            lambda self: set(self.columns) <= set(COLUMNS),
        ),
    )


class Data(Section):
    train: list[Source] = Field(min_length=1, max_length=256)
    """The sources of the training rows. They form one data set, in this order."""
    max_length: Annotated[int, Field(ge=2, le=2**31 - 1), WHOLE] | None = None
    """The most tokens in a sequence. Absent: the model's context length."""
    overlong: Literal["fail", "skip", "truncate"] = "fail"
    """What to do with a row that is longer than maxLength. `truncate` keeps its start."""
    invalid_rows: Literal["fail", "skip"] = "fail"
    """What to do with a row that cannot be read, or has nothing to learn from."""
    shuffle: bool = True
    """Whether each epoch has an order of its own, drawn from the seed. Otherwise rows come in file order."""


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
    """Rows in one optimizer step, over all ranks."""
    learning_rate: float | None = Field(None, ge=0)
    """The peak learning rate. Absent: 2e-5, or 2e-4 with LoRA."""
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
    """Decides the order of the rows, LoRA's initial weights and dropout."""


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
