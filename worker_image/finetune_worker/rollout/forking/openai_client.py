"""Makes an episode's OpenAI client, and does in the fork server what the library leaves to its first call."""

import asyncio
import json
import re
from functools import cache

import openai

from finetune_worker.compat.shared_certificates import share_certificates

_CALL = {"index": 0, "id": "1", "type": "function", "function": {"name": "tool", "arguments": "{}"}}
_MESSAGE = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_ANSWER = {
    "choices": [{"index": 0, "finish_reason": "stop", "message": _MESSAGE, "delta": _MESSAGE}],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2, "prompt_tokens_details": {}},
}


def client_for(base_url: str, api_key: str) -> openai.AsyncOpenAI:
    # A call may wait for the sampler for any length of time, and a repeated one would be recorded twice.
    direct = openai.DefaultAsyncHttpxClient(mounts={"http://127.0.0.1": None}, timeout=None)
    return openai.AsyncOpenAI(base_url=base_url, api_key=api_key, timeout=None, max_retries=0, http_client=direct)


@cache
def warm_up() -> None:
    """Calls a server of this process's own, which imports the library's lazy parts and builds its schemas."""
    share_certificates()
    # After asyncio.run, the user's asyncio.get_event_loop() would raise.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        runner.run(_converse())


def warm_up_for_agents_sdk() -> None:
    """Builds the schemas of the types that the SDK turns each answer into. The SDK's own state is left alone."""
    from openai.types import responses
    from openai.types.responses.response_usage import InputTokensDetails, OutputTokensDetails

    of_items = (responses.ResponseOutputMessage, responses.ResponseOutputText, responses.ResponseFunctionToolCall)
    for model in (*of_items, responses.ResponseReasoningItem, InputTokensDetails, OutputTokensDetails):
        model.model_rebuild()


async def _converse() -> None:
    async with await asyncio.start_server(_answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with asyncio.timeout(60), client_for(url, "none") as client:
            request: dict = {
                "model": "none",
                "messages": [{"role": "user", "content": ""}, _MESSAGE],
                "tools": [{"type": "function", "function": {"name": "tool", "parameters": {}}}],
            }
            answer = await client.chat.completions.create(**request)
            answer.model_dump(warnings=False)
            request["messages"].append(answer.choices[0].message)
            async for chunk in await client.chat.completions.create(**request, stream=True):
                chunk.model_dump(warnings=False)


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    length = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
    body, kind = json.dumps(_ANSWER), "application/json"
    if length and json.loads(await reader.readexactly(int(length[1]))).get("stream"):
        body, kind = f"data: {body}\n\ndata: [DONE]\n\n", "text/event-stream"
    writer.write(f"HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nConnection: close\r\n\r\n{body}".encode())
    writer.close()
    await writer.wait_closed()
