"""Starts the process that ranks are forked from. This module imports little, so that the start need not wait."""

import multiprocessing
import multiprocessing.forkserver

FORK_SERVER = multiprocessing.get_context("forkserver")


def warm_up(*more_modules: str) -> None:
    """Starts the fork server that ranks are forked from. Call it from the main thread, whose death ends the server."""
    FORK_SERVER.set_forkserver_preload(
        ["finetune_worker.trainer.preload", "finetune_worker.agent.rank_process", *more_modules]
    )
    multiprocessing.forkserver.ensure_running()
