"""Estimates the peak memory that a rank uses on its device, in bytes."""

import math
from dataclasses import dataclass

from finetune_api import how
from finetune_worker.distributed.buckets import bucket_elements
from finetune_worker.distributed.mesh import Mesh
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.models.lm_head import CHUNK_LOGITS
from finetune_worker.planner import sampling
from finetune_worker.planner.sizes import NF4_BYTES, JobSizes, ParameterCounts

# The fixed overhead is the libraries on a CPU, and CUDA's context and NCCL's buffers on a GPU.
_RUNTIME = {"cpu": 520 * 2**20, "cuda": 1536 * 2**20}
_HALF, _FP32, _MOMENTS = 2, 4, 8
CHECKPOINT_BYTES_PER_WEIGHT = _FP32 + _MOMENTS


@dataclass(frozen=True)
class Topology:
    nodes: int
    per_node: int

    @property
    def count(self) -> int:
        return self.nodes * self.per_node

    def mesh(self, settings: how.Strategy) -> Mesh:
        return Mesh(self.count, self.nodes, settings.parallelism)


@dataclass(frozen=True)
class MemoryEstimate:
    # The weights, the gradients and the optimizer's state.
    state: int
    # The activations that a micro-batch saves for its backward pass, and its logits.
    micro_batch: int
    # The copy of the state in host memory, from which a checkpoint is written while training goes on.
    save_buffer: int
    device: str
    # The bytes that a rank on a GPU keeps in host memory: what `offload` moves there, copies for rollout pods, and
    # decoded media.
    offloaded: int = 0
    # The part of `state` that goes from a GPU to host memory for each of the sampler's turns.
    offloaded_for_sampler: int = 0
    # The part of `state` that only sampling needs.
    sampling: int = 0

    @property
    def host_memory(self) -> int:
        """The host memory that a rank on a GPU needs."""
        return self.save_buffer + self.offloaded + self.offloaded_for_sampler + _RUNTIME["cpu"]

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
    on_host = _host_copies_for_replicas(sizes, settings, ranks) + _swapped_reference(sizes, settings, ranks)
    if media := sizes.media:
        state += media.apart * DTYPES[settings.precision].itemsize
        tokens_in_step = sizes.batch_rows * sizes.mean_row / ranks.count
        on_host += media.decoded(largest_micro_batch(sizes, settings, ranks), tokens_in_step)
    state, offloaded = (state, offloaded + on_host) if device == "cuda" else (state + on_host, offloaded)
    state += sizes.scoring_parameters * DTYPES[settings.precision].itemsize
    for_sampling = sampling.held_throughout(sizes, settings, ranks.count)
    moved, freed = _cleared_for_sampler(sizes, settings, ranks) if device == "cuda" else (0, 0)
    micro_batch = max(micro_batch, sampling.held_in_a_turn(sizes, settings, ranks.count) - moved - freed)
    return MemoryEstimate(
        round(state + for_sampling),
        round(micro_batch),
        save_buffer,
        device,
        round(offloaded),
        round(moved),
        round(for_sampling),
    )


