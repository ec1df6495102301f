"""The model as every engine sees it: named tensors with shapes and initial values, and no storage of their own."""

import copy
import re
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model

from finetune_api.spec import Spec
from finetune_worker.common.errors import InvalidModel
from finetune_worker.compat.hub_kernels import forbid_hub_kernels
from finetune_worker.compat.lazy_bitsandbytes import injecting_adapter
from finetune_worker.distributed.tensor_shards import Shape, TensorShard
from finetune_worker.models import dropout, lora, merge, nf4
from finetune_worker.models.audio_encoder.weights import pretrained_weights
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.loaders import load_config, loading, running_code
from finetune_worker.models.media.classes import auto_class
from finetune_worker.models.media.freezing import Freezing
from finetune_worker.models.modules_to_save import lies_in
from finetune_worker.models.names import adapter_keys, tensor_name
from finetune_worker.models.saved_adapter import SavedAdapter
from finetune_worker.models.selective import SelectiveCheckpoints
from finetune_worker.models.towers import is_for_other_modality, language_model
from finetune_worker.models.wrapper import Wrapper


class ModelSpec:
    """Describes a job's model and adapter without holding their weights.

    An engine takes a `meta_model`, gives storage to the shards that its rank keeps, and has `fill` write their values.
    """

    def __init__(self, spec: Spec, files: ModelFiles, *, has_dropout: bool = True, media: bool = False) -> None:
        """With `media`, the whole multimodal class is built, and `model.freeze` says which of its parts train."""
        forbid_hub_kernels()
        self.files, self._has_dropout = files, has_dropout
        self.takes_media = media or spec.model.audio_encoder is not None
        self.config = load_config(files)
        if self.config.model_type == "rwkv":
            # RWKV would divide some of its weights in place whenever it evaluates.
            self.config.rescale_every = 0
        self._seed, self._quantizes = spec.training.seed, spec.model.quantization == "nf4"
        self._quantized: dict[str, nf4.Nf4Linear] = {}
        model = self._empty_model()
        self.pretrained = pretrained_weights(files, model, self._seed)
        # The multimodal class that the base names, if only its language model is built here. Only an adapter needs it.
        self.wrapper = find_wrapper(self.config, model, files) if spec.trains_adapter else None
        self._saved_adapter = None
        if files.adapter:
            self._saved_adapter = SavedAdapter(files, self._empty_model(), self.pretrained, self.wrapper)
        # Whether the output layer is a tensor of its own, although config.json ties it to the embedding.
        self.unties = self.pretrained.breaks_tie or bool(self._saved_adapter and self._saved_adapter.unties)
        if self.unties:
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
            model = self._empty_model()
            self.pretrained.untie(model)

        self.freezing = Freezing.of(spec, model, self.takes_media)
        self.lora: LoraConfig | None = None
        self._saved_modules: list[str] = []
        if self._saved_adapter:
            self.lora, saved = self._saved_adapter.config, self._saved_adapter.saved_modules
            self._saved_modules = [*saved, *(name for name in self.freezing.trained_whole if not lies_in(name, saved))]
        elif spec.lora:
            self.lora = lora.lora_config(spec.lora, model, self.freezing)
            self._saved_modules = list(self.lora.modules_to_save or [])
        # For the modules to save, this maps each key in the adapter's file to the name of its tensor.
        self.whole_tensors = {
            key: self.pretrained.canonical_names[key]
            for layer in self._saved_modules
            for key in model.get_submodule(layer).state_dict(prefix=f"{layer}.")
        }
        # This meta model is for reading shapes. The first call of `meta_model` reuses it, to save building another.
        self.outline: Any = self._with_adapter(model)
        self._spare_model = self.outline
        # The adapter's deltas, by the name of the tensor that each one changes.
        self.updates = merge.lora_deltas(model)
        if spec.output.merge or spec.model.audio_encoder:
            # A model that cannot be merged is refused now, and not when training is over.
            merge.require_mergeable(self.updates)
        self.trainable: dict[str, Shape] = {
            tensor_name(name): tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad
        }
        if not self.trainable:
            raise InvalidModel(_nothing_to_train(self.takes_media, bool(files.adapter)))
        self.outside_autocast = _outside_autocast(model)
        # This also has the tensors of a continued adapter that lie in a frozen part, and so are not trainable.
        self.lora_shapes: dict[str, Shape] = {
            tensor_name(name): tuple(weight.shape) for name, weight in model.named_parameters() if ".lora_" in name
        }
        # This maps each key in the exported adapter's file to the name of its tensor.
        self.adapter_keys: dict[str, str] = {}
        self.exported_lora = self.lora
        if self.lora:
            outer = self.wrapper.outer if self.wrapper else None
            keys = adapter_keys(model, [*self.lora_shapes, *self.whole_tensors], outer)
            self.adapter_keys = {key: self.whole_tensors.get(name, name) for key, name in keys.items()}
        if self.lora and self.wrapper:
            self.exported_lora = self.wrapper.shared_config(self.lora, model, self._saved_modules)

    def fill(self, shard: TensorShard) -> None:
        """Writes the initial values into a shard of any tensor, trainable or frozen."""
        if layer := self._quantized.get(shard.name):
            layer.fill(shard, f"{shard.name.rpartition('.')[0]}.weight", self.fill)
        elif self._saved_adapter and shard.name in self._saved_adapter.tensors:
            self._saved_adapter.fill(shard)
        elif shard.name in self.pretrained.sources:
            self.pretrained.fill(shard)
        else:
            lora.fill_initial(shard, self.trainable[shard.name], self._seed)

    def meta_model(self, frozen_dtype: torch.dtype, checkpoint_activations: bool, selectively: bool = False) -> Any:
        """Returns the transformers model with its adapter, and with its parameters on the meta device.

        Trainable parameters are fp32. Buffers hold real values, on the CPU.
        """
        model, self._spare_model = self._spare_model or self._with_adapter(self._empty_model()), None
        for weight in model.parameters():
            weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen_dtype)
        for name, buffer in model.named_buffers():
            if tensor_name(name) in self.pretrained.sources:
                self.fill(TensorShard.whole(tensor_name(name), buffer))
        if not self._has_dropout:
            dropout.remove(model)
        if self._quantizes:
            parts = self.freezing.parts
            self._quantized = nf4.quantize(model, spared=(*parts.encoder, *parts.projector))
        if checkpoint_activations:
            if not model.supports_gradient_checkpointing:
                kind = "selective" if selectively else "full"
                raise InvalidModel(
                    f"{self.config.model_type} models cannot use strategy.activationCheckpointing: {kind}."
                )
            policy = {"context_fn": SelectiveCheckpoints()} if selectively else {}
            model.gradient_checkpointing_enable({"use_reentrant": False, **policy})
            if self.takes_media:
                # transformers makes every embedding ask for a gradient, which would then run through a frozen encoder.
                model.disable_input_require_grads()
        return model.train()

    # Engines that were written against `seam` may call it by its released name.
    skeleton = meta_model

    def _empty_model(self) -> Any:
        return empty_model(self.config, self.files, self.takes_media)

    def _with_adapter(self, model: Any) -> Any:
        if self.lora:
            inject_adapter(model, self.lora, self._saved_modules)
        self.freezing.apply(model)
        return model


