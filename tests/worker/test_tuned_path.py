"""The optimisations that make a step fast change no result. The parity tests check them over whole runs."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM
from transformers.models.qwen2 import modeling_qwen2

from finetune_worker.compat import cpu_matmul
from finetune_worker.compat.process_groups import collectives_begun
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from finetune_worker.models import fused_layers, lm_head
from finetune_worker.models.logit_transform import LogitTransform
from tests.support.cases import first_of_kind, in_matrix
from tests.support.engines import build, micro_batches_on_device, on_ranks, runs_on_ranks

ROWS = [[TokenSequence.of([row, *range(9)], [True] * 10)] for row in range(12)]


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_fused_layers_give_the_values_and_gradients_of_those_they_replace(tiny_model, monkeypatch, dropout):
    monkeypatch.setattr(modeling_qwen2, "apply_rotary_pos_emb", rotate := modeling_qwen2.apply_rotary_pos_emb)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model("qwen2"))
    inject_adapter_in_model(
        LoraConfig(target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False), plain
    )
    for name, weight in plain.named_parameters():
        weight.requires_grad_("lora_" in name or "norm" in name)
    fast, results = copy.deepcopy(plain), []
    for model in (plain, fast):
        if model is fast:
            assert fused_layers.fuse(fast, torch.float32) == {"LoRA layers": 14, "gates": 2, "norms": 4}
            assert modeling_qwen2.apply_rotary_pos_emb is not rotate
        torch.manual_seed(0)
        ids = torch.arange(24).view(2, 12)
        loss = model.train()(ids, labels=ids).loss
        results.append([loss, *torch.autograd.grad(loss, [w for w in model.parameters() if w.requires_grad])])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_the_rotary_embedding_is_fused_where_hub_kernels_wrap_it():
    """A worker imports transformers with the package `kernels` visible. The tests hide it, so this needs a process."""
    script = """if True:
        import torch
        from finetune_worker.models import fused_layers
        from transformers.models.qwen2 import modeling_qwen2 as family

        assert isinstance(family.apply_rotary_pos_emb, torch.nn.Module)
        with torch.device("meta"):
            fused_layers.fuse(family.Qwen2ForCausalLM(family.Qwen2Config(num_hidden_layers=1)), torch.float32)
        print(family.apply_rotary_pos_emb.__module__)
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == fused_layers.__name__


@pytest.mark.matrix
@runs_on_ranks(model=("qwen2", {}), strategy={"type": "fsdp"})
def test_the_rotary_embedding_is_fused_under_fsdp_which_changes_the_models_class(spec, group):
    build(spec, group)
    assert modeling_qwen2.apply_rotary_pos_emb.__module__ == fused_layers.__name__


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="Only a build with MKL is overridden.")
@pytest.mark.parametrize("block", [4096, 150])
def test_products_by_onednn_are_those_of_torch_whatever_the_layout(monkeypatch, block):
    monkeypatch.setattr(cpu_matmul, "_BLOCK", block)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    torch.manual_seed(0)
    left, right, start = torch.randn(300, 520), torch.randn(520, 520), torch.randn(300, 260)

    def products():
        for one in (left[:, :260].contiguous(), left[:, :260], left[:, ::2], left[:, :260].T.contiguous().T):
            for other in (right[:260, :260].contiguous(), right[:260, :260].contiguous().T, right[260:, :260]):
                yield one @ other
                yield torch.mm(one, other, out=torch.full_like(start, torch.nan))
                yield torch.addmm(start[0], one, other, beta=2, alpha=3)
                yield start.clone().addmm_(one, other, beta=0.5, alpha=2)
                yield torch.full_like(start, torch.nan).addmm_(one, other, beta=0)
        yield left.double() @ right.double()
        weights = [whole.clone().requires_grad_() for whole in (left, right, right[0])]
        yield from torch.autograd.grad(torch.nn.functional.linear(*weights), weights, left)

    expected, library = list(products()), cpu_matmul.override_kernels()
    try:
        with torch.profiler.profile(acc_events=True) as profile:
            found = list(products())
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            left @ left
    finally:
        library._destroy()
    torch.testing.assert_close(found, expected, atol=5e-4, rtol=1e-5)
    assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) >= 63


