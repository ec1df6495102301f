"""The same agent, written with the OpenAI Agents SDK. Nothing in it knows that it is being trained."""

from agents import (
    Agent,
    MaxTurnsExceeded,
    ModelBehaviorError,
    OpenAIChatCompletionsModel,
    Runner,
    function_tool,
    set_tracing_disabled,
)
from parcels import is_right, question, tracking_result

# The SDK would otherwise send each conversation to OpenAI.
set_tracing_disabled(True)


async def episode(client, model, number, route):
    @function_tool
    async def track(parcel: str) -> str:
        return tracking_result(parcel == number, route)

    agent = Agent(name="Help desk", model=OpenAIChatCompletionsModel(model, client), tools=[track])
    try:
        result = await Runner.run(agent, question(number), max_turns=2)
    except (MaxTurnsExceeded, ModelBehaviorError):
        # These are the model's mistakes. An episode that raised would be left out, and teach it nothing.
        return 0.0
    return is_right(result.final_output, route)
