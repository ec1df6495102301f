"""Gives each episode an OpenAI endpoint of its own, which records the tokens that it samples."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from aiohttp import web

from finetune_worker.data.rows import Chat
from finetune_worker.inference.base import TokenSampler
from finetune_worker.serving.api import application_for
from finetune_worker.serving.chat_format import ChatFormat
from finetune_worker.serving.choice import Choice, Prompt, SamplerFault
from finetune_worker.serving.continuation import Continuation
from finetune_worker.serving.endpoint import (
    DEFAULT_COMPLETION_TOKENS,
    Call,
    Endpoint,
    Receiver,
    ServedModel,
    choices_of,
    nth_seed,
    sample_all,
)
from finetune_worker.serving.errors import ApiError, require_key
from finetune_worker.serving.parameters import SAMPLING
from finetune_worker.serving.recording import Recording

_PATH = "/episodes/{token}/v1"


@dataclass(frozen=True)
class EpisodeSettings:
    seed: int
    temperature: float
    # In training, the tokens have to come from the distribution that the trainer scores them under.
    overrides_sampling: bool
    max_new_tokens: int
    max_calls: int


class EpisodeEndpoint(Endpoint):
    def __init__(self, model: ServedModel, settings: EpisodeSettings, recording: Recording) -> None:
        super().__init__(lambda: {model.name: model})
        self.token, self.api_key = secrets.token_urlsafe(24), secrets.token_urlsafe(24)
        self.path = _PATH.format(token=self.token)
        # What the sampler has raised, other than a refusal of the request. It is not the agent's fault.
        self.sampler_error: Exception | None = None
        self._model, self._settings, self._recording = model, settings, recording
        # A call that comes to nothing is not held against the limit, but keeps its number.
        self._numbered = self._counted = 0
        self._under_way: set[asyncio.Timeout] = set()
        self._unrecorded: dict[int, list[Choice]] = {}
        self._is_closed = False

    def recording(self) -> dict[str, Any]:
        # An agent may return before the server has seen it hang up.
        for number in list(self._unrecorded):
            self._record(number)
        return self._recording.fields()

    def close(self) -> None:
        self._is_closed = True
        for deadline in self._under_way:
            deadline.reschedule(0)

    def model(self, name: str | None) -> ServedModel:
        """A framework's own default would otherwise have to be changed, so any name will do."""
        return self._model

    def accepted(self, body: dict[str, Any]) -> dict[str, Any]:
        if self._settings.overrides_sampling:
            body = {name: value for name, value in body.items() if name not in SAMPLING}
        return {"temperature": self._settings.temperature, **body}

    def chat_prompt(self, chat_format: ChatFormat, chat: Chat) -> Prompt:
        return self._recording.chat_prompt(chat) or super().chat_prompt(chat_format, chat)

    def text_prompt(self, chat_format: ChatFormat, text: str, adds_bos: bool) -> Prompt:
        return self._recording.text_prompt(text) or super().text_prompt(chat_format, text, adds_bos)

    async def generate(self, call: Call, receive: Receiver | None = None) -> list[Choice]:
        number, choices = self._numbered, self._admitted(call)
        self._numbered, self._counted = number + 1, self._counted + 1
        self._unrecorded[number], record = choices, partial(self._record, number)
        try:
            await self._until_closed(partial(sample_all, choices, self._model.sampler, receive, record))
        except ApiError as error:
            if isinstance(error, SamplerFault):
                self.sampler_error = self.sampler_error or error.error
            self._counted -= self._unrecorded.pop(number, None) is not None
            raise
        finally:
            record()
        return choices

    def _record(self, number: int) -> None:
        """Records a call once. Of a stream that the agent has left, that is what it has been sent."""
        if (choices := self._unrecorded.pop(number, None)) is None:
            return
        is_seen = choices[0].streams or all(choice.tokens.finish_reason for choice in choices)
        if is_seen and not self._is_closed and (begun := [choice for choice in choices if choice.tokens.ids]):
            self._recording.add(number, begun)
        else:
            self._counted -= 1

    def _admitted(self, call: Call) -> list[Choice]:
        settings, parameters = self._settings, call.parameters
        if self._is_closed:
            raise _no_episode()
        if self._counted >= settings.max_calls:
            message = f"The episode has made its {settings.max_calls} calls of the model (grpo.maxCalls)."
            raise ApiError(message, code="max_calls_exceeded")
        default = settings.max_new_tokens if call.prompts[0].chat else DEFAULT_COMPLETION_TOKENS
        room = self._model.chat.context_length - max(len(prompt.ids) for prompt in call.prompts)
        limit = max(1, min(parameters.max_tokens or default, settings.max_new_tokens, room))
        call = replace(call, parameters=parameters.model_copy(update={"max_tokens": limit}))
        return choices_of(call, partial(nth_seed, settings.seed, self._numbered), f"episode-{settings.seed}")

    async def _until_closed(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            async with asyncio.timeout(None) as deadline:
                self._under_way.add(deadline)
                try:
                    await work()
                finally:
                    self._under_way.remove(deadline)
        except TimeoutError:
            raise _no_episode() from None


class EpisodeServer:
    """It is used from the one event loop that runs its application."""

    def __init__(self, chat: ChatFormat, model_name: str) -> None:
        self._chat, self._model_name = chat, model_name
        self._continuation = cache(partial(Continuation, chat))
        self._open: dict[str, EpisodeEndpoint] = {}
        self.application = application_for(_PATH, self._episode_of)

    @contextmanager
    def open(self, sampler: TokenSampler, settings: EpisodeSettings) -> Iterator[EpisodeEndpoint]:
        model = ServedModel(self._model_name, self._chat, sampler)
        episode = EpisodeEndpoint(model, settings, Recording(self._chat, self._continuation))
        self._open[episode.token] = episode
        try:
            yield episode
        finally:
            self._open.pop(episode.token).close()

    def _episode_of(self, request: web.Request) -> EpisodeEndpoint:
        if not (episode := self._open.get(request.match_info["token"])):
            raise _no_episode()
        require_key(request, episode.api_key)
        return episode


def _no_episode() -> ApiError:
    return ApiError("The episode has ended, or there never was one at this URL.", code="episode_not_found", status=404)
