"""Every family of causal model gives a packed step the loss of its samples run alone, or is refused with a reason."""

import copy
import io
import json
import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from finetune_api.how import Strategy
from finetune_worker.common.errors import JobError
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.cases import in_matrix
from tests.support.engines import build, micro_batches_on_device, on_ranks
from tests.support.models import DELTA_NET, EXPERTS, VOCABULARY, byte_tokenizer
from tests.support.reference import assert_parity, logits, own_attention, plain_run

pytestmark = [pytest.mark.gpu, pytest.mark.preload("finetune_worker.strategies.deepspeed")]

# The long samples exceed WINDOW, and DYNAMIC's original length.
SAMPLES = [np.random.default_rng(length).integers(2, 256, length).tolist() for length in (40, 29, 9)]
PROMPT = 3

ALL_HEADS = {"num_key_value_heads": None, "head_dim": None}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
WINDOW = {"sliding_window": 12}
MAMBA_HEADS = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
DEEPSEEK = {**LATENT, "num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
DEEPSEEK |= {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
DYNAMIC = {
    "max_position_embeddings": 16,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 50.0, "factor": 4.0},
}

LONGROPE = {
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 50.0,
        "original_max_position_embeddings": 30,
        "short_factor": [1.0] * 4,
        "long_factor": [5.0] * 4,
    },
    "original_max_position_embeddings": 30,
}
LLAMA_4 = {**LOCAL_EXPERTS, "intermediate_size_mlp": 48, "attention_chunk_size": 12, "no_rope_layers": [1, 0]}

PACKED, RECURRENT, OWN_ATTENTION = None, "recurrent or convolutional", "attention cannot be replaced"
SCALED_ROPE = "rotary embedding depends on the sequence's length"

# Each family's settings, and why the log should say that its sequences are not packed.
FAMILIES = {
    "llama": (DYNAMIC, SCALED_ROPE),
    "phi3": (LONGROPE, SCALED_ROPE),
    "qwen3": (DYNAMIC | {"max_position_embeddings": 256}, PACKED),
    "qwen2": ({**WINDOW, "use_sliding_window": True, "max_window_layers": 1}, PACKED),
    "phi": ({"head_dim": None}, PACKED),
    "gpt2": ({**ALL_HEADS, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}, PACKED),
    "gpt_neox": (ALL_HEADS, PACKED),
    "opt": ({"ffn_dim": 48, "dropout": 0.0}, PACKED),
    "mistral": (WINDOW, PACKED),
    "gemma3_text": ({**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}, PACKED),
    "gemma2": ({**WINDOW, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.1}, PACKED),
    "cohere": ({"logit_scale": 0.3}, PACKED),
    "granite": ({"logits_scaling": 4.0}, PACKED),
    "mixtral": (LOCAL_EXPERTS, PACKED),
    "qwen3_moe": (EXPERTS, PACKED),
    "deepseek_v3": (DEEPSEEK, PACKED),
    "gpt_oss": (LOCAL_EXPERTS | WINDOW, PACKED),
    "llama4_text": (LLAMA_4 | {"floor_scale": 8}, "attention_chunk_size of 12"),
    "bloom": ({"head_dim": None}, OWN_ATTENTION),
    "falcon": ({**ALL_HEADS, "alibi": True}, OWN_ATTENTION),
    "rwkv": ({}, OWN_ATTENTION),
    "mamba": ({"state_size": 4}, RECURRENT),
    "bamba": ({**MAMBA_HEADS, "attn_layer_indices": [1]}, RECURRENT),
    "lfm2": ({"layer_types": ["conv", "full_attention"]}, RECURRENT),
    "qwen3_5_text": (DELTA_NET, RECURRENT),
    "minimax": ({**LOCAL_EXPERTS, "block_size": 8}, "packed sequences affect each other"),
}
# A sample that rescales the rotary embedding runs alone. In all other families the samples share one micro-batch.
MICRO_BATCHES = {"llama": 3, "phi3": 2}
TEXT = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": {"text_config": TEXT | WINDOW, "vision_config": SIGLIP},
    "qwen3_5": {
        "text_config": TEXT | DELTA_NET,
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 32,
        },
    },
}


@torch.no_grad()
def own_loss(folder):
    total, loaded = 0.0, AutoModelForCausalLM.from_pretrained(folder, **own_attention(folder))
    for sample in SAMPLES:
        # The model is copied, since a dynamic rotary embedding remembers earlier samples.
        model, ids = copy.deepcopy(loaded), torch.tensor(sample)
        scores = model(input_ids=ids[None], use_cache=False).logits[0, PROMPT - 1 : -1]
        total += torch.nn.functional.cross_entropy(scores, ids[PROMPT:], reduction="sum").item()
    return total / sum(len(sample) - PROMPT for sample in SAMPLES)


