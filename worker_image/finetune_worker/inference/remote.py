"""A sampler in another process, reached by /v1/completions as vLLM has it. This module does not import torch."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from http import HTTPStatus
from typing import Any

from finetune_worker.inference.base import RequestRefused, TokenRequest, Tokens
from finetune_worker.inference.connection import SILENCE_SECONDS, Connection, Reply
from finetune_worker.inference.interruption import SamplerFailed, SamplerLost

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
_EVENT, _LAST_EVENT = b"data: ", b"[DONE]"


class RemoteSampler:
    """`address` is host:port, or unix: and a socket's path. `model` stands in where a request names none.

    A call raises SamplerLost if the server dies, or if it does not answer /health for about `silence_seconds`.
    """

    def __init__(
        self, address: str, api_key: str | None, model: str | None = None, silence_seconds: float = SILENCE_SECONDS
    ) -> None:
        self.connection, self._model = Connection(address, api_key, silence_seconds), model

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        async with self.connection.call("/v1/completions", _body(request, request.model or self._model)) as reply:
            if reply.status in _REFUSALS:
                raise RequestRefused(await reply.problem())
            if reply.status != HTTPStatus.OK:
                raise self._failure(f"answered {reply.status}: {await reply.problem()}")
            if not request.streams:
                yield self._piece(await reply.read(), request, is_whole=True)
                return
            async with aclosing(self._streamed(reply, request)) as pieces:
                async for piece in pieces:
                    yield piece

    async def _streamed(self, reply: Reply, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        """The last piece is held back, because the count of cached tokens comes after it."""
        last = None
        async for line in reply.lines():
            if not line.startswith(_EVENT) or (event := line.removeprefix(_EVENT).strip()) == _LAST_EVENT:
                continue
            piece = self._piece(event, request, is_whole=False)
            if last:
                last = replace(last, cached_tokens=max(last.cached_tokens, piece.cached_tokens))
            elif piece.finish_reason:
                last = piece
            elif piece.ids:
                yield piece
        if not last:
            raise SamplerLost(f"The sampler at {self.connection.address} ended its stream in mid-answer.")
        yield last

    def _piece(self, text: bytes, request: TokenRequest, is_whole: bool) -> Tokens:
        try:
            answer = json.loads(text)
            if error := answer.get("error"):
                raise self._failure(f"failed: {error['message']}")
            piece = _tokens(answer, request)
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise self._failure(f"gave an answer without token ids and their log-probabilities ({error!r})") from None
        # vLLM also has reasons such as "abort", for an answer that it has cut short.
        if piece.finish_reason not in (("stop", "length") if is_whole else ("stop", "length", None)):
            raise self._failure(f"gave up the request, with the reason {piece.finish_reason}")
        return piece

    def _failure(self, problem: str) -> SamplerFailed:
        return SamplerFailed(f"The sampler at {self.connection.address} {problem.rstrip('.')}.")


def _body(request: TokenRequest, model: str | None) -> dict[str, Any]:
    optional = {
        "model": model,
        "session_id": request.session,
        "logit_bias": {str(token): bias for token, bias in request.logit_bias.items()},
        "stream_options": request.streams and {"include_usage": True},
    }
    return {name: value for name, value in optional.items() if value} | {
        "prompt": list(map(int, request.prompt)),
        "max_tokens": request.max_tokens,
        # The API takes signed 64-bit seeds, so these are the same bits read as signed.
        "seed": (request.seed + 2**63) % 2**64 - 2**63,
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": request.top_k,
        "presence_penalty": request.presence_penalty,
        "frequency_penalty": request.frequency_penalty,
        # The request's stop tokens take the place of the model's own.
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_ids),
        "logprobs": request.top_logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "stream": request.streams,
    }


def _tokens(answer: dict[str, Any], request: TokenRequest) -> Tokens:
    cached = ((answer.get("usage") or {}).get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if not answer["choices"]:
        return Tokens([], [], cached_tokens=cached)
    choice = answer["choices"][0]
    ids, scores = choice.get("token_ids") or [], choice.get("logprobs") or {}
    logprobs = list(map(float, scores.get("token_logprobs") or ()))
    if len(ids) != len(logprobs) or (choice.get("text") and not ids and not request.streams):
        raise ValueError(f"{len(ids)} ids and {len(logprobs)} log-probabilities")
    tops = (
        [_likeliest(top, request.top_logprobs) for top in scores["top_logprobs"]]
        if request.top_logprobs and ids
        else []
    )
    return Tokens(ids, logprobs, tops, choice.get("finish_reason"), cached)


def _likeliest(top: dict[str, float], count: int) -> dict[int, float]:
    """The server adds the sampled token, also if it is not among the likeliest."""
    ranked = sorted(top.items(), key=lambda entry: -entry[1])[:count]
    return {int(token.removeprefix("token_id:")): logprob for token, logprob in ranked}
