"""Stores the logs of a node's ranks in the run folder, from a thread that nothing waits long for.

The node agent does this, and not the ranks, so that a log has the last words of a rank that was killed.
"""

import asyncio
import itertools
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from finetune_api.messages import Outcome
from finetune_worker.agent.rank_log import RankLog
from finetune_worker.common.errors import RunMismatch, StorageUnavailable
from finetune_worker.common.launch import Launch
from finetune_worker.common.redaction import Redactor
from finetune_worker.run import logs
from finetune_worker.storage import paths
from finetune_worker.storage.fence import WriterClaim
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

_APPEND_SECONDS, _REWRITE_SECONDS = 0.25, 2.0
# An attempt's outcome waits this long for its logs. If the storage is away, the thread tries on by itself.
_LAST_WRITE_SECONDS, _TRIES_AFTER_THE_END = 3.0, 300


class LogKeeper:
    def __init__(self, launches: list[Launch]) -> None:
        self._launch, self._assignment = launches[0], launches[0].assignment
        redact = Redactor(os.environ)
        self.logs = {launch.rank: RankLog(launch.rank, redact) for launch in launches}
        # These are the bytes that the run folder has, by rank and part.
        self._stored: dict[int, dict[int, int]] = {rank: {} for rank in self.logs}
        self._has_pruned = self._is_refused = False
        self._ended, self._tried_after_the_end = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)

    def start(self) -> None:
        for rank, rank_log in self.logs.items():
            place = f"as rank {rank} of {self._launch.world_size}, on {socket.gethostname()}"
            rank_log.note(f"Attempt {self._assignment.attempt} begins, {place}.")
        self._thread.start()

    async def finish(self, outcome: Outcome) -> None:
        self._is_refused = outcome.reason == RunMismatch.__name__
        self._ended.set()
        await asyncio.to_thread(self._tried_after_the_end.wait, _LAST_WRITE_SECONDS)

    @cached_property
    def _store(self) -> Store:
        return paths.run_folder(self._launch)

    def _keep(self) -> None:
        seconds = _APPEND_SECONDS
        while not self._ended.wait(seconds):
            is_cheap = self._try_to_write(has_ended=False) and self._store.appends_cheaply
            seconds = _APPEND_SECONDS if is_cheap else _REWRITE_SECONDS
        for _ in range(_TRIES_AFTER_THE_END):
            is_written = self._try_to_write(has_ended=True)
            self._tried_after_the_end.set()
            if is_written:
                return
            time.sleep(_REWRITE_SECONDS)
        log.warning("The run folder lacks the end of the logs of attempt %d.", self._assignment.attempt)

    def _try_to_write(self, has_ended: bool) -> bool:
        try:
            self._write(self._store, has_ended)
        except (StorageUnavailable, OSError):
            # The ranks meet the same storage, and report what is wrong with it.
            return False
        return True

    def _write(self, store: Store, has_ended: bool) -> None:
        parts = {rank: rank_log.parts(self._stored[rank]) for rank, rank_log in self.logs.items()}
        has_news = any(itertools.chain.from_iterable(each.values() for each in parts.values()))
        if not has_news or not (writer := self._writer(store, has_ended)):
            return
        firsts = [logs.LogPart(writer, self._assignment.attempt, rank, 0) for rank in self.logs]
        for first in firsts:
            self._write_parts(store, first, parts[first.rank])
        if not self._has_pruned:
            names = store.names_in(logs.FOLDER)
            for part in (part for first in firsts for part in logs.expired(names, first)):
                store.remove(part.path)
            if self._assignment.node_rank == 0:
                # If this takes the draft of another node, that node writes the part again.
                store.remove_drafts(logs.FOLDER)
            self._has_pruned = True

    def _write_parts(self, store: Store, first: logs.LogPart, parts: dict[int, bytes | None]) -> None:
        stored = self._stored[first.rank]
        for number in stored.keys() - parts.keys():
            store.remove(replace(first, part=number).path)
            del stored[number]
        for number, content in parts.items():
            if content:
                # A write that fails leaves the file's length unknown, so the next one replaces the file.
                path, held, stored[number] = replace(first, part=number).path, stored.get(number, 0), 0
                if held:
                    store.extend(path, content, held)
                else:
                    store.write(path, content)
                stored[number] = len(content)

    def _writer(self, store: Store, has_ended: bool) -> int | None:
        """Returns this attempt's number at the fence, or None unless the folder is this job's.

        Rank 0 claims a folder only after it has checked that no other run is there, so the claim is the proof.
        """
        stems = (name.removesuffix(".json") for name in store.names_in("writers"))
        for writer in sorted((int(stem) for stem in stems if stem.isdecimal()), reverse=True):
            with suppress(ValueError):
                claim = WriterClaim.model_validate_json(store.read(f"writers/{writer}.json"))
                if claim.job_uid != self._assignment.job_uid:
                    return None
                if claim.attempt == self._assignment.attempt:
                    return writer
                if claim.attempt < self._assignment.attempt:
                    # An attempt that ended before its claim, as one without a GPU does, follows its job's last writer.
                    return writer if has_ended and not self._is_refused else None
        return None
