"""Estimates the peak memory that a rank uses on its device, in bytes."""

import math
from dataclasses import dataclass

from finetune_api import how
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.models.lm_head import CHUNK_LOGITS
from finetune_worker.planner.sizes import JobSizes, ParameterCounts
from finetune_worker.rollout.sampler import CACHED_PER_MICRO_BATCH_TOKEN

# The fixed overhead is the libraries on a CPU, and CUDA's context and NCCL's buffers on a GPU.
_RUNTIME = {"cpu": 520 * 2**20, "cuda": 1536 * 2**20}
_HALF, _FP32, _MOMENTS, _NF4 = 2, 4, 8, 0.5625
CHECKPOINT_BYTES_PER_WEIGHT = _FP32 + _MOMENTS


@dataclass(frozen=True)
class Topology:
    nodes: int
    per_node: int

    @property
    def count(self) -> int:
        return self.nodes * self.per_node


@dataclass(frozen=True)
class MemoryEstimate:
    # The weights, the gradients and the optimizer's state.
    state: int
    # The activations that a micro-batch saves for its backward pass, and its logits.
    micro_batch: int
    # The copy of the state in host memory, from which a checkpoint is written while training goes on.
    save_buffer: int
    device: str
    # The bytes that `offload` moves from a GPU to host memory.
    offloaded: int = 0

    @property
    def host_memory(self) -> int:
        """The host memory that a rank on a GPU needs."""
        return self.save_buffer + self.offloaded + _RUNTIME["cpu"]

    @property
    def training(self) -> int:
        return self.state + self.micro_batch + _RUNTIME[self.device]

    @property
    def total(self) -> int:
        return self.training + (self.save_buffer if self.device == "cpu" else 0)


@dataclass(frozen=True)
class _Sharding:
    """The number of ranks over which an engine shards each part of the state."""

    weights: int = 1
    gradients: int = 1
    optimizer: int = 1
    # This is True if the engine computes with a lasting copy of the trainable weights, beside the master weights.
    copies: bool = False


