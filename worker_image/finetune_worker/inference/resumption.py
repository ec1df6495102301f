"""Finishes on another sampler a completion of which a part has already been streamed."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from finetune_worker.common import seeds
from finetune_worker.inference.base import TokenRequest, Tokens, TokenSampler

# OpenAI's API takes no bias beyond this.
_MAX_BIAS = 100.0


class Resumable:
    def __init__(self, request: TokenRequest) -> None:
        self._request = request
        # These tokens of the request's completion have been given out.
        self._given: list[int] = []

    async def rest_from(self, sampler: TokenSampler) -> AsyncGenerator[Tokens, None]:
        """Yields what has not been given out yet.

        The request is run again from its start, so that the loss of a sampler does not change the completion. Only if
        other weights or other rounding lead to other tokens does it go on from those that were given out.
        """
        while True:
            position = 0
            async with aclosing(sampler.generate(self._request)) as pieces:
                async for piece in pieces:
                    known = self._given[position : position + len(piece.ids)]
                    position += len(piece.ids)
                    if piece.ids[: len(known)] != known or (piece.finish_reason and position < len(self._given)):
                        break
                    if (new := _after(piece, len(known))).ids or new.finish_reason:
                        self._given += new.ids
                        yield new
                else:
                    return
            request, given = self._request, self._given
            if given[-1] in request.stop_ids or len(given) >= request.max_tokens:
                yield Tokens([], [], finish_reason="stop" if given[-1] in request.stop_ids else "length")
                return
            self._request, self._given = _continued(request, given), []


def _after(piece: Tokens, count: int) -> Tokens:
    if not count:
        return piece
    return replace(
        piece, ids=piece.ids[count:], logprobs=piece.logprobs[count:], top_logprobs=piece.top_logprobs[count:]
    )


def _continued(request: TokenRequest, given: list[int]) -> TokenRequest:
    bias = dict(request.logit_bias)
    # Penalties do not count a prompt's tokens, so those of the given ones become a bias.
    for token, count in Counter(given).items():
        if penalty := request.presence_penalty + count * request.frequency_penalty:
            bias[token] = max(-_MAX_BIAS, min(_MAX_BIAS, bias.get(token, 0) - penalty))
    return replace(
        request,
        prompt=[*request.prompt, *given],
        max_tokens=request.max_tokens - len(given),
        # With the same seed, the next tokens would be drawn by the random numbers that the first ones had.
        seed=seeds.derive("continued", request.seed, len(given)),
        logit_bias=bias,
    )
