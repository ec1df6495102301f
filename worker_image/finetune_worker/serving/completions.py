"""POST /v1/completions, which is also how a trainer samples from a rollout pod."""

from collections import Counter
from itertools import accumulate
from typing import Any

from aiohttp import web

from finetune_worker.inference.base import Tokens
from finetune_worker.serving.choice import Choice, Piece, Prompt
from finetune_worker.serving.endpoint import Call, Endpoint
from finetune_worker.serving.parameters import CompletionParameters, read_body
from finetune_worker.serving.replies import finite, heading, likeliest, stream_chunks, token_namer, usage


async def completions(request: web.Request, endpoint: Endpoint) -> web.StreamResponse:
    parameters = CompletionParameters.of(endpoint.accepted(await read_body(request)))
    model = endpoint.model(parameters.model)
    prompts = [
        endpoint.text_prompt(model.chat, each, parameters.add_special_tokens) if isinstance(each, str) else Prompt(each)
        for each in parameters.prompt
    ]
    call = Call(model, parameters, prompts)
    head, writer = heading("cmpl-", "text_completion", call), _ChoiceWriter(call, parameters)
    if parameters.stream:
        return await stream_chunks(request, endpoint, call, head, writer.chunks)
    choices = await endpoint.generate(call)
    if parameters.return_token_ids and len(prompts) == 1:
        head["prompt_token_ids"] = prompts[0].ids
    written = [writer.write(choice, choice.tokens, choice.answer.content, is_first=True) for choice in choices]
    return web.json_response(head | {"choices": written, "usage": usage(call, choices)})


class _ChoiceWriter:
    def __init__(self, call: Call, parameters: CompletionParameters) -> None:
        self._parameters, self._name_of = parameters, token_namer(call)
        # The length of each choice's tokens so far, in characters.
        self._offsets = Counter[int]()

    def chunks(self, piece: Piece) -> list[dict[str, Any]]:
        return [{"choices": [self.write(piece.choice, piece.tokens, piece.answer.content, piece.is_first)]}]

    def write(self, choice: Choice, tokens: Tokens, text: str, is_first: bool) -> dict[str, Any]:
        prompt, parameters = choice.prompt, self._parameters
        if parameters.echo and is_first:
            text = (choice.vocabulary.text(prompt.ids) if prompt.text is None else prompt.text) + text
        logprobs = None if parameters.logprobs is None else self._logprobs(choice.index, tokens)
        written = {"index": choice.index, "text": text, "logprobs": logprobs, "finish_reason": choice.finish_reason}
        if parameters.return_token_ids:
            written |= {"token_ids": tokens.ids, **({"prompt_token_ids": prompt.ids} if is_first else {})}
        return written

    def _logprobs(self, index: int, tokens: Tokens) -> dict[str, Any]:
        names, logprobs = list(map(self._name_of, tokens.ids)), list(map(finite, tokens.logprobs))
        *offsets, self._offsets[index] = accumulate(map(len, names), initial=self._offsets[index])
        # The sampled token is always among a position's entries.
        tops = [{name: logprob} for name, logprob in zip(names, logprobs, strict=True)]
        for position in range(len(tokens.top_logprobs)):
            # Parts of characters all have the same name, under which the likeliest is kept.
            others = {self._name_of(token): logprob for token, logprob in reversed(likeliest(tokens, position))}
            tops[position] = dict(sorted((others | tops[position]).items(), key=lambda entry: -entry[1]))
        return {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops, "text_offset": offsets}
