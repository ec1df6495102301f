"""Writes this folder's three data files, from model-written lists: python examples/parcels/write_data.py"""

import json
import random
from itertools import product
from pathlib import Path

FOLDER = Path(__file__).parent
CITIES = "Athens Berlin Dublin Lisbon London Madrid Oslo Paris Prague Rome Vienna Warsaw".split()  # noqa: SIM905
# A parcel is at its route's `hub`, and not at any of these. Nothing tells the model so but its rewards.
OTHER_FIELDS = ("from", "customs", "next", "return", "to")

# The tool, its parameter, the question, and the one field of its result. None of them is about parcels or has a choice
# of fields, so they teach only how a call is written, and that an answer is short.
OTHER_TOOLS = [
    ("weather", "town", "What is the weather in {}?", "sky"),
    ("price", "item", "How much is item {}?", "euros"),
    ("owner", "ticket", "Who owns ticket {}?", "person"),
    ("stock", "product", "How many {} are left?", "count"),
    ("paint", "car", "What colour is car {}?", "colour"),
    ("synonym", "word", "What does {} mean?", "meaning"),
    ("booking", "room", "Is room {} free?", "state"),
    ("menu", "day", "What is for lunch on {}?", "dish"),
]
RESULTS = {
    "weather": {"Bergen": "Rain", "Leeds": "Sunny", "Porto": "Fog", "Turin": "Snow"},
    "price": {"964": "12", "141": "3", "597": "45", "588": "80"},
    "owner": {"494": "Maria", "365": "Tom", "514": "Priya", "466": "Chen"},
    "stock": {"lamps": "7", "chairs": "19", "pens": "31", "mugs": "250"},
    "paint": {"876": "Red", "623": "Silver", "902": "Blue", "697": "Green"},
    "synonym": {"brisk": "Quick", "vast": "Huge", "frail": "Weak", "glum": "Sad"},
    "booking": {"530": "Free", "851": "Booked", "949": "Closed", "323": "Free"},
    "menu": {"Monday": "Soup", "Tuesday": "Pasta", "Friday": "Curry", "Sunday": "Salad"},
}


def schemas(name, parameter):
    """One for each of a tool's four conversations: bare twice, described, and with titles as pydantic writes them."""
    bare = {"name": name, "parameters": {"type": "object", "properties": {parameter: {"type": "string"}}}}
    described = {"type": "object", "properties": {parameter: {"type": "string", "description": f"The {parameter}."}}}
    titled = {"properties": {parameter: {"title": parameter.title(), "type": "string"}}, "title": name.title()}
    head, required = {"name": name, "description": f"Looks up the {name}."}, {"required": [parameter]}
    return [bare, bare, *(head | {"parameters": parameters | required} for parameters in (described, titled))]


def conversations():
    for name, parameter, question, field in OTHER_TOOLS:
        for (argument, result), schema in zip(RESULTS[name].items(), schemas(name, parameter), strict=True):
            call = {"type": "function", "function": {"name": name, "arguments": {parameter: argument}}}
            yield {
                "tools": [{"type": "function", "function": schema}],
                "messages": [
                    {"role": "user", "content": question.format(argument)},
                    {"role": "assistant", "tool_calls": [call]},
                    {"role": "tool", "content": json.dumps({field: result})},
                    {"role": "assistant", "content": result},
                ],
            }


def parcels(draw, numbers):
    """Each city is the answer once at each position of a route, so neither a favourite city nor a position helps."""
    for hub, position in product(CITIES, range(len(OTHER_FIELDS) + 1)):
        others = draw.sample([city for city in CITIES if city != hub], len(OTHER_FIELDS))
        route = list(zip(draw.sample(OTHER_FIELDS, len(OTHER_FIELDS)), others, strict=True))
        route.insert(position, ("hub", hub))
        yield {"number": str(next(numbers)), "route": dict(route)}


def files():
    draw = random.Random(0)
    numbers = iter(draw.sample(range(100, 1000), 900))
    return {
        "other-tools.jsonl": list(conversations()),
        "held-out.jsonl": list(parcels(draw, numbers)),
        "train.jsonl": [*parcels(draw, numbers), *parcels(draw, numbers)],
    }


if __name__ == "__main__":
    for file, rows in files().items():
        (FOLDER / file).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
