"""An agent that logs its runs and can be held in mid-episode, and the check that no stored episode ran again."""

import json
import time
from contextlib import suppress
from pathlib import Path

import psutil

from finetune_worker.run.episodes import read_episodes, stored_occasions
from finetune_worker.storage.folder_store import FolderStore
from tests.support.models import write_rows
from tests.support.waiting import wait_for

GENERATIONS = 3
# A group's last episode waits between its two calls, for as long as its task is not released.
_SOURCE = """
import asyncio, json, os, time
from pathlib import Path

FOLDER, HOLDS, SECONDS = Path({folder!r}), {holds}, {seconds}

async def episode(client, model, task, generation):
    def log(event):
        line = dict(event=event, task=task, generation=generation, pid=os.getpid(), time=time.time())
        with open(FOLDER / "agent.log", "a") as file:
            file.write(json.dumps(line) + "\\n")

    async def answer(text):
        messages.append(dict(role="user", content=text))
        reply = await client.chat.completions.create(model=model, messages=messages)
        messages.append(dict(role="assistant", content=reply.choices[0].message.content or ""))

    messages = []
    log("began")
    await answer(f"Task {{task}}")
    if generation == {last}:
        log("waiting")
        await asyncio.sleep(SECONDS)
        while HOLDS and not (FOLDER / f"released-{{task}}").exists():
            await asyncio.sleep(0.05)
    await answer("Go on")
    log("ended")
    return generation
"""


def write_tasks(path, count):
    """A run must not outlast one epoch of these, so that a task and a generation name one episode."""
    return write_rows(path, [{"task": number} for number in range(count)])


def agent_spec(folder, holds=True, seconds=0.0):
    """`folder` is where the workers find the log and the releases."""
    source = _SOURCE.format(folder=str(folder), holds=holds, seconds=seconds, last=GENERATIONS - 1)
    return {"method": "grpo", "grpo": {"agent": {"source": source}, "generations": GENERATIONS, "maxNewTokens": 3}}


class AgentLog:
    def __init__(self, folder: Path, run_folder: Path):
        self._path, self._store = folder / "agent.log", FolderStore(run_folder)
        # Each episode, by its task and its generation, was first found in the run folder at this time.
        self.stored_at = {}

    def lines(self, event):
        text = self._path.read_text() if self._path.exists() else ""
        return [line for line in map(json.loads, text.split("\n")[:-1]) if line["event"] == event]

    def runs(self, event="began"):
        return [(line["task"], line["generation"]) for line in self.lines(event)]

    def stored(self):
        """Reads the stored episodes, and notes the time for those that are new."""
        episodes = [each for step in stored_occasions(self._store) for each in read_episodes(self._store, step)]
        found = {(episode.row, episode.generation): episode for episode in episodes}
        self.stored_at = dict.fromkeys(found, time.time()) | self.stored_at
        return found

    def wait_until_held(self, count, check=lambda: None):
        """Returns the line of the episode that is held as number `count`, once the rest of its group is stored."""

        def last_held():
            check()
            lines = self.lines("waiting")
            if len(lines) < count:
                return None
            others = {(lines[count - 1]["task"], generation) for generation in range(GENERATIONS - 1)}
            return lines[count - 1] if others <= self.stored().keys() else None

        return wait_for(last_held, f"held episode {count}", timeout=400, interval=0.5)

    def assert_none_ran_again(self):
        assert self.stored()
        began = ((line, self.stored_at.get((line["task"], line["generation"]))) for line in self.lines("began"))
        again = [line for line, stored_at in began if stored_at and line["time"] > stored_at]
        assert not again, f"These began after they had been stored: {again}"


def process_that_logged(line, processes):
    """Finds it among a pod's processes, whose ids in the pod differ from those outside."""
    for process in processes:
        with suppress(FileNotFoundError, ProcessLookupError):
            ids = Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].splitlines()[0].split()
            if int(ids[-1]) == line["pid"]:
                return process
    raise psutil.NoSuchProcess(line["pid"])