def _nothing_to_train(takes_media: bool, has_adapter: bool) -> str:
    if not takes_media:
        return "model.adapter adapts only layers that text never reaches, so there is nothing to train."
    holder = "model.adapter adapts" if has_adapter else "The model has"
    return f"{holder} only parts that model.freeze names, so there is nothing to train. Freeze fewer parts."


def empty_model(config: Any, files: ModelFiles, media: bool = False) -> Any:
    """Builds the base model, without an adapter, with its parameters on the meta device."""
    # Some versions of transformers would choose SDPA, which silently drops the soft cap.
    is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if is_capped else {}
    with running_code(files, "architecture"), init_empty_weights(include_buffers=False):
        model = auto_class(config, media).from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=files.trusts_code, **options
        )
    # Moving a parameter to the meta device makes a new one, which unties it.
    model.tie_weights()
    if model.get_output_embeddings() is None:
        raise InvalidModel(f"{config.model_type} models have no output layer that transformers can name.")
    if media:
        dropout.keep_all_layers(model)
        # After `from_pretrained` every weight trains, Whisper's table of positions included, and so it does here.
        for weight in model.parameters():
            weight.requires_grad_(weight.is_floating_point())
    return model


def _outside_autocast(model: Any) -> set[str]:
    """Names the tensors that a forward pass under autocast reads in fp32: vectors, such as norms, and embeddings."""
    tables = {layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    return {tensor_name(name) for name, weight in model.named_parameters() if weight.ndim < 2 or weight in tables}


def find_wrapper(config: Any, model: Any, files: ModelFiles) -> Wrapper | None:
    with loading(files, "architecture"):
        return Wrapper.of(config, model)


def inject_adapter(model: Any, config: LoraConfig, saved_modules: list[str]) -> Any:
    """Adds a LoRA adapter to a meta model in place, and makes the `saved_modules` trainable without copying them."""
    config = copy.deepcopy(config)
    config.modules_to_save, config.ensure_weight_tying = None, False
    if saved_modules:
        config.exclude_modules = _also_excluding(config.exclude_modules, saved_modules)
    with init_empty_weights(include_buffers=False), injecting_adapter():
        inject_adapter_in_model(config, model)
    for layer in saved_modules:
        model.get_submodule(layer).requires_grad_()
    return model


def _also_excluding(excluded: str | Collection[str] | None, layers: list[str]) -> str:
    """Returns PEFT's `exclude_modules` as a pattern that also covers these layers.

    PEFT adapts nothing inside its `modules_to_save`, but it is not told of those here.
    """
    given = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded or ()]
    return "|".join([*given, *(rf"{re.escape(layer)}(\..*)?" for layer in layers)])


def allocate(model: torch.nn.Module, device: torch.device) -> None:
    """Gives a meta model's parameters empty storage. Unlike `to_empty`, it keeps ties and the buffers' values."""
    for weight in model.parameters():
        stored = torch.nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        torch.utils.swap_tensors(weight, stored)
    model.to(device)


def decoder_layers(model: Any) -> list[Any]:
    """Returns the language model's layers, which are the units that sharded engines gather one at a time."""
    stacks = [
        module
        for name, module in language_model(model).named_modules()
        if isinstance(module, torch.nn.ModuleList) and not is_for_other_modality(name)
    ]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))


def shared_parameters(layers: list[Any]) -> set[torch.nn.Parameter]:
    """Returns the parameters that more than one of these layers uses."""
    users = Counter(weight for layer in layers for weight in layer.parameters())
    return {weight for weight, count in users.items() if count > 1}
