"""What the routes' replies have in common: usage, log-probabilities, and server-sent events."""

import asyncio
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiohttp import web

from finetune_worker.inference.base import Tokens
from finetune_worker.serving.choice import Choice, Piece
from finetune_worker.serving.endpoint import Call, Endpoint
from finetune_worker.serving.errors import ApiError, as_api_error

# JSON has no infinity, so OpenAI gives this for a token that is all but impossible.
_LOWEST_LOGPROB = -9999.0


class EventStream:
    """Starts with its first event, so that whatever goes wrong before that still gets its own status."""

    def __init__(self, request: web.Request) -> None:
        self._request, self._lock = request, asyncio.Lock()
        self._response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(self, data: dict[str, Any] | str, name: str = "") -> None:
        event = (
            f"event: {name}\n" if name else ""
        ) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        async with self._lock:
            await self._response.prepare(self._request)
            await self._response.write(event.encode())

    async def run(self, work: Awaitable[object], report: Callable[[ApiError], Awaitable[None]]) -> web.StreamResponse:
        try:
            await work
        except Exception as error:
            if not self._response.prepared or isinstance(error, ConnectionError):
                raise
            await report(as_api_error(error))
        return self._response


def heading(prefix: str, kind: str, call: Call) -> dict[str, Any]:
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": call.model.name}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


async def stream_chunks(
    request: web.Request,
    endpoint: Endpoint,
    call: Call,
    head: dict[str, Any],
    chunks_of: Callable[[Piece], list[dict[str, Any]]],
) -> web.StreamResponse:
    stream, has_usage = EventStream(request), call.parameters.stream_options.include_usage

    async def receive(piece: Piece) -> None:
        for chunk in chunks_of(piece):
            await stream.send(head | chunk | ({"usage": None} if has_usage else {}))

    async def work() -> None:
        choices = await endpoint.generate(call, receive)
        if has_usage:
            await stream.send(head | {"choices": [], "usage": usage(call, choices)})
        await stream.send("[DONE]")

    return await stream.run(work(), lambda error: stream.send(error.body()))


def usage(call: Call, choices: Sequence[Choice]) -> dict[str, Any]:
    prompt, completion = sum(len(each.ids) for each in call.prompts), sum(len(each.tokens.ids) for each in choices)
    # The choices of one prompt may find it in the cache because of each other, which has saved the request nothing.
    groups = (choices[start : start + call.parameters.n] for start in range(0, len(choices), call.parameters.n))
    cached = sum(min(choice.tokens.cached_tokens for choice in group) for group in groups)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }


def finite(logprob: float) -> float:
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def likeliest(tokens: Tokens, position: int) -> list[tuple[int, float]]:
    top = tokens.top_logprobs[position] if tokens.top_logprobs else {}
    return sorted(((token, finite(logprob)) for token, logprob in top.items()), key=lambda entry: -entry[1])


def token_namer(call: Call) -> Callable[[int], str]:
    if call.parameters.return_tokens_as_token_ids:
        return "token_id:{}".format
    return lambda token: call.model.chat.vocabulary.spelling(token)[0]
