"""Compiles an attempt's model, with the cache of earlier attempts. All ranks go on compiled, or none does."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import NOT_COMPILED, CompiledCodeFailed, JobError, NotCompilable
from finetune_worker.compat import compiler
from finetune_worker.distributed.group import lost_a_peer
from finetune_worker.models.compiled import cache
from finetune_worker.models.compiled.region import Region
from finetune_worker.run.compiled import CompiledFiles
from finetune_worker.strategies.base import Strategy
from finetune_worker.strategies.compiling import LIMIT_SECONDS, CompiledRun, probe
from finetune_worker.trainer.compilation import Compilation
from finetune_worker.trainer.context import AttemptContext

log = logging.getLogger(__name__)


def start(context: AttemptContext, strategy: Strategy) -> Compilation:
    """Every rank must call this. It comes before the loop, so a signal to stop ends the rank at once."""
    began, group = time.monotonic(), context.group
    key = cache.machine_key(group.device)
    files = CompiledFiles(context.store, context.fence, key)
    try:
        regions, obstacle = _regions_of(strategy)
        _require_none_on_any_rank(context, obstacle or _earlier_failure(files))
        # The probe gives up at its limit. Only if even that does not happen is there a hang.
        with heartbeat.for_up_to("compiling the model", LIMIT_SECONDS):
            stored = _load_cache(files)
            _require_none_on_any_rank(context, probe(strategy, regions))
            if group.control.all_gather(key).index(key) == group.rank:
                _save_cache(files, stored)
            group.control.barrier()
    except NotCompilable as reason:
        if group.leads:
            context.reporter.log_and_warn(NOT_COMPILED, f"The job goes on uncompiled, because {reason}.")
        return Compilation()
    figures = time.monotonic() - began, compiler.compilations(), compiler.cache_hits()
    log.info("Compiled in %.0f s: %d graphs, %d of them from the cache.", *figures)
    return _Compiled(context, files, CompiledRun(regions))


def _regions_of(strategy: Strategy) -> tuple[list[Region], str | None]:
    try:
        return strategy.regions_to_compile(), None
    except NotCompilable as reason:
        return [], str(reason)
    except Exception as error:
        log.warning("The model could not be prepared for the compiler.", exc_info=True)
        return [], f"preparing the model raised {compiler.describe(error)}"


def _require_none_on_any_rank(context: AttemptContext, problem: str | None) -> None:
    problems = context.group.control.all_gather(problem)
    if first := next(filter(None, problems), None):
        raise NotCompilable(first if all(problems) else f"on rank {problems.index(first)} {first}")


def _earlier_failure(files: CompiledFiles) -> str | None:
    if (failure := files.read_failure()) is None:
        return None
    return f"compiled code raised {failure} in an earlier attempt. To try again, delete {files.failure_uri}"


def _load_cache(files: CompiledFiles) -> set[str]:
    archive = files.read_archive()
    try:
        return set() if archive is None else cache.unpack(archive)
    except Exception as error:
        log.warning("%s cannot be loaded, and is made anew. %s.", files.archive_uri, compiler.describe(error))
        return set()


def _save_cache(files: CompiledFiles, stored: set[str]) -> None:
    archive, entries = cache.pack()
    if not entries <= stored:
        files.write_archive(archive)


class _Compiled(Compilation):
    def __init__(self, context: AttemptContext, files: CompiledFiles, run: CompiledRun) -> None:
        self._context, self._files, self._run = context, files, run
        self._has_warned = False

    def take_miss(self) -> bool:
        return self._run.take_miss()

    def note_miss(self) -> None:
        if self._context.group.leads and not self._has_warned:
            message = (
                "Some micro-batches run uncompiled, because no compiled graph suits them. The ranks' logs say why."
            )
            self._context.reporter.log_and_warn(NOT_COMPILED, message)
            self._has_warned = True

    @contextmanager
    def guard(self) -> Iterator[None]:
        """A pass that has broken off cannot be done again in place: the engine and the other ranks are in its midst."""
        try:
            yield
        except (JobError, torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            if lost_a_peer(error) or not compiler.is_from_compiled_code(error):
                raise
            log.exception("Compiled code failed.")
            self._files.write_failure(description := compiler.describe(error))
            raise CompiledCodeFailed(
                f"Compiled code on rank {self._context.group.rank} raised {description}. "
                "The next attempt goes on uncompiled."
            ) from error
