"""model.trustRemoteCode: a model's own code runs only when asked for, and then belongs to the run."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, dynamic_module_utils

from finetune_worker.common.errors import InvalidModel
from finetune_worker.models import loaders, scoring_models
from finetune_worker.models.files import ModelFiles
from tests.support.reference import assert_parity, logits, plain_run

CONFIGURATION = """
import pathlib
from transformers import LlamaConfig

pathlib.Path({trace!r}).touch()

class HalvedConfig(LlamaConfig):
    model_type = "halved"
"""
MODELLING = """
from torch.nn.functional import linear
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput
from .halved_configuration import HalvedConfig

class Halved(LlamaForCausalLM):
    config_class = HalvedConfig

    def forward(self, input_ids, **options):
        return CausalLMOutput(logits=linear(self.model(input_ids, **options)[0], self.lm_head.weight) / 2)
"""


@pytest.fixture
def with_code(tiny_model, tmp_path):
    """A model with its own code, which leaves the file `ran`. Unlike transformers' models, it never calls its head."""
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "halved_configuration.py").write_text(CONFIGURATION.format(trace=str(tmp_path / "ran")))
    (folder / "halved.py").write_text(MODELLING)
    classes = {"AutoConfig": "halved_configuration.HalvedConfig", "AutoModelForCausalLM": "halved.Halved"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "halved", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_untrusted_code_is_not_run_and_the_refusal_names_the_field(with_code, tmp_path):
    with pytest.raises(InvalidModel, match=r"set model\.trustRemoteCode: true"):
        loaders.load_config(ModelFiles(with_code, "model"))
    assert not (tmp_path / "ran").exists()


def test_a_teachers_code_is_not_run_and_the_refusal_does_not_advise_trusting_the_model(with_code, tiny_model, tmp_path):
    teachers, student = {"distill.teacher": ModelFiles(with_code, "large")}, ModelFiles(tiny_model(), "small")
    with pytest.raises(InvalidModel, match=r"distill\.teacher large needs Python code of its own"):
        scoring_models.require_able_to_score(teachers, student, 10)
    assert not (tmp_path / "ran").exists()


def test_only_trusted_code_is_part_of_the_fingerprint(with_code):
    untrusted, trusted = (ModelFiles(with_code, "model", trusts_code=trusts) for trusts in (False, True))
    before = untrusted.fingerprint(), trusted.fingerprint()
    (with_code / "halved.py").write_text(MODELLING.replace("/ 2", "/ 3"))
    assert untrusted.fingerprint() == before[0]
    assert trusted.fingerprint() != before[1]


def test_a_plain_model_keeps_the_fingerprint_that_run_folders_have_recorded(tmp_path):
    for name in ("config.json", "tokenizer.json", "vocab.txt", "model.safetensors", "pytorch_model.bin", "code.py"):
        (tmp_path / name).write_text(name)
    assert ModelFiles(tmp_path, "model").fingerprint() == "b2fc143c95a091226f556d5946dbc38a"


@pytest.mark.gpu
@pytest.mark.matrix
def test_trusted_code_trains_and_goes_into_the_export(make_trial, with_code, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    trial = make_trial(with_code, model={"trustRemoteCode": True}, data={"shuffle": False}, training={"maxSteps": 2})
    trial.finish(2, strategy={"type": "fsdp"})
    curve, trained = plain_run(trial.spec())
    assert_parity(trial.curve, curve)
    shutil.rmtree(with_code)
    exported = AutoModelForCausalLM.from_pretrained(trial.folder / "model", trust_remote_code=True)
    torch.testing.assert_close(logits(exported), logits(trained), atol=2e-3, rtol=0)
