"""Fused layers, which write less to memory and save fewer activations than the ones they replace."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.nn.functional import linear, rms_norm, silu
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from finetune_worker.compat.copied_code import is_same_code
from finetune_worker.compat.rope import replace_apply_rotary_pos_emb
from finetune_worker.models import experts
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.models.towers import language_model

_ADAPTER = "default"
# The name of a kind of layer, the test for it, and its forward pass.
_Fusion = tuple[str, Callable[[Any], bool], Callable[..., Tensor]]


def fuse(model: torch.nn.Module, dtype: torch.dtype) -> Counter[str]:
    """Does what `fuse_layers` does, and fuses the rotary embedding of every model of this family in the process.

    It also fuses experts without an adapter, which a sampler leaves to transformers' way for a few tokens.
    """
    replace_apply_rotary_pos_emb(language_model(model), apply_rotary_pos_emb)
    return _fuse(model, dtype, [*_FUSIONS, ("stacks of experts", experts.is_stack, experts.forward)])


def fuse_layers(model: torch.nn.Module, dtype: torch.dtype) -> Counter[str]:
    """Replaces the layers that have a fused form, and counts them by kind. Matrix products run in `dtype`."""
    return _fuse(model, dtype, _FUSIONS)


def _fuse(model: torch.nn.Module, dtype: torch.dtype, fusions: Sequence[_Fusion]) -> Counter[str]:
    fused: Counter[str] = Counter()
    # Sharded engines gather each decoder layer whole, so inside one a weight can be read without calling its module.
    for module in torch.nn.ModuleList(decoder_layers(model)).modules():
        for name, matches, forward in fusions:
            if matches(module):
                module.forward = partial(forward, module, dtype)
                fused[name] += 1
    return fused


def _apply(function: Any, *arguments: Any) -> Any:
    """Goes around autograd where no gradient is taken, since the host's overhead bounds a step of decoding."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return function.apply(*arguments)
    return function.forward(FunctionCtx(), *arguments)


def _has_the_code_of(module: Any, original: Any) -> bool:
    return is_same_code(type(module).forward, original.forward)


def _is_plain_lora(module: Any) -> bool:
    if type(module) is not LoraLinear or module.lora_variant or _ADAPTER not in module.lora_A:
        return False
    base = module.base_layer
    is_frozen = not any(weight.requires_grad for weight in base.parameters())
    return type(base).forward is torch.nn.Linear.forward and is_frozen and module.lora_B[_ADAPTER].bias is None


