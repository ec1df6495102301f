"""A sampler that says what a test tells it to, and servers around it."""

import asyncio
import threading
from collections import deque
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from finetune_worker.inference.base import Tokens, joined
from finetune_worker.serving.chat_format import ChatFormat
from tests.support.templates import EOS, tokenizer_for

# In a script, this makes the sampler wait until it is cancelled.
HANG = object()


def format_for(name="chatml", context_length=100_000, **template_arguments):
    tokenizer = tokenizer_for(name)
    # Phi's models declare <|end|> too, after which their templates also write the end of the sequence.
    stops = [EOS, "<|end|>"] if name.startswith("phi") and "<|end|>" in tokenizer.chat_template else [EOS]
    stop_ids = tokenizer.convert_tokens_to_ids(stops)
    return ChatFormat(
        tokenizer, stop_ids=stop_ids, context_length=context_length, template_arguments=template_arguments
    )


def logprob_of(token, position):
    return -(token + 1) / 512 - position


class ScriptedSampler:
    """Each request gets the next script: a list of texts, lists of ids, errors to raise and HANG."""

    def __init__(self, tokenizer):
        self._tokenizer, self._scripts = tokenizer, deque()
        self.requests, self.hanging, self.cancelled = [], threading.Event(), threading.Event()

    def will_say(self, *parts, times=1):
        self._scripts += [parts] * times

    async def generate(self, request):
        self.requests.append(request)
        pieces = []
        for position, token in enumerate(self._tokens(self._scripts.popleft())):
            await self._misbehave(token)
            reason = "stop" if token in request.stop_ids else "length" if position + 1 == request.max_tokens else None
            logprob = logprob_of(token, position)
            top = [{token + rank: logprob - rank for rank in range(request.top_logprobs)}] * bool(request.top_logprobs)
            pieces.append(Tokens([token], [logprob], top, reason, cached_tokens=min(3, len(request.prompt))))
            if request.streams:
                yield pieces[-1]
                await asyncio.sleep(0)
            if reason:
                break
        if not request.streams:
            yield joined(pieces)

    def _tokens(self, parts):
        for part in parts:
            if isinstance(part, str):
                yield from self._tokenizer.encode(part, add_special_tokens=False)
            else:
                yield from part if isinstance(part, list) else [part]

    async def _misbehave(self, token):
        if isinstance(token, Exception):
            raise token
        if token is HANG:
            self.hanging.set()
            try:
                await asyncio.Future()
            finally:
                self.cancelled.set()


@asynccontextmanager
async def listening(application):
    """Yields the application's URL."""
    runner = web.AppRunner(application, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextmanager
def listening_in_a_thread(application):
    loop, server = asyncio.new_event_loop(), listening(application)
    url = loop.run_until_complete(server.__aenter__())
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield url
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(server.__aexit__(None, None, None))
        loop.close()
