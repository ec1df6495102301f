"""A slow tool, which both sides of the part `tools` use, and our side's agent."""

import asyncio
import json
import random

TOOL_SECONDS = 0.5
_CITIES = ("Athens", "Berlin", "Dublin", "Lisbon", "London", "Madrid", "Oslo", "Paris")


async def track(parcel: str):
    """Tracks a parcel.

    Args:
        parcel: Its number.
    """
    await asyncio.sleep(TOOL_SECONDS)
    return json.dumps(dict(zip(("from", "scanned", "to"), random.Random(str(parcel)).sample(_CITIES, 3), strict=True)))


async def episode(client, model, question, schema):
    messages, tools = [{"role": "user", "content": question}], [json.loads(schema)]
    message = (await client.chat.completions.create(model=model, messages=messages, tools=tools)).choices[0].message
    if message.tool_calls:
        messages.append(message)
        for call in message.tool_calls:
            result = await track(json.loads(call.function.arguments).get("parcel"))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
        await client.chat.completions.create(model=model, messages=messages, tools=tools)
    # Every group has a spread, so none is left out of training.
    return random.random()