def _lora(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    base, rows = layer.base_layer, inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    lora_a, lora_b = layer.lora_A[_ADAPTER].weight.to(dtype), layer.lora_B[_ADAPTER].weight.to(dtype)
    dropped = layer.lora_dropout[_ADAPTER](rows) if layer.training else rows
    outputs = _apply(
        _LoraLinear,
        rows,
        None if dropped is rows else dropped,
        base.weight,
        base.bias,
        lora_a,
        lora_b,
        layer.scaling[_ADAPTER],
    )
    return outputs.view(*inputs.shape[:-1], outputs.shape[1])


class _LoraLinear(torch.autograd.Function):
    """A LoRA layer that accumulates the adapter's product into the base layer's, in the forward and backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        lora_a: Tensor,
        lora_b: Tensor,
        scale: float,
    ) -> Tensor:
        adapter_inputs = inputs if dropped is None else dropped
        low_rank = adapter_inputs @ lora_a.T
        ctx.save_for_backward(adapter_inputs, weight, lora_a, lora_b, low_rank)
        ctx.scale, ctx.has_dropout = scale, dropped is not None
        return linear(inputs, weight, bias).addmm_(low_rank, lora_b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        adapter_inputs, weight, lora_a, lora_b, low_rank = ctx.saved_tensors
        grad_low_rank = _scaled_product(grad_output, lora_b, ctx.scale)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad_output @ weight
            if ctx.has_dropout:
                grad_dropped = grad_low_rank @ lora_a
            else:
                grad_inputs.addmm_(grad_low_rank, lora_a)
        if grad_output.is_cpu:
            # There this order is twice as fast, in spite of the copy.
            grad_b = _scaled_product(low_rank.T, grad_output, ctx.scale).T.contiguous()
        else:
            grad_b = _scaled_product(grad_output.T, low_rank, ctx.scale)
        return grad_inputs, grad_dropped, None, None, grad_low_rank.T @ adapter_inputs, grad_b, None


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """Takes one kernel, since the product itself applies the scale."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _is_swiglu(module: Any) -> bool:
    return _has_the_code_of(module, LlamaMLP) and type(module.act_fn) in (SiLUActivation, torch.nn.SiLU)


def _swiglu(layer: Any, _dtype: torch.dtype, inputs: Tensor) -> Tensor:
    return layer.down_proj(_apply(_SwiGlu, layer.gate_proj(inputs), layer.up_proj(inputs)))


class _SwiGlu(torch.autograd.Function):
    """Computes silu(gate) * up. The backward pass recomputes silu(gate), so that it need not be saved."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate = grad_output * up
        torch.ops.aten.silu_backward(grad_gate, gate, grad_input=grad_gate)
        return grad_gate, silu(gate).mul_(grad_output)


def _rms_norm(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    if inputs.is_cuda:
        # CUDA has a fused kernel, which sums in fp32. Autocast would cast its input and output to fp32 too.
        with torch.autocast("cuda", enabled=False):
            normalised = rms_norm(inputs, layer.weight.shape, layer.weight.to(inputs.dtype), layer.variance_epsilon)
        # From a residual stream in fp32, each projection that follows would make and keep a cast of its own.
        return normalised.to(dtype)
    return _apply(_RmsNorm, inputs, layer.weight, layer.variance_epsilon)


class _RmsNorm(torch.autograd.Function):
    """RMSNorm that saves only its input, where transformers' saves an fp32 copy and the normalised values too."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        inputs_fp32 = inputs.float()
        mean_square = torch.linalg.vector_norm(inputs_fp32, dim=-1, keepdim=True).square_().div_(len(weight))
        inverse_rms = mean_square.add_(epsilon).rsqrt_()
        ctx.save_for_backward(inputs, weight, inverse_rms)
        normalised = (inputs_fp32 * inverse_rms).to(inputs.dtype)
        return normalised.mul_(weight) if weight.dtype == normalised.dtype else weight * normalised

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        inputs, weight, inverse_rms = ctx.saved_tensors
        products = grad_output.float() * inputs
        grad_weight = inverse_rms.flatten() @ products.flatten(0, -2) if ctx.needs_input_grad[1] else None
        correction = (products @ weight.float())[..., None].mul_(inverse_rms.square() / -len(weight))
        grad_inputs = torch.mul(grad_output, weight.float(), out=products).addcmul_(inputs, correction)
        return grad_inputs.mul_(inverse_rms), grad_weight, None


def apply_rotary_pos_emb(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return _apply(_Rope, query, cos, sin), _apply(_Rope, key, cos, sin)


class _Rope(torch.autograd.Function):
    """Applies the rotary embedding without the copies that `rotate_half` makes."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(states, cos, sin.chunk(2, -1), sign=1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad_output, cos, sin.chunk(2, -1)[::-1], sign=-1), None, None


def _rotate(states: Tensor, cos: Tensor, sines: tuple[Tensor, ...], sign: int) -> Tensor:
    rotated = states * cos
    (first, second), (new_first, new_second) = states.chunk(2, -1), rotated.chunk(2, -1)
    new_first.addcmul_(second, sines[0], value=-sign)
    new_second.addcmul_(first, sines[1], value=sign)
    return rotated


_FUSIONS: tuple[_Fusion, ...] = (
    ("LoRA layers", _is_plain_lora, _lora),
    ("gates", _is_swiglu, _swiglu),
    ("adapters on experts", experts.is_adapter, experts.forward),
    ("norms", partial(_has_the_code_of, original=LlamaRMSNorm), _rms_norm),
)
