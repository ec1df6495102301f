"""Every error has OpenAI's shape and the right status, and names its cause."""

import http.client
import json
from contextlib import closing

import openai
import pytest

from finetune_worker.serving.api import MAX_BODY_BYTES
from tests.serving.conftest import CONTEXT, KEY
from tests.support.chats import TOOLS
from tests.support.scripted_sampler import HANG

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"messages": [{"role": "user", "content": "Hi"}]}, TEXT: {"prompt": "Hi"}}


def send(url, path, body, method="POST", key=KEY):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    connection.request(method, path, content, {"Authorization": f"Bearer {key}"} if key else {})
    return connection


def error_of(url, path, body=b"", **options):
    with closing(send(url, path, body, **options)) as connection:
        response = connection.getresponse()
        error = json.load(response)["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error | {"status": response.status}


def assistant_calling(function):
    return [{"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": function}]}]


REFUSED = [
    (CHAT, "messages", value)
    for value in (None, [], "Hi", ["Hi"], [{"content": "a"}], [{"role": "king", "content": "a"}], [{"role": "user"}])
] + [
    (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]),
    (CHAT, "messages", assistant_calling({"name": "f", "arguments": "{oops"})),
    (CHAT, "messages", assistant_calling({"arguments": "{}"})),
    *((CHAT, "n", value) for value in (0, 129, 1.5, True, "many")),
    *((CHAT, "temperature", value) for value in (-1, float("nan"), "hot")),
    (CHAT, "top_p", 1.5),
    (CHAT, "max_tokens", 0),
    (CHAT, "max_completion_tokens", -1),
    (CHAT, "stop", [1]),
    (CHAT, "seed", "a"),
    (CHAT, "model", 3),
    (CHAT, "logit_bias", {"word": 1}),
    (CHAT, "top_logprobs", 2),
    (CHAT, "tools", [{"type": "web_search"}]),
    (CHAT, "tools", [{"type": "function", "function": {}}]),
    (CHAT, "tool_choice", "required"),
    (CHAT, "tool_choice", "always"),
    (CHAT, "chat_template_kwargs", {"messages": []}),
    (CHAT, "response_format", {"type": "json_object"}),
    (CHAT, "repetition_penalty", 1.2),
    (CHAT, "functions", [{"name": "f"}]),
    (CHAT, "temprature", 1),
    *((TEXT, "prompt", value) for value in (None, "", [], [[]], [-1], [2**40], [1, "a"], [True], 5, {"a": 1})),
    (TEXT, "suffix", "end"),
    (TEXT, "best_of", 3),
    (TEXT, "logprobs", 21),
]


def test_a_parameter_that_cannot_be_honoured_is_refused_by_name(url):
    for path, name, value in REFUSED:
        error = error_of(url, path, VALID[path] | {name: value})
        assert (error["status"], error["param"]) == (400, name), (value, error)
        assert name in error["message"]


def test_parameters_that_contradict_each_other_are_refused(url):
    named = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "other"}}}
    assert "not among the tools" in error_of(url, CHAT, VALID[CHAT] | named)["message"]
    assert error_of(url, TEXT, VALID[TEXT] | {"echo": True, "logprobs": 0})["param"] == "echo"


def test_what_frameworks_send_by_default_is_accepted(client, sampler):
    sampler.will_say("Hello<eos>", times=2)
    common = {"n": 1, "top_p": 1, "frequency_penalty": 0, "logit_bias": {}, "stop": None, "user": "me", "stream": False}
    chat = {"tools": [], "parallel_tool_calls": False, "store": False, "metadata": {}, "reasoning_effort": "low"}
    chat |= {"response_format": {"type": "text"}, "verbosity": "low", "stream_options": {"include_usage": True}}
    assert client.chat.completions.create(model="base", **VALID[CHAT], **common, **chat).choices[0].message.content
    assert client.completions.create(model="base", **VALID[TEXT], **common, best_of=1, echo=False).choices[0].text


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "a" * CONTEXT}]}),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2**21}]}),
        (CHAT, VALID[CHAT] | {"max_tokens": CONTEXT, "stream": True}),
        (TEXT, {"prompt": [1] * CONTEXT}),
        (TEXT, {"prompt": [1] * (CONTEXT - 1), "max_tokens": 2}),
    ],
    ids=["prompt", "huge", "answer", "ids", "one too many"],
)
def test_a_full_context_is_a_400_with_openais_code(url, path, body):
    error = error_of(url, path, body)
    assert (error["status"], error["code"]) == (400, "context_length_exceeded")
    assert str(CONTEXT) in error["message"]


def test_the_last_token_of_the_context_can_be_used(client, sampler):
    sampler.will_say("abc")
    assert client.completions.create(model="base", prompt=[1] * (CONTEXT - 1)).choices[0].text == "a"


@pytest.mark.parametrize(
    ("path", "body", "options", "status", "words"),
    [
        (CHAT, VALID[CHAT], {"key": None}, 401, "API key"),
        (CHAT, VALID[CHAT], {"key": "naïve"}, 401, "API key"),
        ("/v1/other", b"", {"key": KEY[:-1]}, 401, "API key"),
        (CHAT, VALID[CHAT] | {"model": "gpt"}, {}, 404, "The server has org/tuned, base"),
        ("/v1/embeddings", b"", {}, 404, "no route /v1/embeddings"),
        ("/chat/completions", b"", {}, 404, "end in /v1"),
        (CHAT, b"", {"method": "GET"}, 405, "takes POST"),
        (CHAT, b"{", {}, 400, "not valid JSON"),
        (CHAT, b"\xff\xff\xff", {}, 400, "not valid JSON"),
        (CHAT, b"[" * 100_000, {}, 400, "not valid JSON"),
        (CHAT, b"[]", {}, 400, "JSON object"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_status(url, path, body, options, status, words):
    error = error_of(url, path, body, **options)
    assert error["status"] == status
    assert words in error["message"]


def test_a_body_over_the_limit_is_a_413(url):
    error = error_of(url, CHAT, b" " * (MAX_BODY_BYTES + 1))
    assert (error["status"], error["message"]) == (413, "The request is larger than the limit of 32 MiB.")


def test_health_needs_no_key(url):
    with closing(send(url, "/health", b"", method="GET", key=None)) as connection:
        assert connection.getresponse().status == 200


def test_the_models_are_listed_and_found(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("org/tuned", CONTEXT),
        ("base", CONTEXT),
    ]
    assert client.models.retrieve("org/tuned").id == "org/tuned"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_a_client_that_disconnects_cancels_its_request(url, sampler):
    sampler.will_say(HANG)
    with closing(send(url, CHAT, VALID[CHAT])):
        assert sampler.hanging.wait(60)
    assert sampler.cancelled.wait(60)
