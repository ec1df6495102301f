"""Selective activation checkpointing saves memory, runs no large product twice, and changes no result."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from finetune_worker.models.selective import SelectiveCheckpoints, product
from tests.support.activation_bytes import activation_bytes
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.engines import accumulate_some_rows, build, on_ranks
from tests.support.models import DELTA_NET, EXPERTS, SPECIAL_PATHS, WHOLE_BLOCKS
from tests.support.reference import assert_parity
from tests.support.trial import TWO

pytestmark = pytest.mark.preload(*ENGINE_MODULES)

LORA = {"rank": 2, "alpha": 6, "dropout": 0.2}
# Llama 3's proportions, in enough layers that they outweigh the logits.
DEEP = {"hidden_size": 64, "head_dim": 8, "num_attention_heads": 8, "intermediate_size": 224, "num_hidden_layers": 16}


@pytest.mark.parametrize(
    ("ending", "calls"),
    [
        (lambda result: result + 1, [2, 2]),
        # The first backward pass finds out that the last result is needed.
        (torch.sin, [3, 2]),
        (lambda result: result.mul_(2).sin(), [3, 3]),
    ],
    ids=["added", "saved", "changed-in-place"],
)
def test_a_product_runs_again_only_if_its_result_was_dropped_or_changed(ending, calls):
    weight, called = torch.nn.Parameter(torch.eye(4) + 0.1), []

    def project(inputs):
        called.append(inputs)
        return inputs @ weight + torch.nn.functional.dropout(inputs) @ weight.T

    def layer(inputs):
        return ending(product(project, torch.nn.functional.dropout(product(project, inputs.cos()))))

    def gradients(run):
        torch.manual_seed(0)
        called.clear()
        inputs = torch.randn(8, 4, requires_grad=True)
        return [each.tolist() for each in torch.autograd.grad(run(inputs).sum(), [inputs, weight])]

    expected, contexts = gradients(layer), SelectiveCheckpoints()
    for count in calls:
        assert gradients(lambda inputs: checkpoint(layer, inputs, use_reentrant=False, context_fn=contexts)) == expected
        assert len(called) == count


def megatron(**degrees):
    return {"type": "megatron", "parallelism": degrees}


LLAMA, MOE = ("llama", {}), ("qwen3_moe", EXPERTS)
ZERO_3 = {"type": "deepspeed", "deepspeed": {"stage": 3}}
CASES = [
    first_of_kind(LLAMA, {"type": "fsdp"}, {"lora": LORA}, id="fsdp-lora"),
    in_matrix(LLAMA, {"type": "ddp", "precision": "bf16"}, {}, id="ddp-autocast"),
    in_matrix(LLAMA, {"type": "fsdp", "precision": "fp16"}, {}, id="fsdp-fp16"),
    in_matrix(LLAMA, {"type": "deepspeed"}, {}, id="zero-2"),
    in_matrix(LLAMA, ZERO_3, {}, id="zero-3"),
    in_matrix(MOE, ZERO_3, {"lora": LORA | {"dropout": 0}}, id="zero-3-experts-lora"),
    in_matrix(LLAMA, {"type": "megatron-fsdp"}, {}, id="megatron-fsdp"),
    in_matrix(LLAMA, megatron(tensor=2), {"lora": LORA}, id="megatron-tensor-lora"),
    in_matrix(("qwen2", {}), megatron(pipeline=2), {}, id="megatron-pipeline"),
    in_matrix(MOE, megatron(expert=2), {}, id="megatron-experts"),
    in_matrix(MOE, {"type": "ddp"}, {}, id="experts"),
    in_matrix(("llama", {"attention_dropout": 0.2}), {"type": "ddp"}, {"lora": LORA}, id="attention-dropout"),
    in_matrix(("llama", WHOLE_BLOCKS), {"type": "fsdp"}, {"lora": LORA, "model": {"quantization": "nf4"}}, id="qlora"),
    in_matrix(("gpt2", {}), {"type": "ddp"}, {}, id="gpt2"),
    in_matrix(("qwen3_5_text", DELTA_NET), {"type": "fsdp"}, {}, id="linear-attention"),
    *(in_matrix(model[:2], {"type": "fsdp"}, {}, id=name) for name, model in SPECIAL_PATHS.items()),
]


def assert_as_without_checkpointing(make):
    trials = [make(activationCheckpointing=kind) for kind in ("selective", "none")]
    for trial in trials:
        trial.finish(TWO)
    assert "selective activation checkpointing" in trials[0].log
    # Under autocast, the casts of an input that several projections share add their gradients in another order.
    assert_parity(trials[0].curve, trials[1].curve)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "strategy", "spec"), CASES)
def test_it_trains_as_without_checkpointing(make_trial, tiny_model, model, strategy, spec):
    base, strategy = tiny_model(model[0], **model[1]), {**strategy, "microBatchTokens": 150}
    assert_as_without_checkpointing(
        lambda **kind: make_trial(base, strategy=strategy | kind, training={"maxSteps": 3}, **spec)
    )


@pytest.mark.matrix
def test_pictures_with_an_encoder_that_trains(make_media_trial):
    assert_as_without_checkpointing(lambda **kind: make_media_trial(model={"freeze": []}, strategy=kind))


def bytes_and_flops(spec, group):
    def measure(kind):
        own = spec.model_copy(update={"strategy": spec.strategy.model_copy(update={"activation_checkpointing": kind})})
        strategy = build(own, group)
        # A first backward pass shows whether a layer's last product is needed.
        accumulate_some_rows(strategy)
        with FlopCounterMode(display=False) as counter:
            accumulate_some_rows(strategy)
        return activation_bytes(own, group, 256).peak, counter.get_total_flops()

    return [selective / plain for selective, plain in zip(measure("selective"), measure("none"), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "precision", "lora"),
    [
        first_of_kind("llama", "fp32", {"rank": 2}, id="llama-lora"),
        in_matrix("llama", "fp32", None, id="llama"),
        in_matrix("llama", "bf16", None, id="llama-autocast"),
        in_matrix("qwen3", "bf16", {"rank": 2}, id="qwen3-lora"),
        in_matrix("gemma3_text", "fp32", {"rank": 2}, id="gemma3-lora"),
    ],
)
def test_it_saves_a_third_of_the_activations_for_few_more_products(make_trial, tiny_model, family, precision, lora):
    trial = make_trial(tiny_model(family, **DEEP), lora=lora, strategy={"precision": precision})
    ((memory, flops),) = on_ranks(trial, 1, bytes_and_flops)
    print(f"{family}: {memory:.3f} of the activations, for {flops:.3f} of the FLOPs")
    assert memory <= 2 / 3
    assert flops <= 1.05