def estimate(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> MemoryEstimate:
    """Estimates a rank's peak memory. `settings` must have no `auto` left."""
    save_buffer = CHECKPOINT_BYTES_PER_WEIGHT * sizes.parameters.trainable // ranks.count
    state, micro_batch = _state(sizes, settings, ranks, device), _micro_batch(sizes, settings, ranks, device)
    offloaded = _state(sizes, settings, ranks, "cpu") - state
    if device == "cuda" and settings.type == "fsdp" and _sharding(settings, ranks).weights > 1:
        # The embedding's gradient is made and reduced last, in the memory that the activations have left.
        last = sizes.outside_layers.trainable * (DTYPES[settings.precision].itemsize + _FP32)
        state, micro_batch = state - last, max(micro_batch, last)
    if sizes.needs.samples or sizes.answers:
        state += _rollout_models(sizes, settings)
    if sizes.needs.samples:
        micro_batch = max(micro_batch, _generation(sizes, settings, ranks, sizes.batch_rows, sizes.longest_sequence))
    if sizes.answers:
        micro_batch = max(micro_batch, _generation(sizes, settings, ranks, sizes.answers, sizes.longest_answer))
    return MemoryEstimate(round(state), round(micro_batch), save_buffer, device, round(offloaded))


def whole_gradients(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> int:
    """Returns the extra bytes that fsdp needs to reduce its gradients once a step, and not after each micro-batch."""
    is_sharded = settings.type == "fsdp" and _sharding(settings, ranks).gradients > 1
    return _FP32 * sizes.parameters.trainable * is_sharded


def largest_micro_batch(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> float:
    """Returns the tokens of the largest micro-batch. A step may not have enough tokens to fill one."""
    rows = math.ceil(
        sizes.batch_rows / max(1, ranks.count // settings.parallelism.tensor // settings.parallelism.pipeline)
    )
    least = sizes.longest_sequence * sizes.needs.together
    long_row = max(sizes.mean_row, min(least, sizes.mean_row * (1 + 1 / math.sqrt(rows))))
    return max(least, min(settings.micro_batch_tokens or 0, rows * long_row))


def _sharding(settings: how.Strategy, ranks: Topology) -> _Sharding:
    """Returns how an engine shards its state. One that is not named here is taken to shard nothing."""
    mode, stage, is_half = settings.fsdp.sharding, settings.deepspeed.stage, settings.precision != "fp32"
    shards = {"none": 1, "hybrid": ranks.per_node}.get(mode, ranks.count)
    match settings.type:
        case "fsdp":
            return _Sharding(shards, shards, shards)
        case "megatron-fsdp":
            return _Sharding(1 if mode == "grad-op" else shards, shards, shards, copies=is_half)
        case "deepspeed":
            return _Sharding(ranks.count if stage == 3 else 1, ranks.count if stage >= 2 else 1, ranks.count, True)
        case "megatron":
            parts = settings.parallelism.tensor * settings.parallelism.pipeline
            return _Sharding(parts, parts, ranks.count, copies=True)
    return _Sharding()


def _state(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> float:
    width, sharding, parameters = DTYPES[settings.precision].itemsize, _sharding(settings, ranks), sizes.parameters

    def compute_copy(weights: ParameterCounts, with_trainable: bool = True) -> float:
        return (weights.frozen + weights.trainable * with_trainable) * width + weights.quantized * _NF4

    # Each expert rank has only some of the experts, and all tensor ranks have the same ones.
    experts = sizes.experts / (parameters.trainable + parameters.frozen + parameters.quantized)
    share = 1 - experts + experts * settings.parallelism.tensor / settings.parallelism.expert
    # Under autocast, each forward pass keeps a cast copy of the weights.
    copies_trainable = sharding.copies or (width < _FP32 and sharding.weights == 1)
    weights = compute_copy(parameters, copies_trainable) * share / sharding.weights
    gradients = parameters.trainable * _FP32 * share / sharding.gradients
    optimizer = parameters.trainable * (_FP32 + _MOMENTS) / sharding.optimizer
    # Each micro-batch computes the head's and the embedding's whole gradients, before they are accumulated.
    transient: float = sizes.outside_layers.trainable * width * 2
    if sharding.weights > 1 and settings.type != "megatron":
        stays_whole = settings.type == "fsdp" and settings.fsdp.sharding == "grad-op"
        gathered = compute_copy(sizes.outside_layers) + 2 * compute_copy(sizes.largest_layer)
        transient += compute_copy(parameters) if stays_whole else gathered
        transient += (sizes.outside_layers.trainable + 2 * sizes.largest_layer.trainable) * _FP32
    if device == "cuda" and settings.offload != "none":
        return transient + (0 if settings.offload == "all" else weights + gradients)
    return weights + gradients + optimizer + transient


def _micro_batch(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> float:
    width, tokens = DTYPES[settings.precision].itemsize, largest_micro_batch(sizes, settings, ranks)
    # Under autocast, the residual stream has the dtype of the embedding's master weights.
    has_wide_stream = settings.type == "ddp" and sizes.outside_layers.frozen == 0
    all_layers, one_layer = _activations_per_token(sizes, settings, device, has_wide_stream)
    merged_experts = sizes.experts * sizes.adapts_experts * width
    kept, layer = tokens * all_layers + merged_experts, tokens * one_layer + merged_experts / sizes.layers
    recomputed = 0.0
    if settings.activation_checkpointing == "full":
        kept, recomputed = tokens * sizes.hidden * (_FP32 if has_wide_stream else width) * sizes.layers, layer
    # The first pipeline stage has a part of the layers, and as many micro-batches in flight as there are stages.
    kept, layer, recomputed = (each / settings.parallelism.tensor for each in (kept, layer, recomputed))
    logits = _logits(sizes, tokens, width, device)
    if device == "cpu":
        # On a CPU these add up, because the heap seldom reuses what the logits and a layer's gradients have freed.
        return kept + logits + recomputed + layer
    # The logits are gone before the backward pass reaches a layer, whose gradients take about half of what it kept.
    return kept + max(logits, recomputed + layer / 2)


def _activations_per_token(
    sizes: JobSizes, settings: how.Strategy, device: str, has_wide_stream: bool
) -> tuple[float, float]:
    """Returns the bytes of activations that a token takes in all layers, and in the largest layer."""
    width = DTYPES[settings.precision].itemsize
    # On a CPU the activations are too small a part of the memory to be worth the trace.
    if not (traced := sizes.activations() if device == "cuda" else None):
        return sizes.activations_per_token * width, sizes.activations_per_token * width / sizes.layers
    # Under autocast, each projection keeps a cast of its input, and the norms keep theirs in fp32.
    casts = (3 * (has_wide_stream or sizes.parameters.quantized > 0) + 2 * has_wide_stream) * sizes.hidden * _HALF
    if width == _FP32:
        return traced.all_layers * _FP32 / _HALF, traced.largest_layer * _FP32 / _HALF
    return traced.all_layers + casts * sizes.layers, traced.largest_layer + casts


def _logits(sizes: JobSizes, tokens: float, width: int, device: str) -> float:
    logits = tokens * sizes.supervised_share * sizes.vocabulary
    if not sizes.chunks_logits:
        # The three tensors are the log-softmax, and the gradients before and after it.
        return logits * 3 * _FP32
    return min(CHUNK_LOGITS[device], logits) * (_FP32 if width == _FP32 else _FP32 + 2 * width)


def _rollout_models(sizes: JobSizes, settings: how.Strategy) -> float:
    """Returns the bytes of the policy's copy that generates and of the reference model. Both share what they can."""
    width, parameters = DTYPES[settings.precision].itemsize, sizes.parameters
    trainable_copies = (settings.type != "ddp" or width < _FP32) + sizes.needs.keeps_initial_model
    frozen = parameters.frozen * width + parameters.quantized * _NF4
    return parameters.trainable * width * trainable_copies + frozen * (settings.type != "ddp")


def _generation(sizes: JobSizes, settings: how.Strategy, ranks: Topology, count: int, longest: int) -> float:
    """Returns the bytes that generating takes, for `count` sequences over all ranks of up to `longest` tokens."""
    most = CACHED_PER_MICRO_BATCH_TOKEN * (settings.micro_batch_tokens or 0)
    sequences = max(1, min(math.ceil(count / ranks.count), most // longest))
    cache = sequences * longest * sizes.kv_cache_per_token * DTYPES[settings.precision].itemsize
    # Sampling a token makes a few copies of its logits.
    return cache + 4 * sequences * sizes.vocabulary * _FP32