# What models do to their logits after the output layer.
TRANSFORMS = {
    "none": lambda logits: logits,
    "scaled": lambda logits: logits / 3,
    "capped": lambda logits: (logits / 0.7).tanh() * 0.7,
    "both": lambda logits: (logits * 5 / 30).tanh() * 30,
}


def fitted(transform):
    given = LogitTransform.probe_logits(torch.empty(2, 31))
    return LogitTransform.fit(given, transform(given))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("trains", [True, False])
def test_the_fused_head_gives_the_gradients_of_all_logits_at_once(monkeypatch, trains, transform):
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, "cpu", 100)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 31).requires_grad_(trains), torch.randn(10, 8, requires_grad=True)
    targets, weights = torch.randint(31, (10,)), torch.full((10,), 0.3) if trains else torch.randn(10)
    whole = lm_head.token_logprobs(transform(layer(hidden)), targets)
    results = [
        (log_probs, *torch.autograd.grad(log_probs @ weights, [hidden, *(layer.parameters() if trains else ())]))
        for log_probs in (whole, lm_head.fused_logprobs(hidden, layer, targets, torch.float32, fitted(transform)))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "transform",
    [lambda x: x + 1e-3, lambda x: x.clamp(-30, 30), lambda x: x[:, :-1], lambda x: x.log_softmax(-1), torch.neg],
    ids=["bias", "clamp", "cut", "log-softmax", "negated"],
)
def test_anything_else_that_a_model_does_to_its_logits_is_not_taken_for_a_scale_or_a_cap(transform):
    assert fitted(transform) is None


class _HostSyncs(TorchDispatchMode):
    """Counts the operations for which the host has to wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.count += operation.__name__.split(".")[0] in ("_local_scalar_dense", "nonzero", "is_nonzero", "equal")
        return operation(*arguments, **options or {})


def cost_of_steps(spec, group):
    """Counts the host's waits and the collectives in a step of one micro-batch, and in a step of six."""
    strategy, costs = build(spec, group, tokens=10, keeps_whole_gradients=True), []
    for rows in (ROWS[:2], ROWS[:2], ROWS):
        batches, before = micro_batches_on_device(strategy, rows), collectives_begun()
        with _HostSyncs() as syncs:
            strategy.accumulate(batches, loss_function(rows))
        strategy.update(0.01, 1.0)
        costs.append((syncs.count, collectives_begun() - before))
    return costs[1:]


@pytest.mark.parametrize(
    "strategy",
    [
        first_of_kind({"type": "ddp"}, id="ddp"),
        in_matrix({"type": "fsdp", "fsdp": {"sharding": "none"}}, id="fsdp"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 1}}, id="zero-1"),
        in_matrix({"type": "megatron"}, id="megatron"),
    ],
)
def test_a_further_micro_batch_neither_waits_for_the_device_nor_reduces_gradients(make_trial, strategy):
    (one, six), _ = on_ranks(make_trial(lora={}, strategy=strategy), 2, cost_of_steps)
    assert one == six


def gradient_addresses(spec, group):
    """Returns the addresses of the gradients in each micro-batch of the first two steps."""
    strategy, addresses = build(spec, group, tokens=10), []

    def loss_of(log_probs, batch):
        weights = strategy.whole_weights().values()
        addresses.append([None if weight.grad is None else weight.grad.data_ptr() for weight in weights])
        return loss_function(ROWS)(log_probs, batch)

    for _ in range(2):
        strategy.accumulate(micro_batches_on_device(strategy, ROWS), loss_of)
        strategy.update(0.01, 1.0)
    return addresses


def test_ddp_holds_its_gradients_once_in_the_first_step_too(make_trial):
    ((*earlier, last),) = on_ranks(make_trial(strategy={"type": "ddp"}), 1, gradient_addresses)
    assert len(earlier) > 2
    assert None not in last
    assert all(addresses == last for addresses in earlier)
