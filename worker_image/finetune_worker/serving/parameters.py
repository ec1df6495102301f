"""The bodies of requests. A parameter is honoured, or known to be harmless, or refused by its name."""

import json
from typing import Annotated, Any, Literal, Self, TypeVar

from aiohttp import web
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, field_validator

from finetune_worker.serving.errors import ApiError

MAX_CHOICES, MAX_TOP_LOGPROBS = 128, 20

# These change nothing that the model says, or are hints that an answer need not follow.
_HARMLESS = frozenset(
    {"user", "metadata", "store", "parallel_tool_calls", "service_tier", "safety_identifier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "request_id", "priority"}
)
# Clients send these with the value that asks for nothing, which is the only one that is served.
_ONLY_VALUES: dict[str, Any] = {
    "response_format": {"type": "text"},
    "text.format": {"type": "text"},
    "truncation": "disabled",
    "background": False,
    "top_logprobs": 0,
    "modalities": ["text"],
    "best_of": 1,
    "suffix": "",
    "echo": False,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "add_generation_prompt": True,
    "continue_final_message": False,
    "include_stop_str_in_output": False,
}
_ADVICE = {
    **dict.fromkeys(
        ("response_format", "text.format"),
        "Decoding cannot be held to a format. Ask for it in the prompt, or name a tool in tool_choice.",
    ),
    **dict.fromkeys(
        ("previous_response_id", "conversation"),
        "The server stores no responses. Send the whole conversation as input.",
    ),
    "functions": "Use tools.",
    "function_call": "Use tool_choice.",
}
# What reshapes the distribution that tokens are drawn from.
SAMPLING = frozenset(
    {"temperature", "top_p", "top_k", "min_p", "min_tokens", "logit_bias"}
    | {"presence_penalty", "frequency_penalty", "repetition_penalty"}
)

Model = TypeVar("Model", bound=BaseModel)
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**31)]
Limit = Annotated[StrictInt, Field(ge=1)]
TopCount = Annotated[StrictInt, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
# A JSON object's keys are text.
_BiasedToken = Annotated[int, Field(ge=0, lt=2**31)]
_Stops = Annotated[list[Annotated[str, Field(max_length=1000)]], Field(max_length=64)]


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Parameters(BaseModel):
    """What all routes that generate have in common."""

    model_config = ConfigDict(allow_inf_nan=False)

    model: str | None = None
    n: Annotated[StrictInt, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Limit | None = None
    seed: StrictInt | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    # Both 0 and -1 keep all tokens.
    top_k: Annotated[StrictInt, Field(ge=-1, lt=2**31)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[_BiasedToken, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[_Stops, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    stop_token_ids: list[TokenId] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    session_id: str | None = None

    @property
    def top_count(self) -> int:
        """How many of the likeliest tokens to report at each position."""
        return 0

    @classmethod
    def of(cls, body: dict[str, Any]) -> Self:
        for name in body:
            if name not in cls.model_fields:
                require_harmless(name, body[name])
        return validated(cls, body)


class ChatParameters(Parameters):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    @property
    def top_count(self) -> int:
        return self.top_logprobs

    def model_post_init(self, _context: Any) -> None:
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs: true.", "top_logprobs")


class CompletionParameters(Parameters):
    prompt: list[Any]
    echo: bool = False
    logprobs: TopCount | None = None
    add_special_tokens: bool = True

    @property
    def top_count(self) -> int:
        return self.logprobs or 0

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_list_of_prompts(cls, given: Any) -> list[Any]:
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if not all(isinstance(prompt, str) or _is_ids(prompt) for prompt in prompts):
            raise ApiError("prompt should be a text, a list of token ids, or a list of either.", "prompt")
        return prompts

    def model_post_init(self, _context: Any) -> None:
        if self.echo and self.logprobs is not None:
            raise ApiError("echo cannot go with logprobs, because a prompt's tokens are not scored.", "echo")
        if (count := len(self.prompt) * self.n) > 8 * MAX_CHOICES:
            raise ApiError(f"The request asks for {count} completions, and the limit is {8 * MAX_CHOICES}.", "prompt")


async def read_body(request: web.Request) -> dict[str, Any]:
    """Returns the request's parameters. One that is null counts as not given."""
    try:
        body = json.loads(await request.read())
    except (ValueError, RecursionError) as error:
        raise ApiError(f"The request's body is not valid JSON ({error}).", code="invalid_json") from None
    if not isinstance(body, dict):
        raise ApiError("The request's body should be a JSON object.", code="invalid_json")
    return {name: value for name, value in body.items() if value is not None}


def require_harmless(name: str, value: Any) -> None:
    if name in _HARMLESS or (name in _ONLY_VALUES and value == _ONLY_VALUES[name]):
        return
    only = f" with any value but {json.dumps(_ONLY_VALUES[name])}" if name in _ONLY_VALUES else ""
    raise ApiError(f"{name} is not supported{only}. {_ADVICE.get(name, 'Remove it.')}", name, "unsupported_parameter")


def validated(kind: type[Model], body: dict[str, Any]) -> Model:
    try:
        return kind.model_validate(body)
    except ValidationError as invalid:
        error = invalid.errors()[0]
    name = str(error["loc"][0])
    if error["type"] == "missing":
        raise ApiError(f"The request lacks {name}.", name, "missing_required_parameter")
    where = name + "".join(f"[{index}]" for index in error["loc"][1:] if isinstance(index, int))
    raise ApiError(f"{where} is invalid. {error['msg']}.", name, "invalid_value")


def _is_ids(value: object) -> bool:
    if not isinstance(value, list) or not set(map(type, value)) <= {int}:
        return False
    return min(value, default=0) >= 0 and max(value, default=0) < 2**31
