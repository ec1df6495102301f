"""/v1/responses, as the real OpenAI client sees it."""

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.chats import TOOLS

END = "<|im_end|>"
CALL = '<tool_call>{"name": "tides", "arguments": {"town": "Oslo"}}</tool_call>'
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
WITHOUT_IDS = {"id": True, "created_at": True, "output": {"__all__": {"id", "parsed_arguments"}}}


def test_items_give_the_prompt_of_the_same_chat(client, sampler):
    sampler.will_say(f"<think>Hm</think>Wait.{CALL}{CALL}{END}", times=3)
    question = {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    first = client.responses.create(model="base", input=[question], tools=FLAT_TOOLS)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    ids = [item.call_id for item in first.output[2:]]
    outputs = [{"type": "function_call_output", "call_id": each, "output": "Low"} for each in ids]
    items = [question, *first.output, *outputs]
    client.responses.create(model="base", instructions="Be brief.", input=items, tools=FLAT_TOOLS)
    calls = [{"id": each, "function": {"name": "tides", "arguments": '{"town": "Oslo"}'}} for each in ids]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    messages += [{"role": "assistant", "reasoning_content": "Hm", "content": "Wait.", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": each, "content": "Low"} for each in ids]
    client.chat.completions.create(model="base", messages=messages, tools=TOOLS)
    assert sampler.requests[1].prompt == sampler.requests[2].prompt


def test_a_stream_has_valid_events_that_add_up_to_the_whole_response(client, sampler):
    sampler.will_say(f"<think>Hm</think>Wait 数.{CALL}{END}", times=3)
    parameters = {"model": "base", "input": "Hi", "tools": FLAT_TOOLS, "extra_body": {"seed": 1}}
    whole = Response.model_validate(client.responses.create(**parameters).to_dict())
    events = [event.to_dict() for event in client.responses.create(**parameters, stream=True)]
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.model_dump(exclude=WITHOUT_IDS) == whole.model_dump(exclude=WITHOUT_IDS)
    with client.responses.stream(**parameters) as stream:
        texts = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert texts[-1] == stream.get_final_response().output_text == "Wait 数."
    assert (texts[0], whole.usage.output_tokens_details.reasoning_tokens) == ("W", 2)


def test_a_response_that_reaches_its_limit_is_incomplete(client, sampler):
    sampler.will_say("Hello")
    response = client.responses.create(model="base", input="Hi", max_output_tokens=2)
    assert (response.output_text, response.status) == ("He", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"


def test_a_fault_in_mid_stream_fails_the_response(client, sampler):
    sampler.will_say("Hel", RuntimeError("out of memory"))
    *_, last = client.responses.create(model="base", input="Hi", stream=True)
    assert last.type == "response.failed"
    assert "out of memory" in last.response.error.message


@pytest.mark.parametrize(
    ("parameters", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"text": {"format": {"type": "json_object"}}}, "text.format"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_needs_state_or_more_than_text_is_refused_by_name(client, parameters, param):
    with pytest.raises(openai.BadRequestError, match=param) as refusal:
        client.responses.create(**{"model": "base", "input": "Hi", **parameters})
    assert refusal.value.param == param
