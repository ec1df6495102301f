"""Replicas with the vLLM that FINETUNE_VLLM_COMMAND names. A start takes a minute, so each test checks much."""

import json
import os
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from finetune_worker.inference.base import RequestRefused, TokenRequest
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from tests.support.models import prompts, save_tiny_model, write_rows
from tests.support.policy_trainer import PROMPT, REQUESTS, PolicyTrainer, replicas_of
from tests.support.replicas import REPLICA_MODULE

COMMAND = os.environ.get("FINETUNE_VLLM_COMMAND")
pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif(not COMMAND, reason="`make test-vllm` runs these, and always names a vLLM"),
    pytest.mark.timeout(3600),
    pytest.mark.preload(REPLICA_MODULE),
]

# vLLM's kernels take only some sizes.
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"head_dim": 64, "initializer_range": 0.05}
LETTERS = {"name": "letters", "source": "def reward(completion): return sum(map(str.isalpha, completion))"}


@pytest.fixture(scope="module")
def precision():
    """Gives the precision, and the largest gap that it explains. On a GPU, vLLM runs no adapter in fp32."""
    return ("bf16", 0.15) if torch.cuda.is_available() else ("fp32", 1e-3)


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory, precision):
    program = shlex.split(COMMAND)[0]
    if not shutil.which(program):
        pytest.fail(f"There is no program {program}. Name one, as in `make test-vllm VLLM=path/to/bin/vllm`.")
    rows = write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts(8))

    def make(family="llama", /, **spec):
        folder = save_tiny_model(tmp_path_factory.mktemp(family), family, **SIZES)
        # vLLM would apply all of these unless it is told not to.
        settings = {"do_sample": True, "top_k": 2, "min_p": 0.5, "repetition_penalty": 2.0, "max_new_tokens": 2}
        (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": list(range(128, 258))}))
        return make_trial(
            folder,
            rows,
            method="grpo",
            grpo={"generations": 3, "maxNewTokens": 8, "temperature": 0.7, "rewards": [LETTERS]},
            training={"batchSize": 3, "maxSteps": 4, "learningRate": 0.01},
            strategy={"precision": precision[0]},
            rollouts={"engine": "vllm", "replicas": 1},
            failurePolicy={"hangTimeoutSeconds": 600},
            **spec,
        )

    return make


def assert_samples_as_asked(trainer, step, tolerance):
    completions = trainer.sample(step)
    assert [(len(each.ids), each.finish_reason) for each in completions] == [(6, "length")] * len(REQUESTS)
    assert trainer.gap(step, completions) < tolerance
    assert len({tuple(each.ids) for each in completions}) == len(REQUESTS)

    first = completions[0]
    others = [
        replace(REQUESTS[0], streams=True, session="s"),
        replace(REQUESTS[0], stop_ids=frozenset(first.ids[2:3])),
        TokenRequest(PROMPT, 4, 0, temperature=0, top_logprobs=3),
    ]
    streamed, stopped, greedy = results = trainer.sample(step, others)
    assert trainer.gap(step, results, others) < tolerance
    assert (streamed.ids, streamed.cached_tokens > 0) == (first.ids, True)
    assert (stopped.ids, stopped.finish_reason) == (first.ids[: first.ids.index(first.ids[2]) + 1], "stop")
    assert [(max(top, key=top.get), len(top)) for top in greedy.top_logprobs] == [(token, 3) for token in greedy.ids]
    with pytest.raises(RequestRefused):
        trainer.sample(step, [TokenRequest([10**6], 1, 0)])


@pytest.mark.parametrize("lora", [{"rank": 20, "alpha": 30}, None], ids=["lora", "full"])
def test_vllm_samples_from_each_version_and_a_job_trains_on_that(trial_of, precision, lora):
    trial, (name, tolerance) = trial_of(lora=lora), precision
    with replicas_of(trial) as replicas:
        replicas.running[0].wait_until_ready(timeout=1500)
        # The job's own attempt gets the writer number 1.
        with PolicyTrainer(trial, 0, name).talking_to(replicas) as trainer:
            for step in range(5):
                trainer.publish(step)
                # Each step has the same prompt, so a cache of the last step's would show.
                assert_samples_as_asked(trainer, step, tolerance)
            assert trainer.gap(3, trainer.sample(4)) > max(0.05, tolerance)

            long = [TokenRequest(PROMPT, 100, seed) for seed in range(8)]
            under_way = trainer.submit(4, long)
            trainer.write(5)
            trainer.fleet.offer(5, oldest_in_use=4)
            assert trainer.gap(5, trainer.sample(5)) < tolerance
            assert [len(each.ids) for each in under_way.result(500)] == [100] * len(long)

        trial.finish()
        assert replicas.log.count("Starting vLLM server on") == 1
    assert [line["gradNorm"] > 0 for line in trial.metrics] == [True] * 4
    assert max(line["logProbGap"] for line in trial.metrics) < tolerance


def test_an_architecture_that_vllm_lacks_is_named(trial_of, precision):
    trial = trial_of("openai-gpt")
    with replicas_of(trial) as replicas, PolicyTrainer(trial, 1, precision[0]).talking_to(replicas) as trainer:
        trainer.publish(0)
        with pytest.raises(InvalidRollouts, match=r"vLLM refuses the model.*OpenAIGPT"):
            trainer.submit(0).result(3000)
