"""What rank 0 writes when training is over: model/, merged/ and, last, result.json."""

from dataclasses import dataclass

from finetune_worker import heartbeat
from finetune_worker.errors import CheckpointsDamaged
from finetune_worker.model.blueprint import Blueprint
from finetune_worker.model.export import export
from finetune_worker.run_folder.checkpoint_reader import CheckpointReader
from finetune_worker.run_folder.fence import Fence
from finetune_worker.run_folder.manifest import Damage, list_checkpoints
from finetune_worker.run_folder.result import MERGED_FOLDER, MODEL_FOLDER, Result
from finetune_worker.run_folder.store import Store


@dataclass(frozen=True)
class Outputs:
    store: Store
    fence: Fence
    blueprint: Blueprint
    turn_end_ids: list[int]

    def write(self, result: Result) -> None:
        heartbeat.begin("exporting the model")
        checkpoint = self._last_checkpoint(result)
        # An earlier attempt may have left part of merged/, even if it is no longer asked for.
        self._clear(MERGED_FOLDER)
        self._clear(MODEL_FOLDER)
        export(self.blueprint, checkpoint, self.turn_end_ids, self.store, MODEL_FOLDER, self.fence.check)
        if result.merged:
            self._merge(checkpoint)
        self._commit(result)

    def add_merged(self, result: Result) -> Result:
        """To a finished run, which stays finished and keeps its model/ whatever happens here."""
        try:
            checkpoint = self._last_checkpoint(result)
            # The file may still vouch for a merged/ that has been deleted since.
            self._commit(result)
            self._clear(MERGED_FOLDER)
            self._merge(checkpoint)
        except Damage as damage:
            self._clear(MERGED_FOLDER)
            raise CheckpointsDamaged(
                f"merged/ cannot be made from {self.store.uri(result.checkpoint)}: {damage}. The adapter in "
                f"{self.store.uri(MODEL_FOLDER)} is untouched. Restore that checkpoint, or set output.merge: false."
            ) from None
        result = result.model_copy(update={"merged": True})
        self._commit(result)
        return result

    def _last_checkpoint(self, result: Result) -> CheckpointReader:
        """Never an earlier one, which would give another model than the adapter."""
        for name in list_checkpoints(self.store):
            if name.folder == result.checkpoint:
                checkpoint = CheckpointReader(self.store, name)
                if checkpoint.manifest.run_id != result.run_id:
                    raise Damage("it belongs to another run")
                return checkpoint
        raise Damage("it is gone")

    def _merge(self, checkpoint: CheckpointReader) -> None:
        heartbeat.begin("merging the adapter")
        export(self.blueprint, checkpoint, self.turn_end_ids, self.store, MERGED_FOLDER, self.fence.check, merge=True)

    def _clear(self, folder: str) -> None:
        self.fence.check()
        self.store.remove(folder)

    def _commit(self, result: Result) -> None:
        self.fence.check()
        result.write(self.store)
