"""Loads into the engine what a run with continueFrom has copied from its parent."""

from finetune_worker.checkpoint.reader import CheckpointReader
from finetune_worker.checkpoint.writer import state_shapes
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import CheckpointsDamaged, InvalidParent
from finetune_worker.distributed.tensor_shards import state_name
from finetune_worker.run.checkpoint_files import CopiedCheckpoint
from finetune_worker.run.manifest import CorruptCheckpoint
from finetune_worker.strategies.base import Strategy
from finetune_worker.trainer.context import AttemptContext


def load_copied(
    context: AttemptContext, strategy: Strategy, copy: CopiedCheckpoint, with_moments: bool
) -> CheckpointReader:
    """Every rank calls this. Without `with_moments`, the optimizer stays as it was made."""
    trainable = strategy.setup.model_spec.trainable
    weights = {state_name("weight", name) for name in trainable}
    try:
        with heartbeat.during("loading the parent's checkpoint"):
            checkpoint = CheckpointReader(context.store, copy)
            stored = {name: tensor.shape for name, tensor in checkpoint.manifest.tensors.items()}
            if other := sorted(stored.items() ^ state_shapes(trainable).items()):
                raise InvalidParent(
                    f"The parent's checkpoint has other tensors than this job trains, such as {other[0][0]}. "
                    "Start a new run from the parent's model, with model.fromJob or model.adapter."
                )
            checkpoint.fill(shard for shard in strategy.state() if with_moments or shard.name in weights)
    except CorruptCheckpoint as damage:
        raise CheckpointsDamaged(
            f"{context.store.uri(copy.folder)}, the copy of the parent's checkpoint, is damaged: {damage}. "
            "Restore it, or continue again under a new job name."
        ) from None
    strategy.restored(checkpoint.manifest.updates if with_moments else 0)
    return checkpoint
