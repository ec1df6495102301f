"""Judges and agents that do little but wait. They note what the benchmark has to know in the row's file `notes`."""

import asyncio
import random
import time
from pathlib import Path

JUDGE_SECONDS = 1.0
CROWD = 512


def judge(notes):
    began = time.time()
    time.sleep(JUDGE_SECONDS)
    return _noted_score(notes, began)


async def async_judge(notes):
    began = time.time()
    await asyncio.sleep(JUDGE_SECONDS)
    return _noted_score(notes, began)


def _noted_score(notes, began):
    with Path(notes).open("a") as file:
        file.write(f"{began} {time.time()}\n")
    return began * 1e6 % 1


async def slow_episode(client, model, question, seconds):
    await client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
    await asyncio.sleep(seconds)
    return random.random()


async def episode_in_a_crowd(client, model, question, notes):
    """Between its two calls it waits for all the others, so a step ends only if the server holds them all at once."""
    messages = [{"role": "user", "content": question}]
    answer = await client.chat.completions.create(model=model, messages=messages)
    with Path(notes).open("ab", buffering=0) as file:
        file.write(b".")
        everyone = -(-file.tell() // CROWD) * CROWD
    while Path(notes).stat().st_size < everyone:
        await asyncio.sleep(0.2)
    messages += [answer.choices[0].message, {"role": "user", "content": "Go on."}]
    await client.chat.completions.create(model=model, messages=messages)
    return random.random()
