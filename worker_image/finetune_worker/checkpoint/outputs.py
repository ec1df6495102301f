"""What rank 0 writes when training is over: model/, merged/ and, last, result.json."""

from dataclasses import dataclass
from functools import partial

from finetune_worker.checkpoint import policy_versions
from finetune_worker.checkpoint.export import export
from finetune_worker.checkpoint.model_card import ModelCard
from finetune_worker.checkpoint.reader import CheckpointReader
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import CheckpointsDamaged, InvalidModel, RunMismatch
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.run.manifest import CorruptCheckpoint, list_checkpoints
from finetune_worker.run.metrics import last_record
from finetune_worker.run.result import MERGED_FOLDER, MODEL_FOLDER, Result
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store


@dataclass(frozen=True)
class Outputs:
    store: Store
    fence: Fence
    model_spec: ModelSpec
    turn_end_ids: list[int]
    card: ModelCard
    # The job's output.dtype.
    dtype: str = "auto"

    def export(
        self, checkpoint: CheckpointReader, folder: str, merge: bool = False, history: bytes = b""
    ) -> dict[str, str]:
        """Writes a model with its card, and returns the checksums of its weights.

        `history` replaces the checkpoint's own metrics, which lack its evaluation.
        """
        self.clear(folder)
        card = partial(self.card.text, last_record(history or checkpoint.history()))
        try:
            return export(
                self.model_spec,
                checkpoint,
                self.turn_end_ids,
                self.store,
                folder,
                self.fence.check,
                merge,
                card,
                self.dtype,
            )
        except (RunMismatch, InvalidModel):
            # The weights that were written may be those of another base.
            self.clear(folder)
            raise

    def write(self, result: Result, history: bytes) -> None:
        heartbeat.begin("exporting the model")
        checkpoint = self._last_checkpoint(result)
        # An earlier attempt may have left part of merged/, even if it is no longer asked for.
        self.clear(MERGED_FOLDER)
        weights = self.export(checkpoint, MODEL_FOLDER, history=history)
        if result.merged:
            weights |= self._merge(checkpoint, history)
        self.clear(policy_versions.FOLDER)
        self._commit(result.model_copy(update={"weights": weights}))

    def add_merged(self, result: Result) -> Result:
        """Adds merged/ to a finished run, which stays finished and keeps its model/ whatever happens here."""
        try:
            checkpoint = self._last_checkpoint(result)
            # result.json may still vouch for a merged/ that has been deleted since.
            self._commit(result)
            merged = self._merge(checkpoint, checkpoint.evaluated_history())
        except CorruptCheckpoint as damage:
            self.clear(MERGED_FOLDER)
            raise CheckpointsDamaged(
                f"merged/ cannot be made from {self.store.uri(result.checkpoint)}: {damage}. The adapter in "
                f"{self.store.uri(MODEL_FOLDER)} is untouched. Restore that checkpoint, or set output.merge: false."
            ) from None
        kept = {name: value for name, value in result.weights.items() if name.startswith(f"{MODEL_FOLDER}/")}
        result = result.model_copy(update={"merged": True, "weights": kept | merged})
        self._commit(result)
        return result

    def _last_checkpoint(self, result: Result) -> CheckpointReader:
        """Opens the checkpoint that the result names. An earlier one would give another model than the adapter."""
        for name in list_checkpoints(self.store):
            if name.folder == result.checkpoint:
                checkpoint = CheckpointReader(self.store, name)
                if checkpoint.manifest.run_id != result.run_id:
                    raise CorruptCheckpoint("it belongs to another run")
                return checkpoint
        raise CorruptCheckpoint("it is gone")

    def _merge(self, checkpoint: CheckpointReader, history: bytes) -> dict[str, str]:
        heartbeat.begin("merging the adapter")
        return self.export(checkpoint, MERGED_FOLDER, merge=True, history=history)

    def clear(self, folder: str) -> None:
        self.fence.check()
        self.store.remove(folder)

    def _commit(self, result: Result) -> None:
        self.fence.check()
        result.write(self.store)
