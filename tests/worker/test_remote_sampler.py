"""The client of a sampler's server, against servers on loopback that misbehave."""

import asyncio
import json
import socket
from contextlib import aclosing, asynccontextmanager

import pytest
from aiohttp import web

from finetune_worker.inference.base import RequestRefused, TokenRequest, complete
from finetune_worker.inference.interruption import SamplerFailed, SamplerLost, SamplerUnreachable
from finetune_worker.inference.remote import RemoteSampler

REQUEST = TokenRequest([1, 2], max_tokens=3, seed=0)
STREAMED = TokenRequest([1, 2], max_tokens=3, seed=0, streams=True)


def answer(ids=(7,), reason="length", **more):
    choice = {"text": "", "token_ids": ids, "logprobs": {"token_logprobs": [-0.5] * len(ids)}, "finish_reason": reason}
    return {"choices": [choice | more]}


async def healthy(_):
    return web.Response()


async def never(_):
    await asyncio.Event().wait()


@asynccontextmanager
async def sampler_at(completions, health=healthy, **options):
    application = web.Application()
    application.add_routes([web.post("/v1/completions", completions), web.get("/health", health)])
    runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        await web.SockSite(runner, listener, backlog=1024).start()
        try:
            yield RemoteSampler(f"127.0.0.1:{listener.getsockname()[1]}", "key", **options)
        finally:
            await runner.cleanup()


def ask(completions, request=REQUEST, **options):
    async def scenario():
        async with sampler_at(completions, **options) as sampler:
            return await complete(sampler, request)

    return asyncio.run(scenario())


def replying(body, status=200):
    async def handler(_):
        return web.json_response(body, status=status)

    return handler


def streaming(*events, then=None):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for event in events:
            await response.write(f": comment\n\ndata: {json.dumps(event)}\n\n".encode())
        await (then(request) if then else response.write(b"data: [DONE]\n\n"))
        return response

    return handler


@pytest.mark.parametrize(("ours", "sent"), [(0, 0), (2**63 - 1, 2**63 - 1), (2**63, -(2**63)), (2**64 - 2, -2)])
def test_a_seed_is_sent_as_a_signed_number_with_the_same_bits(ours, sent, monkeypatch):
    # Nothing listens there, so a request that took the proxy would fail.
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    seen = {}

    async def handler(request):
        seen.update(await request.json(), key=request.headers["Authorization"])
        return web.json_response(answer())

    ask(handler, TokenRequest([1], 1, ours))
    assert (seen["seed"], seen["key"]) == (sent, "Bearer key")


def test_more_than_a_hundred_requests_are_under_way_at_once():
    async def scenario():
        everyone = asyncio.Barrier(150)

        async def handler(_):
            await everyone.wait()
            return web.json_response(answer())

        async with sampler_at(handler) as sampler, asyncio.timeout(60):
            return await asyncio.gather(*(complete(sampler, REQUEST) for _ in range(150)))

    assert [each.ids for each in asyncio.run(scenario())] == [[7]] * 150


def test_a_stream_may_have_long_lines_and_gives_the_cached_tokens_of_its_usage():
    usage = {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 2}}}
    events = answer([5], None, prompt_token_ids=[100_000] * 100_000), answer([6, 7], "stop"), usage
    tokens = ask(streaming(*events), STREAMED)
    assert (tokens.ids, tokens.logprobs, tokens.finish_reason, tokens.cached_tokens) == (
        [5, 6, 7],
        [-0.5] * 3,
        "stop",
        2,
    )


@pytest.mark.parametrize(
    ("handler", "asked", "error", "message"),
    [
        (replying({"error": {"message": "The prompt is too long."}}, 400), REQUEST, RequestRefused, "^The prompt is"),
        (replying({"error": {"message": "No such model."}}, 404), REQUEST, SamplerFailed, "404: No such model"),
        (replying({"error": "Unauthorized"}, 401), REQUEST, SamplerFailed, "401.*Unauthorized"),
        (replying(answer(reason="abort")), REQUEST, SamplerFailed, "gave up the request"),
        (replying(answer(logprobs=None)), REQUEST, SamplerFailed, "without token ids and their log-probabilities"),
        (replying([]), REQUEST, SamplerFailed, "without token ids"),
        (streaming(answer(reason=None), {"error": {"message": "CUDA"}}), STREAMED, SamplerFailed, "failed: CUDA"),
        (streaming(answer(reason=None)), STREAMED, SamplerLost, "in mid-answer"),
    ],
)
def test_only_a_bad_request_is_a_refusal_and_no_part_of_an_answer_passes_for_all_of_it(handler, asked, error, message):
    with pytest.raises(error, match=message):
        ask(handler, asked)


def test_a_server_that_dies_in_mid_stream_is_lost():
    async def die(request):
        request.transport.abort()

    with pytest.raises(SamplerLost, match="broke"):
        ask(streaming(answer(reason=None), then=die), STREAMED)


def test_a_server_that_does_not_listen_cannot_have_been_harmed_by_the_request():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(SamplerUnreachable):
            asyncio.run(complete(RemoteSampler(f"127.0.0.1:{bound.getsockname()[1]}", None), REQUEST))


@pytest.mark.parametrize("handler", [never, streaming(answer(reason=None), then=never)])
def test_a_frozen_server_is_lost(handler):
    with pytest.raises(SamplerLost, match="stopped answering"):
        ask(handler, STREAMED, health=never, silence_seconds=0.15)


def test_a_slow_answer_is_awaited_while_the_server_is_healthy():
    async def scenario():
        probes = asyncio.Queue()

        async def health(_):
            probes.put_nowait(None)
            return web.Response()

        async def slow(_):
            for _ in range(4):
                await probes.get()
            return web.json_response(answer())

        async with sampler_at(slow, health, silence_seconds=1.5) as sampler:
            return await complete(sampler, REQUEST)

    assert asyncio.run(scenario()).ids == [7]


def test_closing_a_stream_cancels_the_request_on_the_server():
    async def scenario():
        cancelled = asyncio.Event()

        async def until_cancelled(request):
            try:
                await never(request)
            finally:
                cancelled.set()

        async with sampler_at(streaming(answer(reason=None), then=until_cancelled)) as sampler:
            async with aclosing(sampler.generate(STREAMED)) as pieces:
                await anext(pieces)
            return await asyncio.wait_for(cancelled.wait(), 60)

    assert asyncio.run(scenario())
