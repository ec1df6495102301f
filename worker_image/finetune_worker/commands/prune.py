"""`finetune prune`: deletes what a finished run no longer needs.

What stays is enough to export the last and the best checkpoint, and to continue from them.
"""

import re
from dataclasses import dataclass

from finetune_worker.common.errors import CheckpointsDamaged, JobError
from finetune_worker.run import compiled, continuation, encoded, identity
from finetune_worker.run.checkpoint_files import CheckpointFiles
from finetune_worker.run.exported_files import is_whole
from finetune_worker.run.identity import Identity
from finetune_worker.run.manifest import (
    MANIFEST_FILE,
    CheckpointName,
    CorruptCheckpoint,
    complete_checkpoints,
    list_checkpoints,
)
from finetune_worker.run.result import MODEL_FOLDER, RESULT_FILE, Result
from finetune_worker.run.retention import best_in_folder
from finetune_worker.storage.store import Store

_DATA_FOLDER = "data"
# Each file of tokenised data starts with its key. Any other file in that folder is someone else's.
_TOKENISED = re.compile(r"[0-9a-f]{16}[-\w]*\.(arrow|npy|json|bin)")


class NotFinished(JobError):
    pass


@dataclass(frozen=True)
class Pruning:
    """The paths to delete, relative to the run folder."""

    checkpoints: list[str]
    data: list[str]
    kept: list[CheckpointName]

    def carry_out(self, store: Store) -> None:
        for folder in self.checkpoints:
            # The manifest goes first, so that a kill leaves an incomplete folder and not a damaged checkpoint.
            store.remove(f"{folder}/{MANIFEST_FILE}")
            store.remove(folder)
        for file in self.data:
            store.remove(file)


def plan_pruning(store: Store) -> Pruning:
    """Raises unless the run has finished, and all that is to stay is there. It changes nothing."""
    run, result = _finished(store)
    kept = _kept_checkpoints(store, result)
    checkpoints = [name.folder for name in reversed(list_checkpoints(store)) if name not in kept]
    # A run that continues this one inherits its reference model.
    reference = continuation.reference_of(run.fork)
    copies = (copy.folder for copy in (continuation.START, continuation.REFERENCE) if copy != reference)
    checkpoints += [folder for folder in copies if store.names_in(folder)]
    # A run deletes the encoder's cache when it finishes, unless it is killed just then.
    cache = [folder for folder in (encoded.FOLDER, compiled.FOLDER) if store.names_in(folder)]
    # A run that could not find its parent's data files has only these tokens of them.
    if run.fork and run.fork.borrows_data:
        return Pruning(checkpoints, cache, kept)
    # The summary is small, and has the stop tokens that an export needs.
    names = (name for name in store.names_in(_DATA_FOLDER) if name != f"{run.data_key}.json")
    tokenised = [f"{_DATA_FOLDER}/{name}" for name in names if _TOKENISED.fullmatch(name)]
    return Pruning(checkpoints, [*cache, *tokenised], kept)


def _finished(store: Store) -> tuple[Identity, Result]:
    untouched = "so nothing is pruned. Let the job finish, or delete the whole folder if you have given it up."
    run = identity.read(store)
    try:
        result = Result.read(store)
    except FileNotFoundError:
        raise NotFinished(f"{store.uri()} has no {RESULT_FILE}: the run has not finished, {untouched}") from None
    except ValueError:
        result = None
    if not run or not result or result.run_id != run.run_id or not is_whole(store, MODEL_FOLDER):
        raise NotFinished(
            f"{store.uri()}: {RESULT_FILE} or {MODEL_FOLDER}/ is missing or damaged, so nothing is pruned. "
            "Run the job again, which writes them from the last checkpoint."
        )
    return run, result


def _kept_checkpoints(store: Store, result: Result) -> list[CheckpointName]:
    names, best = complete_checkpoints(store), result.evaluation and result.evaluation.best
    kept = {name for name in names if name.folder == result.checkpoint or (best and name.step == best.step)}
    folder = result.checkpoint
    try:
        if len(names) and all(name.folder != result.checkpoint for name in names):
            raise CorruptCheckpoint("it is gone")
        kept |= {*names[:1], *filter(None, [best_in_folder(store)])}
        for name in kept:
            folder = name.folder
            _verify(CheckpointFiles(store, name), is_thorough=len(kept) < len(names))
    except CorruptCheckpoint as damage:
        raise CheckpointsDamaged(
            f"{store.uri(folder)} would be kept, but is damaged: {damage}. Nothing is pruned, since the other "
            "checkpoints may be the only whole ones."
        ) from None
    return sorted(kept)


def _verify(checkpoint: CheckpointFiles, is_thorough: bool) -> None:
    """Reading all the tensors takes time, so it is done only if another checkpoint is to go."""
    checkpoint.check_files()
    for file in checkpoint.manifest.files if is_thorough else ():
        for shard in checkpoint.shards_in(file):
            checkpoint.read_shard(shard)
