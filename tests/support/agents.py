"""Agents for a tiny random model, which keep a log of their own."""

import json

from tests.support.models import write_rows

# It talks for two turns, and then asks something apart, which starts a second sequence.
_AGENT = """
import json, os, time
from pathlib import Path

def note(folder, **entry):
    with open(Path(folder, "agent.jsonl"), "a") as log:
        log.write(json.dumps(entry) + "\\n")

async def episode(client, model, generation, word, folder):
    note(folder, event="began", word=word, generation=generation, pid=os.getpid())
    calls, said = [], ""

    async def ask(messages):
        nonlocal said
        reply = await client.chat.completions.create(
            model=model, messages=messages, temperature=0, top_p=0.1, seed=1, extra_body={{"return_token_ids": True}}
        )
        calls.append([reply.prompt_token_ids, reply.choices[0].token_ids])
        said += reply.choices[0].message.content or ""
        return [*messages, reply.choices[0].message.model_dump()]

    first = await ask([{{"role": "user", "content": word}}])
    {fault}
    await ask([*first, {{"role": "user", "content": "More"}}])
    await ask([{{"role": "user", "content": "Else"}}])
    note(folder, event="ended", word=word, generation=generation, calls=calls)
    return sum(map(str.isalpha, said))
"""


def agent(fault="pass"):
    """`fault` is a statement that runs after the first call."""
    return {"source": _AGENT.format(fault=fault)}


def agent_trial(make_trial, folder, model=None, /, fault="pass", grpo=None, training=None, data=None, **spec):
    """Row N has the word wN, and each step has two rows, in file order. The agent's log is in `folder`."""
    rows = write_rows(folder / "tasks.jsonl", [{"word": f"w{row}", "folder": str(folder)} for row in range(12)])
    grpo = {"generations": 3, "maxNewTokens": 5, "temperature": 0.8, "agent": agent(fault), **(grpo or {})}
    training, data = {"batchSize": 2, "maxSteps": 3, **(training or {})}, {"shuffle": False, **(data or {})}
    return make_trial(model, rows, method="grpo", grpo=grpo, training=training, data=data, **spec)


def agent_log(folder, event):
    path = folder / "agent.jsonl"
    entries = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else [])
    return [entry for entry in entries if entry["event"] == event]


def episodes_begun(folder):
    """Lists the row and generation of each episode that the agent has begun, as often as it has."""
    return sorted((int(entry["word"][1:]), entry["generation"]) for entry in agent_log(folder, "began"))
