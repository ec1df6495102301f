"""`finetune serve` on a simulated GPU."""

import pytest
import torch

from tests.support.engines import on_ranks
from tests.support.models import save_adapter
from tests.worker.test_serve import generated, served_answers

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.matrix]


def answers_of(_spec, _group, folder):
    return served_answers(folder)


def test_an_adapter_and_its_base_answer_as_transformers_does_on_the_host(make_trial, tiny_model, tmp_path):
    base = tiny_model()
    adapter = save_adapter(tmp_path / "tuned", base, modules_to_save=["norm"])
    trial = make_trial(base, simulated_cuda=True)
    (answers,) = on_ranks(trial, 1, answers_of, adapter)
    assert answers == {"tuned": generated(adapter, base), "base": generated(base)}
    assert trial.gpu_operations["mm"] == {"float32"}


def test_a_model_that_is_stored_in_bf16_is_served_in_it(make_trial, tiny_model):
    model = tiny_model(dtype=torch.bfloat16)
    trial = make_trial(model, simulated_cuda=True)
    (answers,) = on_ranks(trial, 1, answers_of, model)
    (prompt, _, logprobs), (expected_prompt, _, expected) = answers[model.name], generated(model)
    # Rounding may decide between two tokens, after which the answers go their own ways.
    assert (prompt, logprobs[0]) == (expected_prompt, pytest.approx(expected.expected[0], abs=0.05))
    assert trial.gpu_operations["_flash_attention_forward"] == {"bfloat16"}
