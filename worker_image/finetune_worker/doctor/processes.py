"""Calls the functions of `tasks/` in processes that are forked as ranks are."""

import asyncio
import faulthandler
import importlib
import multiprocessing
import os
import signal
import traceback
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from finetune_worker.common.errors import first_line
from finetune_worker.common.processes import die_with_parent, name_process
from finetune_worker.doctor.results import CheckFailed

FORK_SERVER = multiprocessing.get_context("forkserver")
# Killed processes get this long to free their GPU memory, before the next check asks for it.
EXIT_SECONDS = 5


def call(task: str, *arguments: Any) -> Any:
    """Calls the task that is named `module.function`. It goes by name so that the caller need not import torch."""
    module, function = task.split(".")
    return getattr(importlib.import_module(f"finetune_worker.doctor.tasks.{module}"), function)(*arguments)


async def in_process(task: str, *arguments: Any) -> Any:
    return (await in_processes(task, [arguments]))[0]


async def in_processes(task: str, arguments_of_each: Sequence[tuple[Any, ...]]) -> list[Any]:
    """Runs a task in several processes, and returns each one's result.

    The first process that raises or dies fails the check, and ends the others.
    """
    processes: list[BaseProcess] = []
    pipes: list[Connection] = []
    results: list[asyncio.Task[Any]] = []
    try:
        for number, arguments in enumerate(arguments_of_each):
            ours, theirs = FORK_SERVER.Pipe()
            pipes.append(ours)
            with theirs:
                process = FORK_SERVER.Process(target=_serve, args=(theirs, task, arguments))
                # Starting a process blocks until the fork server has loaded the libraries.
                await asyncio.to_thread(process.start)
            processes.append(process)
            who = f"Rank {number}" if len(arguments_of_each) > 1 else "Its process"
            results.append(asyncio.create_task(_result(process, ours, who)))
        return await asyncio.gather(*results)
    finally:
        for started, result in zip(processes, results, strict=True):
            result.cancel()
            started.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(EXIT_SECONDS):
                await asyncio.gather(*results, return_exceptions=True)
                await asyncio.gather(*(_readable(started.sentinel) for started in processes))


async def receive(pipe: Connection) -> Any:
    await _readable(pipe.fileno())
    return pipe.recv()


async def _readable(descriptor: int) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


async def _result(process: BaseProcess, pipe: Connection, who: str) -> Any:
    try:
        result, problem = await receive(pipe)
    except (EOFError, ConnectionError):
        await _readable(process.sentinel)
        code = process.exitcode or 0
        problem = f"was killed by {signal.Signals(-code).name}." if code < 0 else f"exited with code {code}."
    if problem:
        raise CheckFailed(f"{who} {problem}")
    return result


def _serve(pipe: Connection, task: str, arguments: tuple[Any, ...]) -> None:
    die_with_parent()
    faulthandler.enable()
    name_process("doctor-task")
    try:
        pipe.send((call(task, *arguments), None))
    except Exception as error:
        traceback.print_exc()
        pipe.send((None, f"raised {type(error).__name__}: {first_line(error)}"))
    # The process waits to be killed, since exiting could break a collective that its peers are still in.
    pipe.poll(None)
    os._exit(0)
