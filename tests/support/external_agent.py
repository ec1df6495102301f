"""A user's script that is a job's external agent, and runs as a process without torch."""

import json
import subprocess
import sys
from contextlib import contextmanager

from tests.support.waiting import wait_for

GRPO = {"agent": {"external": True}, "generations": 2, "maxNewTokens": 4}

# Between its two calls the agent waits, with its event loop blocked, for as long as the file hold-STEP exists.
SCRIPT = """
import asyncio, json, os, sys, time
sys.modules["torch"] = None
from finetune_client import Client

def note(event, task, **more):
    episode = [task.step, task.row["n"], task.generation]
    with open("agent.jsonl", "a") as log:
        log.write(json.dumps({"event": event, "episode": episode, **more}) + "\\n")

async def agent(task, client, model, n):
    note("began", task)
    messages = [{"role": "user", "content": f"Task {n}"}]
    first = await client.chat.completions.create(model=model, messages=messages)
    note("called", task)
    while os.path.exists(f"hold-{task.step}"):
        time.sleep(0.05)
    messages += [first.choices[0].message, {"role": "user", "content": "Go on."}]
    stream = await client.chat.completions.create(model=model, messages=messages, stream=True)
    assert [chunk async for chunk in stream]
    return n + task.generation / 2

async def main():
    client = Client.local(sys.argv[1]) if sys.argv[1:] else Client()
    async for task in client.get("job").episodes():
        note("finished", task, taken=await task.finish(await agent(task, task.client, task.model, **task.row)))

asyncio.run(main())
"""


class AgentScript:
    def __init__(self, folder):
        self.folder = folder
        (folder / "tasks.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(8)))

    @contextmanager
    def running(self, *arguments, **options):
        with subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments], cwd=self.folder, **options) as self.process:
            try:
                yield self.process
            finally:
                self.process.kill()

    def hold(self, *steps):
        for step in steps:
            (self.folder / f"hold-{step}").touch()

    def release(self, step):
        (self.folder / f"hold-{step}").unlink()

    def episodes(self, event, **more):
        """Returns the step, the row and the generation of each such line of the agent's log."""
        log = self.folder / "agent.jsonl"
        lines = map(json.loads, log.read_text().split("\n")[:-1] if log.exists() else ())
        return [tuple(line["episode"]) for line in lines if line["event"] == event and more.items() <= line.items()]

    def wait_until_held(self, step):
        """Returns the episode that the script is in the middle of."""

        def held():
            assert self.process.poll() is None
            return next((episode for episode in self.episodes("called") if episode[0] == step), None)

        return wait_for(held, f"an episode of step {step}", timeout=400)


def checked_episodes(found):
    """Checks the JSON of `finetune episodes` against what the script's agent does, and returns its episodes' keys."""
    for each in found:
        assert each["reward"] == each["row"] + each["generation"] / 2
        assert [message["role"] for message in each["messages"]] == ["user", "assistant"] * 2
        assert each["messages"][0]["content"] == f"Task {each['row']}"
    return [(each["step"], each["row"], each["generation"]) for each in found]
