"""Our forward pass for stacks of experts agrees with transformers' loop and PEFT's merging, and copies no expert."""

import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.muse_spark.modeling_muse_spark import MuseSparkExperts
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from finetune_worker.models import experts, fused_layers
from finetune_worker.models.grouped_products import grouped_linear
from tests.support.engines import runs_on_ranks
from tests.support.models import EXPERTS

STACKS = {
    "plain": (Qwen3MoeExperts, "qwen3_moe"),
    "transposed-with-biases": (GptOssExperts, "gpt_oss"),
    "without-a-gate": (NemotronHExperts, "nemotron_h"),
    "with-a-norm": (MuseSparkExperts, "muse_spark"),
}


def random_stack(kind, width):
    stack_class, family = STACKS[kind]
    config = AutoConfig.for_model(family).get_text_config()
    vars(config).update(dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 5))
    vars(config).update(dict.fromkeys(("intermediate_size", "moe_intermediate_size"), width))
    vars(config).update(hidden_size=16, moe_hidden_size=16)
    config._experts_implementation = "eager"
    torch.manual_seed(0)
    stack = stack_class(config)
    for weight in stack.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return stack


@pytest.mark.parametrize(("width", "rank"), [(24, 0), (24, 8), (24, 3), (5, 3)])
@pytest.mark.parametrize("kind", STACKS)
def test_values_and_gradients_are_those_of_transformers_and_peft(kind, width, rank):
    holder = torch.nn.ModuleDict({"experts": random_stack(kind, width)})
    if rank:
        names = [name for name, weight in holder.named_parameters() if weight.ndim == 3]
        settings = LoraConfig(r=rank, lora_alpha=5, target_modules=[], target_parameters=names, init_lora_weights=False)
        inject_adapter_in_model(settings, holder)
    module = holder["experts"]
    assert (experts.is_adapter(module), experts.is_stack(module)) == (bool(rank), not rank)
    # No token goes to the first expert.
    hidden, scores = torch.randn(11, 16, requires_grad=True), torch.rand(11, 5) * torch.arange(5).sign()
    routing_weights, chosen = scores.requires_grad_().topk(2)
    inputs = [hidden, routing_weights, *(weight for weight in module.parameters() if weight.requires_grad)]
    outputs = (
        module(hidden, chosen, routing_weights),
        experts.forward(module, torch.float32, hidden, chosen, routing_weights),
    )
    grad_output = torch.randn(11, 16)
    theirs, ours = ([output, *torch.autograd.grad(output, inputs, grad_output)] for output in outputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


class _NewShapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        result = operator(*arguments, **options or {})
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.shapes.add(result.shape)
        return result


@pytest.mark.parametrize("fuse", [fused_layers.fuse, fused_layers.fuse_layers], ids=["training", "sampling"])
def test_an_adapter_makes_no_copy_of_the_experts(tiny_model, monkeypatch, fuse):
    monkeypatch.setattr(fused_layers, "replace_apply_rotary_pos_emb", lambda *_: None)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model("qwen3_moe", **EXPERTS))
    stacks = {weight.shape for weight in plain.parameters() if weight.ndim == 3}
    targets = {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}
    inject_adapter_in_model(LoraConfig(r=2, init_lora_weights=False, **targets), plain)
    fused = copy.deepcopy(plain)
    assert fuse(fused, torch.float32)["adapters on experts"] == 4

    def loss_and_copies(model):
        ids = torch.arange(24).view(2, 12)
        with _NewShapes() as new:
            (loss := model(ids, labels=ids).loss).backward()
        return loss.item(), new.shapes & stacks

    (expected, pefts), (loss, ours) = loss_and_copies(plain), loss_and_copies(fused)
    assert (pefts, ours, loss) == (stacks, set(), pytest.approx(expected))


def test_an_adapter_on_a_bias_is_left_to_peft():
    holder = torch.nn.ModuleDict({"experts": random_stack("transposed-with-biases", 24)})
    inject_adapter_in_model(LoraConfig(target_modules=[], target_parameters=["down_proj", "down_proj_bias"]), holder)
    assert not experts.is_adapter(holder["experts"])


@pytest.mark.matrix
@pytest.mark.simulated_cuda
@runs_on_ranks(simulated_cuda=True)
def test_cuda_takes_weights_from_anywhere_in_a_flat_buffer(spec, group):
    flat, rows = (torch.ones(size, dtype=torch.bfloat16, device=group.device) for size in (3 + 2 * 8 * 8, (5, 8)))
    ends = torch.tensor([2, 5], dtype=torch.int32, device=group.device)
    assert grouped_linear(rows, flat[3:].view(2, 8, 8), ends).tolist() == [[8] * 8] * 5
