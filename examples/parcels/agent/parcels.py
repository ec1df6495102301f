"""A help desk's agent, which looks a parcel up and tells the customer where it is."""

import json

PARAMETERS = {"type": "object", "properties": {"parcel": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "track", "parameters": PARAMETERS}}]


async def episode(client, model, number, route):
    """`number` and `route` are the row's columns. The model sees the route only if it calls the tool correctly."""
    return is_right(await ask(client, model, number, route), route)


async def episode_without_the_route(client, model, number, route):
    """The control: the tool withholds its answer, so the model can only guess."""
    return is_right(await ask(client, model, number, dict.fromkeys(route, "withheld")), route)


async def ask(client, model, number, route):
    messages = [{"role": "user", "content": question(number)}]
    for _ in range(2):
        response = await client.chat.completions.create(model=model, messages=messages, tools=TOOLS)
        message = response.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            is_found = call.function.name == "track" and json.loads(call.function.arguments) == {"parcel": number}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": tracking_result(is_found, route)})
    return None


def question(number):
    return f"Where is parcel {number} now?"


def tracking_result(is_found, route):
    return json.dumps(route if is_found else {"error": "no such parcel"})


def is_right(answer, route):
    """The whole answer has to be the city, so listing the route earns nothing."""
    return float((answer or "").strip(" .\n") == route["hub"])
