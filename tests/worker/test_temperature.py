"""Every engine, and every path through the LM head, divides the logits by the temperature as the samplers do."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from finetune_worker.models import lm_head
from finetune_worker.rollout.policy_copy import PolicyCopy
from tests.simulated_cuda.strategies import DDP, fsdp, megatron, megatron_fsdp, zero
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.engines import build, micro_batches_on_device, on_ranks
from tests.support.models import save_adapter
from tests.worker.test_tuned_path import TRANSFORMS, fitted

TEMPERATURE = 0.3
IDS = [[(7 * row + 13 * place**2) % 250 for place in range(6 + row)] for row in range(4)]
LLAMA = ("llama", {})
CAPPED = ("gemma2", {"final_logit_softcapping": 0.5})
SCALED = ("granite", {"logits_scaling": 4.0})
BIASED = ("phi", {"tie_word_embeddings": False})
UNTIED = ("llama", {"tie_word_embeddings": False})


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_fused_head_divides_after_the_models_own_scale_or_cap(monkeypatch, transform):
    monkeypatch.setitem(lm_head.CHUNK_LOGITS, "cpu", 100)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 31), torch.randn(10, 8, requires_grad=True)
    targets = torch.randint(31, (10,))
    plain = (transform(layer(hidden)) / TEMPERATURE).log_softmax(1)[range(10), targets]
    fused = lm_head.fused_logprobs(hidden, layer, targets, torch.float32, fitted(transform), TEMPERATURE)
    torch.testing.assert_close(
        *((each, *torch.autograd.grad(each.mean(), [hidden, *layer.parameters()])) for each in (plain, fused))
    )


def test_half_precision_logits_are_divided_in_fp32_and_left_alone_at_one():
    logits = torch.tensor([100.0, 101.0], dtype=torch.float16)
    assert lm_head.at_temperature(logits, 0.001).tolist() == pytest.approx([100_000, 101_000])
    assert lm_head.at_temperature(logits, 1.0) is logits


def plain_loss_and_norm(model):
    targets = sum(len(ids) - 1 for ids in IDS)
    log_probs = [
        (model(torch.tensor([ids])).logits[0, :-1] / TEMPERATURE).log_softmax(1)[range(len(ids) - 1), ids[1:]]
        for ids in IDS
    ]
    (loss := -torch.cat(log_probs).sum() / targets).backward()
    norm = torch.stack([weight.grad.norm() for weight in model.parameters() if weight.requires_grad]).norm()
    return loss.item(), norm.item()


def score_in_each_way(spec, group, weighs_targets_equally):
    """Returns this rank's share of the loss from the reference model, a measure and a step, and the gradient's norm."""
    rows = [[TokenSequence.of(ids, [place > 0 for place in range(len(ids))])] for ids in IDS]
    strategy = build(spec, group, tokens=16, temperature=TEMPERATURE, weighs_targets_equally=weighs_targets_equally)
    batches, loss_of = micro_batches_on_device(strategy, rows), loss_function(rows)
    reference = PolicyCopy(strategy).initial_log_prob_model()
    # Ranks that divide one model between them have the same micro-batches.
    of_reference = sum(loss_of(reference(batch), batch) for batch in batches) * strategy.data_size / group.size
    measured = strategy.measure(batches, lambda log_probs, _, batch: loss_of(log_probs, batch))
    trained = strategy.accumulate(batches, loss_of)
    return [of_reference.item(), measured.item(), trained.item()], strategy.update(0.0, 1.0)


@pytest.mark.gpu
@pytest.mark.preload(*ENGINE_MODULES)
@pytest.mark.parametrize(
    ("model", "adapted", "fuses", "strategy", "ranks"),
    [
        first_of_kind(CAPPED, None, True, DDP, 1, id="ddp-fused-capped"),
        first_of_kind(LLAMA, None, False, megatron(tensor=2), 2, id="megatron-tensor"),
        in_matrix(UNTIED, ["q_proj", "lm_head"], False, DDP, 1, id="ddp-adapter-on-the-head"),
        in_matrix(BIASED, None, True, DDP, 1, id="ddp-fused-bias"),
        in_matrix(CAPPED, None, False, fsdp(), 2, id="fsdp-chunked-capped"),
        in_matrix(SCALED, ["q_proj"], False, zero(3), 2, id="zero-3-fused-scaled"),
        in_matrix(BIASED, None, False, zero(2), 2, id="zero-2-chunked-bias"),
        in_matrix(SCALED, None, False, megatron_fsdp(), 2, id="megatron-fsdp-chunked-scaled"),
        in_matrix(LLAMA, ["q_proj"], False, megatron(pipeline=2), 2, id="megatron-pipeline"),
    ],
)
def test_an_engine_scores_and_trains_at_the_temperature(
    make_trial, tiny_model, tmp_path, model, adapted, fuses, strategy, ranks
):
    base = tiny_model(model[0], **model[1])
    plain, settings = AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager"), {}
    if adapted:
        adapter = save_adapter(tmp_path / "adapter", base, target_modules=adapted)
        plain = PeftModel.from_pretrained(plain, adapter, is_trainable=True)
        settings = {"model": {"adapter": {"path": str(adapter)}}}
    loss, norm = plain_loss_and_norm(plain)

    trial = make_trial(base, strategy=strategy)
    losses, norms = zip(*on_ranks(trial, ranks, score_in_each_way, fuses, **settings), strict=True)
    assert [sum(shares) for shares in zip(*losses, strict=True)] == pytest.approx([loss] * 3, rel=1e-5)
    assert list(norms) == pytest.approx([norm] * ranks, rel=1e-4)
