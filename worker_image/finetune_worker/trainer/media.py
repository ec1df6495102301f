"""Builds the feed of a job with pictures or sound. A text job never imports this."""

import logging
import math
import shutil

import torch
import transformers

from finetune_api.base import digest_of
from finetune_worker.data.media.loading import thread_count
from finetune_worker.data.media.processor import MediaProcessor
from finetune_worker.data.media.store import MediaStore
from finetune_worker.models.loaders import load_processor
from finetune_worker.models.media_feed.cache import EncoderCache
from finetune_worker.models.media_feed.encoder import FrozenEncoder, weights_apart
from finetune_worker.models.media_feed.feed import MediaFeed
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.planner.estimate import CHECKPOINT_BYTES_PER_WEIGHT
from finetune_worker.planner.plan import format_bytes
from finetune_worker.run.encoded import EncodedFiles
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.storage.paths import run_folder
from finetune_worker.trainer.context import AttemptContext

log = logging.getLogger(__name__)


def media_feed(context: AttemptContext, model_spec: ModelSpec, dtype: torch.dtype) -> MediaFeed:
    """Every rank calls this before its engine is built."""
    run, summary = context.run, context.run.data.media
    processor = MediaProcessor(load_processor(model_spec.files))
    encoder = FrozenEncoder(model_spec, dtype, context.group.device) if weights_apart(model_spec.outline) else None
    threads = thread_count(context.launch.ranks_on_host)
    if not summary:
        return MediaFeed(processor, processor.kinds, None, threads, encoder)
    cache = _open_cache(context, model_spec, dtype) if encoder else None
    return MediaFeed(
        processor, summary.kinds, MediaStore(context.store, run.identity.data_key), threads, encoder, cache
    )


def _open_cache(context: AttemptContext, model_spec: ModelSpec, dtype: torch.dtype) -> EncoderCache | None:
    group, budget = context.group, context.spec.strategy.encoder_cache_megabytes * 10**6
    run = context.run.identity.model_dump(mode="json", include={"spec", "model_fingerprint", "data_key"})
    computed_with = [str(dtype), group.device.type, torch.__version__, transformers.__version__]
    made_from = digest_of(run | {"computed_with": computed_with})

    def find_room() -> int:
        context.fence.check()
        used = EncodedFiles(context.store, made_from).tidy(budget)
        room = budget - used
        if isinstance(context.store, FolderStore):
            # A full volume would stop the checkpoints, which matter more.
            checkpoint = CHECKPOINT_BYTES_PER_WEIGHT * sum(map(math.prod, model_spec.trainable.values()))
            # Beside those that are kept, there are the best one and the one that is being written.
            spare = shutil.disk_usage(context.store.uri()).free + used - checkpoint * (context.spec.checkpoint.keep + 2)
            room = min(room, spare // 2 - used)
        if budget:
            log.info("The frozen encoder's outputs are cached, in up to %s.", format_bytes(used + max(0, room)))
        return room

    room = group.control.run_on_rank_0(find_room)
    if not budget:
        return None
    # This store does not wait out an outage, since running the encoder again is quicker.
    files = EncodedFiles(run_folder(context.launch), made_from)
    return EncoderCache(files, group.counters("encoded"), room, f"{context.fence.writer}-{group.rank}")
