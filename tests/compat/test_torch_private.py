"""torch still has the private names that the worker uses, and they still do what the worker relies on."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from finetune_worker.compat import torch_private

FLASH_ARGUMENTS = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]


def test_the_foreach_operations_equal_a_loop():
    tensors, targets = [torch.tensor([3.0, 4.0]), torch.tensor([[2.0]])], [torch.zeros(2), torch.zeros(1, 1).half()]
    assert [norm.item() for norm in torch_private.foreach_norm(tensors)] == [5, 2]
    torch_private.foreach_mul_(tensors, 0.5)
    torch_private.foreach_copy_(targets, tensors)
    assert [target.tolist() for target in targets] == [[1.5, 2], [[1]]]
    torch_private.foreach_zero_(targets)
    assert not any(target.any() for target in targets)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_view_of_a_view_leads_to_the_tensor_that_owns_the_memory(device):
    tensor = torch.empty(4, 6, device=device)
    assert torch_private.base_of(tensor[1:].T) is tensor
    assert torch_private.base_of(tensor) is tensor


def test_fake_tensors_take_no_memory_and_mix_with_real_ones():
    real = torch.ones(3, 2)
    with torch_private.fake_tensor_mode():
        product = torch.empty(2**50, 3) @ real
    assert (product.shape, product.device.type) == ((2**50, 2), "cpu")


@pytest.mark.parametrize(
    ("operator", "positional"),
    [
        ("_flash_attention_forward", ["query", "key", "value", *FLASH_ARGUMENTS, "return_debug_mask"]),
        (
            "_flash_attention_backward",
            ["grad_out", "query", "key", "value", "out", "logsumexp", *FLASH_ARGUMENTS, "rng_state", "unused"],
        ),
    ],
)
def test_the_flash_kernels_take_their_arguments_in_the_order_that_the_worker_gives_them(operator, positional):
    arguments = getattr(torch.ops.aten, operator).default._schema.arguments
    assert [argument.name for argument in arguments if not argument.kwarg_only] == positional
    assert {"scale", "window_size_left", "window_size_right"} <= {argument.name for argument in arguments}


def meta_attention_inputs():
    """The flash kernels have no CPU form, but on the meta device they give their results' shapes."""
    states = [torch.empty(10, 4, 8, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
    starts = torch.empty(3, dtype=torch.int32, device="meta")
    return states, (starts, starts, 6, 6)


@torch.no_grad()
def test_the_flash_kernels_give_a_log_sum_exp_by_head_and_token_and_take_it_back():
    states, bounds = meta_attention_inputs()
    output, lse, random_state = torch_private.flash_attention_forward(states, bounds, None, 3)
    assert (output.shape, lse.shape) == ((10, 4, 8), (4, 10))
    gradients = torch_private.flash_attention_backward(output, states, output, lse, random_state, bounds, None, 3)
    assert [gradient.shape for gradient in gradients] == [(10, 4, 8)] * 3


def test_the_public_varlen_attention_still_has_no_attention_sinks():
    """Once it has them, the worker can do without the private flash kernels."""
    assert not [name for name in inspect.signature(varlen_attn).parameters if "sink" in name or "s_aux" in name]


@pytest.mark.slow
def test_the_first_optimizer_still_imports_the_compiler_that_the_worker_preloads():
    script = """if True:
        import sys, torch
        print("torch._dynamo" in sys.modules)
        torch.optim.AdamW([torch.zeros(1)])
        print("torch._dynamo" in sys.modules)
        import finetune_worker.compat.eager_dynamo
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "True"]
