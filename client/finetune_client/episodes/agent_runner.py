"""Runs an episode function, the same that a job could run by itself, on many of a job's episodes at once."""

import asyncio
import concurrent.futures
import inspect
import threading
from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from finetune_client.display import Display
from finetune_client.episodes.stream import Episodes
from finetune_client.episodes.task import Task
from finetune_client.errors import EpisodeOver, InvalidArgument

_FROM_TASK = ("client", "base_url", "api_key", "model", "generation")
_BY_KEYWORD = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


async def run_agent(episodes: Episodes, function: Callable[..., Any], concurrency: int, display: Display) -> None:
    async def work() -> None:
        async for task in episodes:
            await _run_episode(function, task, display)

    async with aclosing(episodes):
        workers = [asyncio.create_task(work()) for _ in range(concurrency)]
        try:
            # The first worker to end has seen the job's end, or an error in the script.
            done, _ = await asyncio.wait(workers, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            # The episodes are given back, and not counted as dropped, only if this comes first.
            await episodes.aclose()
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)


async def _run_episode(function: Callable[..., Any], task: Task, display: Display) -> None:
    agent = asyncio.create_task(_call(function, _arguments(function, task)))
    loss = asyncio.create_task(task.until_lost())
    try:
        await asyncio.wait((agent, loss), return_when=asyncio.FIRST_COMPLETED)
    finally:
        loss.cancel()
        was_running = agent.cancel()
    if was_running or agent.cancelled():
        await task.fail("it was cancelled")
    elif error := agent.exception():
        if not task.is_lost and not isinstance(error, EpisodeOver):
            display.line(f"{task.where}: the agent raised {type(error).__name__}: {error}", "yellow")
        await task.fail(error)
    else:
        await task.finish(agent.result())


def _arguments(function: Callable[..., Any], task: Task) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind in _BY_KEYWORD}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    # An agent may pass its `**row` on, so that has only columns, unless the agent has no other way to reach the model.
    wants_all = takes_all and not named.keys() & {"client", "base_url"}
    arguments = {name: getattr(task, name) for name in _FROM_TASK if wants_all or name in named}
    arguments |= {name: value for name, value in task.row.items() if takes_all or name in named}
    if missing := [name for name, each in named.items() if name not in arguments and each.default is each.empty]:
        raise InvalidArgument(
            f"{task.where}: the agent takes `{missing[0]}`, which is none of the row's columns "
            f"({', '.join(task.row)}) and none of {', '.join(_FROM_TASK)}."
        )
    return arguments


async def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    result = function(**arguments) if inspect.iscoroutinefunction(function) else await _in_thread(function, arguments)
    return await result if inspect.isawaitable(result) else result


async def _in_thread(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A pool's thread would not do: one that hangs would take up its place, and keep the script from exiting."""
    result: concurrent.futures.Future[Any] = concurrent.futures.Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function(**arguments))
        except Exception as error:
            # asyncio refuses to pass on a StopIteration.
            result.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
