"""Translates a transformers configuration and a job's settings into Megatron's TransformerConfig."""

from typing import Any

from megatron.core.transformer import TransformerConfig
from torch.nn.functional import silu
from transformers.activations import ACT2FN

from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.megatron.families import Architecture, Experts
from finetune_worker.strategies.megatron.limits import head_size


def transformer_config(setup: Setup, architecture: Architecture, meta_model: Any) -> TransformerConfig:
    config, degrees = meta_model.config, setup.spec.strategy.parallelism
    # transformers' rotary embedding multiplies both the queries and the keys by this factor.
    rotary_scale = meta_model.model.rotary_emb.attention_scaling
    recompute = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    is_swiglu = config.hidden_act in ("silu", "swish")
    return TransformerConfig(
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=head_size(config),
        softmax_scale=rotary_scale**2 * head_size(config) ** -0.5,
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=architecture.query_key_norm,
        gated_linear_unit=True,
        activation_func=silu if is_swiglu else ACT2FN[config.hidden_act],
        # In spite of its name, this option only makes the MLP use the activation module that `layers` names.
        use_te_activation_func=is_swiglu,
        # Megatron has one switch for all biases. `weight_mapping` removes those that the model lacks.
        add_bias_linear=True,
        hidden_dropout=0.0,
        attention_dropout=config.attention_dropout or 0.0,
        params_dtype=setup.dtype,
        pipeline_dtype=setup.dtype,
        perform_initialization=False,
        tensor_model_parallel_size=degrees.tensor,
        sequence_parallel=degrees.tensor > 1,
        pipeline_model_parallel_size=degrees.pipeline,
        pipeline_model_parallel_layout=_pipeline_layout(config.num_hidden_layers, degrees.pipeline),
        expert_model_parallel_size=degrees.expert,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        # The other dispatchers do not allow variable lengths, even in a model with no experts.
        moe_token_dispatcher_type="alltoall",
        # This option makes Megatron sum the losses of the micro-batches and the ranks instead of averaging them.
        calculate_per_token_loss=True,
        **(_moe_options(architecture.experts) if architecture.experts else {}),
        **(recompute if setup.spec.strategy.activation_checkpointing == "full" else {}),
    )


def windows_of(meta_model: Any) -> list[int | None]:
    """Returns each layer's sliding window.

    Qwen's layers hold theirs, and Mistral's read the configuration's. Llama ignores one, which its class does not name.
    """
    config = meta_model.config
    declared = config.sliding_window if hasattr(type(config), "sliding_window") else None
    return [getattr(layer.self_attn, "sliding_window", declared) for layer in meta_model.model.layers]


def _pipeline_layout(layers: int, count: int) -> list[list[str]]:
    """Assigns layers to pipeline stages. Early stages get any extra ones, since the last also computes the logits."""
    layout = [["decoder"] * (layers // count + (pipeline_stage < layers % count)) for pipeline_stage in range(count)]
    layout[0].insert(0, "embedding")
    layout[-1].append("loss")
    return layout


def _moe_options(experts: Experts) -> dict[str, Any]:
    return {
        "num_moe_experts": experts.count,
        "moe_ffn_hidden_size": experts.width,
        "moe_router_topk": experts.per_token,
        "moe_router_pre_softmax": not experts.normalised,
        "moe_router_load_balancing_type": "none",
        "moe_router_dtype": "fp32",
    }
