"""Loads a run or a model for `finetune serve` and `finetune chat`, with its sampler and its chat format."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch

from finetune_worker.commands.served_source import ServedSource, ServeOptions, find_source
from finetune_worker.common.errors import InvalidModel
from finetune_worker.distributed.gpu_check import check_gpus
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.inference.loading import base_weights, load_model, model_spec_of, serving_dtype
from finetune_worker.inference.text_apart import TextApart
from finetune_worker.models import loaders
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.media.families import family_of
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.serving.api import ServedModel
from finetune_worker.serving.chat_format import ChatFormat

if TYPE_CHECKING:
    from finetune_worker.data.media.processor import MediaProcessor

log = logging.getLogger(__name__)

BASE = "base"
# A model that declares no context, as recurrent ones do, gets this one.
_DEFAULT_CONTEXT = 2**15
# The share of the free memory that the cache may take. The rest is for the forward passes.
_MEMORY_SHARE = 0.7


@contextmanager
def open_models(
    run_or_model: str | ServedSource, options: ServeOptions | None = None
) -> Iterator[dict[str, ServedModel]]:
    """Loads the models by name: first the trained one, and then an adapter's base, which shares its memory.

    It raises WrongArgument or a JobError, with a message for the user.
    """
    options, device = options or ServeOptions(), _device()
    with TemporaryDirectory(prefix="finetune-") as cache:
        source = find_source(run_or_model, options, Path(cache)) if isinstance(run_or_model, str) else run_or_model
        model_spec, processor = _model_and_processor(source)
        context = max(loaders.context_length(model_spec.config) or _DEFAULT_CONTEXT, source.max_length)
        chat = _chat_format(source, context, processor)
        base_chat = _base_chat_format(source, context, bool(processor)) or chat if source.files.adapter else None
        dtype = DTYPES.get(options.dtype) or serving_dtype(model_spec, device)
        log.info("Loading %s on %s, in %s.", source.name, device.type, str(dtype).removeprefix("torch."))
        try:
            model = load_model(model_spec, dtype, device)
        except (MemoryError, torch.OutOfMemoryError):
            raise InvalidModel(
                f"{source.name} does not fit in the free memory of {device} in {dtype}. "
                "Free some, or give a narrower --dtype."
            ) from None
        undoing = base_weights(model_spec, dtype)
    with closing(_sampler(model, context, processor)) as sampler:
        models = [ServedModel(source.name, chat, sampler)]
        if base_chat:
            sampler.add_weights(BASE, undoing)
            models.append(ServedModel(f"{BASE}-model" if source.name == BASE else BASE, base_chat, sampler, BASE))
        yield {each.name: each for each in models}


def _device() -> torch.device:
    if check_gpus().problem:
        return torch.device("cpu")
    # cuDNN takes tens of milliseconds to plan attention for a new shape, and every token brings one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", 0)


def _model_and_processor(source: ServedSource) -> tuple[ModelSpec, "MediaProcessor | None"]:
    """A model that is served for text alone has no processor."""
    describe = partial(model_spec_of, source.files, source.quantization)
    if source.takes_media:
        return describe(media=True), _load_processor(source.files)
    if source.takes_media is None and loaders.is_multimodal(loaders.load_config(source.files)):
        try:
            if (processor := _load_processor(source.files)).kinds:
                return describe(media=True), processor
        except InvalidModel as problem:
            # Nobody has asked for media yet, and a model without its processor or its encoder still answers text.
            model_spec = describe()
            log.warning("%s is served for text alone. %s", source.name, problem)
            return model_spec, None
    return describe(), None


def _sampler(model: Any, context: int, processor: "MediaProcessor | None") -> BatchingSampler | TextApart:
    make = partial(BatchingSampler, model, context_length=context, memory_share=_MEMORY_SHARE)
    if processor and not family_of(model):
        log.info("Requests with pictures or clips have a sampler of their own.")
        return TextApart(for_text=make(), for_media=make(processor=processor))
    return make(processor=processor)


def _load_processor(files: ModelFiles) -> "MediaProcessor":
    # A model for text does without the libraries that decode pictures and sound.
    from finetune_worker.data.media.processor import MediaProcessor

    return MediaProcessor(loaders.load_processor(files))


def _chat_format(source: ServedSource, context: int, processor: "MediaProcessor | None") -> ChatFormat:
    tokenizer = processor.tokenizer if processor else loaders.load_tokenizer(source.files)
    stop_ids = frozenset([*loaders.declared_stop_ids(source.files, tokenizer), *source.turn_end_ids])
    return ChatFormat(
        tokenizer,
        stop_ids=stop_ids,
        context_length=context,
        template_arguments=source.template_arguments,
        processor=processor,
    )


def _base_chat_format(source: ServedSource, context: int, takes_media: bool) -> ChatFormat | None:
    """Returns None for a base without a chat template, which can chat only with the trained model's."""
    base = replace(source, files=replace(source.files, adapter=None, chat_template=None), turn_end_ids=[])
    processor = _load_processor(base.files) if takes_media else None
    tokenizer = processor.tokenizer if processor else loaders.load_tokenizer(base.files)
    return _chat_format(base, context, processor) if tokenizer.chat_template else None
