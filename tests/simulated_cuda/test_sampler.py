"""The built-in sampler on a simulated GPU."""

import asyncio
from contextlib import closing

import pytest
import torch

from finetune_worker.inference.base import TokenRequest
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.inference.loading import load_model, model_spec_of, serving_dtype
from finetune_worker.models.files import locate
from finetune_worker.storage.paths import Inputs
from tests.support.engines import on_ranks
from tests.support.models import SPECIAL_PATHS
from tests.support.sampling import together

pytestmark = pytest.mark.simulated_cuda

SETTINGS = [{}, {"temperature": 0}, {"top_k": 5, "top_p": 0.9}, {"logit_bias": {3: 0.0}, "top_logprobs": 2}]


def largest_gap(spec, group):
    """Between the sampler's log-probabilities on the GPU and those of a plain forward pass in fp32 on the host."""
    files = locate(spec.model, Inputs("/", None))
    model_spec = model_spec_of(files)
    model = load_model(model_spec, serving_dtype(model_spec, group.device), group.device)
    requests = [TokenRequest(range(seed % 2, 3 + 9 * seed), 4, seed, **own) for seed, own in enumerate(SETTINGS)]
    with closing(BatchingSampler(model, context_length=64)) as sampler:
        completions = asyncio.run(together(sampler, requests))
    plain, gaps = load_model(model_spec_of(files), torch.float32, torch.device("cpu")), []
    for request, completion in zip(requests, completions, strict=True):
        logprobs = plain(torch.tensor([[*request.prompt, *completion.ids]])).logits[0, -5:-1].log_softmax(1)
        gaps.append((logprobs[range(4), completion.ids] - torch.tensor(completion.logprobs)).abs().max().item())
    return max(gaps)


@pytest.mark.parametrize(
    ("path", "dtype", "takes_flash"),
    [
        ("sinks", torch.float16, True),
        pytest.param("plain", torch.bfloat16, True, marks=pytest.mark.matrix),
        pytest.param("plain", torch.float32, False, marks=pytest.mark.matrix),
        pytest.param("soft-caps", torch.bfloat16, False, marks=pytest.mark.matrix),
        pytest.param("padded", torch.bfloat16, False, marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_it_samples_in_the_stored_dtype_as_the_host_scores(make_trial, tiny_model, path, dtype, takes_flash):
    family, config, _ = SPECIAL_PATHS.get(path, ("llama", {}, True))
    trial = make_trial(tiny_model(family, dtype=dtype, **config), simulated_cuda=True)
    (gap,) = on_ranks(trial, 1, largest_gap)
    assert gap < {torch.float32: 1e-4, torch.float16: 0.01, torch.bfloat16: 0.05}[dtype]
    assert ("_flash_attention_forward" in trial.gpu_operations) == takes_flash
    assert str(dtype).removeprefix("torch.") in trial.gpu_operations["mm"]
