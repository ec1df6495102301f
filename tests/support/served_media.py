"""Asks `finetune serve` about pictures and clips with the real openai client, and asks transformers the same."""

import asyncio
import base64
from contextlib import asynccontextmanager

import openai
import pytest
import torch
from aiohttp.test_utils import TestServer

from finetune_worker.commands.served_models import open_models
from finetune_worker.serving.api import application
from tests.support.media_inputs import stock_inputs
from tests.support.media_rows import media_part

LENGTH = 6


def conversations(folder, kind):
    """The first two have the same tokens, and differ only in what their picture or clip holds."""
    first, alike, other, third = (media_part(folder, kind, seed) for seed in (0, 4, 1, 2))

    def user(*parts):
        return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}

    return [
        [user(first, "What is it?")],
        [user(alike, "What is it?")],
        [user(first, "And what else is in it?")],
        [user("Only words.")],
        [user("Compare ", other, first, " with ", other)],
        [user(first, "What is it?"), {"role": "assistant", "content": "A pod."}, user("And ", third)],
    ]


def openai_part(kind, content):
    data = base64.b64encode(content).decode()
    if kind == "image":
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}", "detail": "auto"}}
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def as_openai(messages, folder):
    def with_file(part):
        return openai_part(part["type"], (folder / part["path"]).read_bytes()) if "path" in part else part

    return [
        each if isinstance(each["content"], str) else each | {"content": list(map(with_file, each["content"]))}
        for each in messages
    ]


@asynccontextmanager
async def client_of(models):
    async with (
        TestServer(application(lambda: models, None)) as server,
        openai.AsyncOpenAI(base_url=str(server.make_url("/v1")), api_key="none", max_retries=0) as client,
    ):
        yield client


async def greedy_reply(client, name, messages):
    return await client.chat.completions.create(
        model=name,
        messages=messages,
        max_tokens=LENGTH,
        temperature=0,
        logprobs=True,
        extra_body={"return_token_ids": True},
    )


def tokens_of(reply):
    (choice,) = reply.choices
    return reply.prompt_token_ids, choice.token_ids, [each.logprob for each in choice.logprobs.content]


def served_answers(run_or_model, chats, folder, options=None):
    """Gives each model's prompts, tokens and log-probabilities, by its name. All the requests are made at once."""

    async def ask(models):
        async with client_of(models) as client:
            asked = [greedy_reply(client, name, as_openai(chat, folder)) for name in models for chat in chats]
            answers = map(tokens_of, await asyncio.gather(*asked))
            return {name: [next(answers) for _ in chats] for name in models}

    with open_models(str(run_or_model), options) as models:
        return asyncio.run(ask(models))


@torch.no_grad()
def generated_answers(model, processor, chats, folder):
    answers, stop = [], processor.tokenizer.eos_token_id
    for chat in chats:
        inputs = stock_inputs(processor, chat, folder, add_generation_prompt=True)
        settings = {"max_new_tokens": LENGTH, "eos_token_id": stop, "pad_token_id": stop, "do_sample": False}
        output = model.generate(**inputs, **settings, return_dict_in_generate=True, output_logits=True)
        prompt, logprobs = inputs["input_ids"][0].tolist(), torch.cat(output.logits).log_softmax(1).max(1).values
        answers.append(
            (prompt, output.sequences[0, len(prompt) :].tolist(), pytest.approx(logprobs.tolist(), abs=1e-4))
        )
    return answers