def first_steps(spec, group, folders):
    """Returns each model's first loss, its log and its number of micro-batches, or else None and its refusal."""
    rows = [[TokenSequence.of(sample, [place >= PROMPT for place in range(len(sample))])] for sample in SAMPLES]
    results = {}
    for name, folder in folders.items():
        logging.getLogger("finetune_worker").handlers = [logging.StreamHandler(log := io.StringIO())]
        try:
            strategy = build(spec.model_copy(update={"model": spec.model.model_copy(update={"path": folder})}), group)
        except JobError as refusal:
            results[name] = None, str(refusal)
            continue
        batches = micro_batches_on_device(strategy, rows)
        results[name] = strategy.accumulate(batches, loss_function(rows)).item(), log.getvalue(), len(batches)
    return results


@pytest.fixture(scope="module")
def folders(tiny_model):
    return {family: str(tiny_model(family, **config)) for family, (config, _) in FAMILIES.items()}


@pytest.fixture(scope="module", params=[pytest.param(None, id="full"), in_matrix({}, id="lora")])
def first_step_of(request, make_trial, folders):
    return on_ranks(make_trial(lora=request.param), 1, first_steps, folders)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_first_loss_is_the_models_own_and_the_log_says_what_is_off(first_step_of, folders, family):
    (loss, log, micro_batches), reason = first_step_of[family], FAMILIES[family][1]
    assert loss == pytest.approx(own_loss(folders[family]), rel=1e-5), log
    assert reason in log if reason else "because" not in log
    assert "in chunks" not in log
    assert micro_batches == MICRO_BATCHES.get(family, 1)


def split_and_whole(spec, group, folders):
    """Returns each model's loss and gradient norm with `spec`'s strategy, and with a plain one."""
    rows = [[TokenSequence.of(sample, [place >= PROMPT for place in range(len(sample))])] for sample in SAMPLES]

    def first_step(folder, settings):
        model = spec.model.model_copy(update={"path": folder})
        strategy = build(spec.model_copy(update={"model": model, "strategy": settings}), group)
        loss = strategy.accumulate(micro_batches_on_device(strategy, rows), loss_function(rows))
        return *group.totals(loss[None]), strategy.update(0.0, 1.0)

    plain = Strategy.model_validate({"type": "fsdp", "precision": "fp32"})
    return {name: [first_step(folder, each) for each in (spec.strategy, plain)] for name, folder in folders.items()}


@pytest.mark.matrix
def test_the_families_that_pack_can_be_split_and_checkpointed_selectively(make_trial, folders):
    packed = {family: folders[family] for family, (_, reason) in FAMILIES.items() if reason is PACKED}
    strategy = {"type": "fsdp", "precision": "fp32", "activationCheckpointing": "selective"}
    results, _ = on_ranks(make_trial(), 2, split_and_whole, packed, strategy=strategy | {"parallelism": {"context": 2}})
    assert [name for name, (split, whole) in results.items() if split != pytest.approx(whole, rel=1e-4)] == []


@pytest.mark.matrix
def test_a_model_that_cannot_learn_to_generate_is_refused_with_a_reason(make_trial, tiny_model):
    folders = {"bert": str(tiny_model("bert")), "reformer": str(tiny_model("llama", seed=1))}
    AutoConfig.for_model("reformer", is_decoder=True).save_pretrained(folders["reformer"])
    (refused,) = on_ranks(make_trial(), 1, first_steps, folders)
    assert "a token sees those after it" in refused["bert"][1]
    assert "multiple of its chunk length" in refused["reformer"][1]


@pytest.mark.matrix
@pytest.mark.parametrize("family", MULTIMODAL)
def test_a_multimodal_model_trains_on_text_and_keeps_its_vision_tower(make_trial, tmp_path, family):
    AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **MULTIMODAL[family])).save_pretrained(
        tmp_path
    )
    byte_tokenizer().save_pretrained(tmp_path)
    trial = make_trial(tmp_path, data={"shuffle": False}, training={"maxSteps": 2})
    trial.finish()
    exported = trial.folder / "model"
    assert "need converting" not in trial.log
    assert load_file(exported / "model.safetensors").keys() == load_file(tmp_path / "model.safetensors").keys()
    trained = logits(plain_run(trial.spec())[1])
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(exported)), trained, atol=2e-3, rtol=0)


@pytest.mark.matrix
def test_an_output_layer_stored_with_values_of_its_own_is_not_tied(make_trial, tiny_model):
    base = tiny_model(seed=2)
    tensors = load_file(base / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].flip(0)}, base / "model.safetensors")
    trial = make_trial(base, data={"shuffle": False}, training={"maxSteps": 2})
    trial.finish()
    assert_parity(trial.curve, plain_run(trial.spec())[0])
    assert not json.loads((trial.folder / "model/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.matrix
def test_layers_that_share_weights_train_under_fsdp_and_are_refused_by_zero_3(make_trial, tiny_model):
    base = tiny_model(
        "zamba2", num_hidden_layers=4, layers_block_type=["mamba", "hybrid"] * 2, head_dim=None, chunk_size=8
    )
    trial = make_trial(base, data={"shuffle": False}, training={"maxSteps": 2, "batchSize": 2})
    outcome = trial.attempt(strategy={"type": "deepspeed", "deepspeed": {"stage": 3}}).outcome
    assert (outcome.reason, "several layers share" in outcome.message) == ("InvalidStrategy", True), outcome
    trial.finish(2, strategy={"type": "fsdp"})
    assert_parity(trial.curve, plain_run(trial.spec())[0])