def whole_gradients(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> int:
    """Returns the extra bytes that fsdp needs to reduce its gradients once a step, and not after each micro-batch."""
    is_sharded = settings.type == "fsdp" and _sharding(settings, ranks).gradients > 1
    return _FP32 * sizes.parameters.trainable * is_sharded


def whole_layers(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> int:
    """Returns the extra bytes that fsdp needs to gather each layer once a step, and not twice in each micro-batch."""
    if settings.type != "fsdp" or settings.fsdp.sharding == "grad-op" or _sharding(settings, ranks).weights == 1:
        return 0
    width = DTYPES[settings.precision].itemsize
    return round(_compute_copy(sizes.parameters, width) - _compute_copy(sizes.outside_layers, width))


def largest_micro_batch(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> float:
    """Returns a rank's tokens of the largest micro-batch. A step may not have enough tokens to fill one."""
    rows = math.ceil(sizes.batch_rows / ranks.mesh(settings).data_size)
    least = sizes.longest_sequence * sizes.needs.together
    long_row = max(sizes.mean_row, min(least, sizes.mean_row * (1 + 1 / math.sqrt(rows))))
    return max(least, min(settings.micro_batch_tokens or 0, rows * long_row)) / settings.parallelism.context


def _sharding(settings: how.Strategy, ranks: Topology) -> _Sharding:
    """Returns how an engine shards its state. One that is not named here is taken to shard nothing."""
    mode, stage, is_half = settings.fsdp.sharding, settings.deepspeed.stage, settings.precision != "fp32"
    shards = ranks.count // ranks.mesh(settings).replicas(mode)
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


def _compute_copy(weights: ParameterCounts, width: int, with_trainable: bool = True) -> float:
    """Returns the bytes of these weights as the forward pass reads them."""
    return (weights.frozen + weights.trainable * with_trainable) * width + weights.quantized * NF4_BYTES


def _zero_buckets(sizes: JobSizes, settings: how.Strategy) -> int:
    """ZeRO reduces a bucket of gradients in fp32. At stage 2 the backward pass meanwhile fills a second one."""
    layer = sizes.largest_layer
    elements = bucket_elements(layer.trainable + layer.frozen)
    return elements * _FP32 * (2 if settings.deepspeed.stage == 2 else 1) * (settings.type == "deepspeed")


def _state(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> float:
    width, sharding, parameters = DTYPES[settings.precision].itemsize, _sharding(settings, ranks), sizes.parameters
    share = _expert_factor(sizes, settings)
    # Under autocast, each forward pass keeps a cast copy of the weights.
    copies_trainable = sharding.copies or (width < _FP32 and sharding.weights == 1)
    weights = _compute_copy(parameters, width, copies_trainable) * share / sharding.weights
    gradients = parameters.trainable * _FP32 * share / sharding.gradients
    optimizer = parameters.trainable * (_FP32 + _MOMENTS) / sharding.optimizer
    # Each micro-batch computes the head's and the embedding's whole gradients, before they are accumulated.
    transient: float = sizes.outside_layers.trainable * width * 2 + _zero_buckets(sizes, settings)
    if sharding.weights > 1 and settings.type != "megatron":
        stays_whole = settings.type == "fsdp" and settings.fsdp.sharding == "grad-op"
        # Beside the layer that runs and the next one, fsdp still has the buffer that the first was gathered in.
        layers = 3 if settings.type == "fsdp" else 2
        gathered = _compute_copy(sizes.outside_layers, width) + layers * _compute_copy(sizes.largest_layer, width)
        transient += _compute_copy(parameters, width) if stays_whole else gathered
        transient += (sizes.outside_layers.trainable + 2 * sizes.largest_layer.trainable) * _FP32
    if device == "cuda" and settings.offload != "none":
        return transient + (0 if settings.offload == "all" else weights + gradients)
    return weights + gradients + optimizer + transient


def _expert_factor(sizes: JobSizes, settings: how.Strategy) -> float:
    """Corrects a rank's share of the model: an expert rank has only some experts, and tensor ranks have the same."""
    parameters = sizes.parameters
    experts = sizes.experts / (parameters.trainable + parameters.frozen + parameters.quantized)
    return 1 - experts + experts * settings.parallelism.tensor / settings.parallelism.expert


def _cleared_for_sampler(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> tuple[float, float]:
    """Returns the bytes that move from a GPU to the host for a sampler's turn, and those of the freed gradients."""
    if not (sizes.samples_on_ranks and sizes.offloads_for_sampler) or sizes.max_staleness or settings.offload == "all":
        return 0, 0
    sharding, trainable = _sharding(settings, ranks), sizes.parameters.trainable
    shares_masters = settings.type == "ddp" and settings.precision == "fp32"
    per_weight = 0 if settings.offload == "optimizer" else _MOMENTS + _FP32 * (not shares_masters)
    gradients = trainable * _FP32 * _expert_factor(sizes, settings) / sharding.gradients
    return trainable * per_weight / sharding.optimizer, gradients


def _host_copies_for_replicas(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> float:
    """Returns the bytes of host memory that a rank needs because rollout pods do the sampling."""
    if not sizes.has_replicas:
        return 0
    parameters = sizes.parameters
    is_adapter = parameters.trainable < parameters.frozen + parameters.quantized
    published = (_FP32 if is_adapter else DTYPES[settings.precision].itemsize) / ranks.count
    return parameters.trainable * published


def _swapped_reference(sizes: JobSizes, settings: how.Strategy, ranks: Topology) -> float:
    """A reference model that scores through the engine has a rank's shards, and the policy's, in host memory."""
    swaps = sizes.swaps_reference or (sizes.has_replicas and sizes.needs.keeps_initial_model)
    return swaps * sizes.parameters.trainable * 2 * _FP32 / _sharding(settings, ranks).optimizer


def _micro_batch(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> float:
    language = _language_model(sizes, settings, ranks, device)
    if not sizes.media:
        return language
    tokens, width = largest_micro_batch(sizes, settings, ranks), DTYPES[settings.precision].itemsize
    checkpoints = settings.activation_checkpointing == "full"
    return sizes.media.peak(language, tokens, width, checkpoints, reuses_memory=device == "cuda")


def _language_model(sizes: JobSizes, settings: how.Strategy, ranks: Topology, device: str) -> float:
    width, tokens = DTYPES[settings.precision].itemsize, largest_micro_batch(sizes, settings, ranks)
    # Under autocast, the residual stream has the dtype of the embedding's master weights.
    has_wide_stream = settings.type == "ddp" and sizes.outside_layers.frozen == 0
    all_layers, one_layer = _activations_per_token(sizes, settings, device, has_wide_stream)
    if settings.parallelism.context > 1:
        # Attention's output is saved both before and after the ranks have exchanged it.
        all_layers, one_layer = all_layers + sizes.layers * sizes.hidden * width, one_layer + sizes.hidden * width
    merged_experts = sizes.experts * width * sizes.merges_experts
    kept, layer = tokens * all_layers + merged_experts, tokens * one_layer + merged_experts / sizes.layers
    recomputed = 0.0
    if settings.activation_checkpointing == "full":
        kept, recomputed = tokens * sizes.hidden * (_FP32 if has_wide_stream else width) * sizes.layers, layer
    elif settings.activation_checkpointing == "selective":
        wider_inputs = sizes.layers * sizes.hidden * (_FP32 - width) * has_wide_stream
        kept = tokens * (sizes.products_per_token * width + wider_inputs)
        recomputed = max(0, layer - kept / sizes.layers)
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
    traced = traced.at_length(sizes.longest_sequence)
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
