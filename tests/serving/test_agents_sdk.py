"""An agent that is written for the OpenAI Agents SDK runs unchanged in an episode."""

import pytest

from tests.serving.episodes import END, agent, shown

CALL = '<tool_call>{"name":"forecast","arguments":{"town":"Oslo"}}</tool_call>'


async def run(client, api, streams):
    # The import takes seconds, which only these tests should pay.
    from agents import Agent, OpenAIProvider, RunConfig, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)

    @function_tool
    def forecast(town: str) -> str:
        """Looks ahead."""
        return f"Rain in {town}"

    forecaster = Agent(name="Forecaster", instructions="Be brief.", tools=[forecast])
    config = RunConfig(model_provider=OpenAIProvider(openai_client=client, use_responses=api == "responses"))
    if not streams:
        return (await Runner.run(forecaster, "Weather?", run_config=config)).final_output
    result = Runner.run_streamed(forecaster, "Weather?", run_config=config)
    assert [event async for event in result.stream_events()]
    return result.final_output


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_its_tool_loop_is_one_sequence(chat_format, sampler, api, streams):
    sampler.will_say(f"<think>Hm</think>Wait.{CALL}{END}")
    sampler.will_say(f"Wet.{END}")
    async with agent(chat_format, sampler) as (client, episode):
        assert await run(client, api, streams) == "Wet."
    assert shown(episode, chat_format) == [
        f"«<think>Hm</think>Wait.{CALL}{END}»\n<|im_start|>tool\n<tool_response>\nRain in Oslo\n</tool_response>{END}\n"
        f"<|im_start|>assistant\n«Wet.{END}»"
    ]


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_an_answer_that_the_jobs_limit_cuts_off_does_not_fail_the_episode(chat_format, sampler, api, streams):
    sampler.will_say("Wet and cold.")
    async with agent(chat_format, sampler, max_new_tokens=3) as (client, _):
        assert await run(client, api, streams) == "Wet"
