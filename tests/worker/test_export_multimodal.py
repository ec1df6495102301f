"""Training on text leaves a multimodal model's towers alone, and its adapter works on the class that the base names."""

import functools
import json
import warnings

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from finetune_worker.common.errors import InvalidModel
from finetune_worker.run.manifest import Manifest
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.exports import MovedWeights, exported, model_spec_of, save_multimodal_model
from tests.support.reference import logits

pytestmark = pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")

ADAPTER = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return functools.cache(lambda family: save_multimodal_model(tmp_path_factory.mktemp(family), family))


def on_class(auto_class, base, adapter):
    """PEFT only warns of a tensor that it does not find."""
    model = auto_class.from_pretrained(base)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message="(?s).*missing adapter keys")
        return logits(PeftModel.from_pretrained(model, adapter))


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def peft_adapter(auto_class, base, folder, **lora):
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False, **lora)
    get_peft_model(auto_class.from_pretrained(base), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("family", "also_train"),
    [
        first_of_kind("qwen3_5", [], id="qwen3_5"),
        first_of_kind("qwen3_5", ["embed_tokens", "norm", "lm_head"], id="qwen3_5-whole-layers"),
        first_of_kind("gemma3", ["mlp"], id="gemma3"),
        *(in_matrix(family, ["norm"], id=family) for family in ("qwen3_5_moe", "llama4", "mllama", "got_ocr2")),
    ],
)
def test_an_adapter_works_on_both_classes_and_can_be_continued(multimodal, tmp_path, family, also_train):
    base = multimodal(family)
    model_spec = model_spec_of(base, lora={"rank": 2, "alsoTrain": also_train})
    adapter, merged = (exported(model_spec, tmp_path / name, merge=name == "merged") for name in ("adapter", "merged"))

    expected = logits(AutoModelForImageTextToText.from_pretrained(merged))
    assert (expected - logits(AutoModelForImageTextToText.from_pretrained(base))).abs().max() > 0.05
    assert_same(on_class(AutoModelForImageTextToText, base, adapter), expected)
    assert_same(on_class(AutoModelForCausalLM, base, adapter), expected)
    assert_same(logits(AutoPeftModelForCausalLM.from_pretrained(adapter)), expected)
    assert_same(logits(AutoModelForImageTextToText.from_pretrained(adapter)), expected)
    assert_same(logits(AutoModelForCausalLM.from_pretrained(adapter)), expected)

    continued = model_spec_of(base, adapter)
    again = exported(continued, tmp_path / "again", MovedWeights(continued, distance=0))
    torch.testing.assert_close(load_file(again / ADAPTER), load_file(adapter / ADAPTER), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("auto_class", "lora"),
    [
        first_of_kind(
            AutoModelForCausalLM,
            {"target_modules": r"model\.layers\.1\..*_proj", "rank_pattern": {"model.layers.1.mlp.up_proj": 3}},
            id="language-model",
        ),
        first_of_kind(
            AutoModelForImageTextToText,
            {"target_modules": r".*language_model.*_proj", "alpha_pattern": {"language_model.layers.0.mlp.up_proj": 3}},
            id="named-class",
        ),
    ],
)
def test_an_adapter_that_was_saved_for_either_class_is_continued(multimodal, tmp_path, auto_class, lora):
    base = multimodal("qwen3_5")
    model_spec = model_spec_of(base, first := peft_adapter(auto_class, base, tmp_path / "first", **lora))
    again = exported(model_spec, tmp_path / "again", MovedWeights(model_spec, distance=0))
    assert_same(on_class(AutoModelForImageTextToText, base, again), on_class(auto_class, base, first))


@pytest.mark.parametrize("lora", [None, {"alsoTrain": ["norm"]}], ids=["full", "lora"])
@pytest.mark.parametrize(
    "family", [first_of_kind("gemma3", id="gemma3"), *(in_matrix(name, id=name) for name in ("got_ocr2", "mllama"))]
)
def test_exactly_what_text_reaches_is_trainable(multimodal, family, lora):
    model = AutoModelForCausalLM.from_pretrained(multimodal(family))
    model(input_ids=torch.arange(8)[None], use_cache=False).logits.sum().backward()
    reached = {name for name, weight in model.named_parameters() if weight.grad is not None}
    model_spec = model_spec_of(multimodal(family), lora=lora)
    if lora:
        assert {*model_spec.updates, *model_spec.whole_tensors} <= reached
    else:
        assert set(model_spec.trainable) == reached


def test_targets_that_lie_only_in_a_tower_are_named(multimodal, caplog):
    model_spec_of(multimodal("gemma3"), lora={"targets": ["q_proj", "fc1"]})
    assert "text never reaches fc1" in caplog.text
    with pytest.raises(InvalidModel, match="only layers that text never reaches"):
        model_spec_of(multimodal("gemma3"), lora={"targets": ["fc1"]})


def test_what_a_continued_adapter_has_in_a_tower_is_kept(multimodal, tmp_path):
    base = multimodal("gemma3")
    first = peft_adapter(AutoModelForCausalLM, base, tmp_path / "first", target_modules=["q_proj"])
    before = load_file(first / ADAPTER)
    after = load_file(exported(model_spec_of(base, first), tmp_path / "again") / ADAPTER)
    unchanged = {key for key in before if after[key].equal(before[key])}
    assert unchanged == {key for key in before if "vision_tower" in key} != set()


@pytest.mark.matrix
@pytest.mark.preload(*ENGINE_MODULES)
@pytest.mark.parametrize(
    "strategy",
    [{"type": "ddp"}, {"type": "fsdp"}, {"type": "megatron-fsdp"}, {"type": "deepspeed", "deepspeed": {"stage": 3}}],
    ids=json.dumps,
)
def test_weight_decay_leaves_the_tower_alone_under_each_engine(make_trial, multimodal, strategy):
    trial = make_trial(multimodal("gemma3"), strategy=strategy, training={"maxSteps": 2, "weightDecay": 0.5})
    trial.finish(2)
    before, after = (
        load_file(folder / "model.safetensors") for folder in (multimodal("gemma3"), trial.folder / "model")
    )
    unchanged = {key for key in before if after[key].equal(before[key])}
    assert unchanged == {key for key in before if "language_model" not in key}


def test_a_run_of_the_first_release_that_adapted_the_tower_resumes_without_it(make_trial, multimodal):
    trial = make_trial(multimodal("gemma3"), lora={}, training={"maxSteps": 3, "weightDecay": 0.5})
    trial.run_until(1)
    run = json.loads((trial.folder / "run.json").read_text())
    del run["modelFilesVersion"], run["checksum"]
    (trial.folder / "run.json").write_text(json.dumps(run))
    manifest = Manifest.decode((path := trial.checkpoints[-1] / "manifest.json").read_bytes())
    manifest.tensors |= {
        name.replace("language_model", "vision_tower"): each for name, each in manifest.tensors.items()
    }
    path.write_bytes(manifest.encode())

    assert trial.finish().report.resumption.step == 1
    assert all("language_model" in key for key in load_file(trial.folder / "model" / ADAPTER))
