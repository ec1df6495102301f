"""/v1/completions, as the real OpenAI client and a trainer see it."""

import pytest

from finetune_worker.inference.base import TokenRequest, complete
from finetune_worker.inference.remote import RemoteSampler
from tests.serving.conftest import KEY
from tests.support.scripted_sampler import logprob_of

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")


def ask(client, prompt="Once", **parameters):
    return client.completions.create(model="base", prompt=prompt, **parameters)


def test_sixteen_tokens_are_the_default(client, sampler):
    sampler.will_say("a" * 20)
    (choice,) = ask(client).choices
    assert (choice.text, choice.finish_reason, choice.logprobs) == ("a" * 16, "length", None)


@pytest.mark.parametrize("as_ids", [False, True])
def test_each_of_several_prompts_gets_its_choices(client, sampler, chat_format, as_ids):
    sampler.will_say("!<eos>", times=4)
    ids = [chat_format.tokenizer.encode(text) for text in ("a", "bc")]
    reply = ask(client, ids if as_ids else ["a", "bc"], n=2, echo=True, extra_body={"return_token_ids": True})
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(["a!", "a!", "bc!", "bc!"]))
    assert [choice.prompt_token_ids for choice in reply.choices] == [ids[0], ids[0], ids[1], ids[1]]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 8)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "ab"),
        ({"skip_special_tokens": False}, "a<bos>b"),
        ({"ignore_eos": True}, "abcd"),
        ({"ignore_eos": True, "stop_token_ids": [67]}, "abc"),
        ({"stop": "<bos>"}, "a"),
        ({"stop": "s"}, "ab"),
    ],
    ids=str,
)
def test_what_ends_a_text_and_what_it_shows(client, sampler, settings, text):
    sampler.will_say("a<bos>b<eos>cd", times=2)
    assert ask(client, max_tokens=6, extra_body=settings).choices[0].text == text
    assert (
        "".join(chunk.choices[0].text for chunk in ask(client, max_tokens=6, stream=True, extra_body=settings)) == text
    )


def test_logprobs_are_the_same_whole_and_streamed(client, sampler):
    sampler.will_say("ac<eos>", times=2)
    whole = ask(client, logprobs=2).choices[0].logprobs
    assert (whole.tokens, whole.text_offset) == (["a", "c", "<eos>"], [0, 1, 2])
    assert whole.top_logprobs[1] == {"c": logprob_of(66, 1), "d": logprob_of(66, 1) - 1}
    chunks = [chunk.choices[0].logprobs for chunk in ask(client, logprobs=2, stream=True)]
    for field, values in whole:
        assert [value for chunk in chunks for value in getattr(chunk, field)] == values


@pytest.mark.parametrize("streams", [False, True])
async def test_a_trainers_request_reaches_the_sampler_unchanged(url, sampler, streams):
    sampler.will_say("a<eos>bc", times=2)
    settings = {"temperature": 0.7, "top_logprobs": 2, "session": "s", "streams": streams}
    request = TokenRequest([1, 2, 3, 4], 9, 2**64 - 5, frozenset({65}), **settings)
    remote = RemoteSampler(url.removeprefix("http://"), KEY)
    assert await complete(remote, request) == await complete(sampler, request)
    assert sampler.requests[0] == request
