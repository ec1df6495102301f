"""The API server and the command line accept and refuse the same files."""

import json

import pytest

from finetune_client.cli.job_file import JobFileError, load_job
from tests.support.jobs import manifest

MEGATRON = {"type": "megatron", "parallelism": {"tensor": 2, "pipeline": 2}}
REWARD = {"name": "short", "source": "def reward(prompt, completion, **row):\n    return -len(completion)"}
FOUR_GPUS = {"limits": {"nvidia.com/gpu": "4"}}
EXACT = {"name": "exactMatch"}


def evaluated(**evaluation):
    return manifest(data={"evalFraction": 0.1}, evaluation=evaluation)


# Each job comes with words that both the API server and the command line have to say in their error.
REFUSED = {
    "no model": (manifest(model=None), "spec.model"),
    "two models": (manifest(model={"name": "org/model"}), "exactly one of name, path and fromJob"),
    "empty model": (manifest(model={"path": None}), "exactly one of name, path and fromJob"),
    "no sources": (manifest(data={"train": []}), "spec.data.train"),
    "columns the wrong way round": (
        manifest(data={"train": [{"path": "a", "columns": {"question": "prompt"}}]}),
        "the keys of columns are our names",
    ),
    "unknown field": (manifest(training={"learningrate": 1}), "spec.training.learningrate"),
    "snake case": (manifest(training={"max_steps": 1}), "spec.training.max_steps"),
    "text for a number": (manifest(training={"batchSize": "8"}), "spec.training.batchSize"),
    "fraction for a count": (manifest(workers={"nodes": 1.5}), "spec.workers.nodes"),
    "flag for a count": (manifest(workers={"nodes": True}), "spec.workers.nodes"),
    "number for a flag": (manifest(suspend=1), "spec.suspend"),
    "no nodes": (manifest(workers={"nodes": 0}), "spec.workers.nodes"),
    "no epochs": (manifest(training={"epochs": 0}), "spec.training.epochs"),
    "certain dropout": (manifest(lora={"dropout": 1}), "spec.lora.dropout"),
    "one-token sequences": (manifest(data={"maxLength": 1}), "spec.data.maxLength"),
    "unknown engine": (manifest(strategy={"type": "horovod"}), "spec.strategy.type"),
    "fourth stage": (manifest(strategy={"deepspeed": {"stage": 4}}), "spec.strategy.deepspeed.stage"),
    "offload under ddp": (manifest(strategy={"offload": "optimizer"}), "offload: optimizer needs"),
    "weights offloaded at stage 2": (manifest(strategy={"type": "deepspeed", "offload": "all"}), "offload: all needs"),
    "tensors split under fsdp": (
        manifest(strategy={"type": "fsdp", "parallelism": {"tensor": 2}}, workers={"nodes": 2}),
        "parallelism above 1 needs type megatron",
    ),
    "ranks that the degrees do not divide": (manifest(strategy=MEGATRON, workers={"nodes": 6}), "must be a multiple"),
    "more expert ranks than ranks": (
        manifest(strategy={"type": "megatron", "parallelism": {"expert": 2}}),
        "must be a multiple",
    ),
    "a minimum above the size": (manifest(workers={"nodes": 2, "minNodes": 3}), "minNodes cannot be more than nodes"),
    "two places to store": (manifest(storage={"uri": "s3://runs"}), "exactly one of claimName and uri"),
    "another kind of bucket": (manifest(storage={"claimName": None, "uri": "gs://runs"}), "uri should be s3://"),
    "no bucket": (manifest(storage={"claimName": None, "uri": "s3:///runs"}), "uri should be s3://"),
    "bare fraction of a core": (manifest(workers={"resources": {"limits": {"cpu": 0.5}}}), "resources.limits.cpu"),
    "two adapters": (manifest(model={"adapter": {"path": "old"}}, lora={}), "lora or model.adapter, not both"),
    "an adapter from nowhere": (manifest(model={"adapter": {}}), "exactly one of name and path"),
    "quantized weights to train": (manifest(model={"quantization": "nf4"}), "nf4 needs lora or model.adapter"),
    "quantized under deepspeed": (
        manifest(model={"quantization": "nf4"}, lora={}, strategy={"type": "deepspeed"}),
        "nf4 needs strategy.type",
    ),
    "a split of a file": (manifest(data={"train": [{"path": "a", "split": "test"}]}), "starts with hf://datasets/"),
    "no repeats": (manifest(data={"train": [{"path": "a", "repeat": 0}]}), "repeat"),
    "held out twice": (manifest(data={"eval": [{"path": "a"}], "evalFraction": 0.1}), "eval or evalFraction, not both"),
    "nothing to evaluate on": (manifest(evaluation={"everySteps": 5}), "needs data.eval or data.evalFraction"),
    "no rewards": (manifest(method="grpo"), "method grpo needs grpo.rewards"),
    "rewards of one name": (manifest(grpo={"rewards": [REWARD] * 2}), "each reward needs a name of its own"),
    "nothing to compare": (manifest(grpo={"rewards": [REWARD], "generations": 1}), "spec.grpo.generations"),
    "a reward with no function": (manifest(grpo={"rewards": [{"name": "a"}]}), "exactly one of source and entrypoint"),
    "a file as entrypoint": (manifest(grpo={"rewards": [{"name": "a", "entrypoint": "a/b.py"}]}), "entrypoint"),
    "pip's option as a requirement": (manifest(code={"requirements": ["-r all.txt"]}), "spec.code.requirements"),
    "two parents": (manifest(continueFrom={"job": "a", "path": "b"}), "exactly one of job and path"),
    "two warmups": (manifest(training={"warmupSteps": 2, "warmupRatio": 0.1}), "warmupSteps or warmupRatio, not both"),
    "nothing to answer": (manifest(evaluation={"metrics": [EXACT]}), "evaluation.metrics needs data.eval"),
    "unknown metric": (evaluated(metrics=[{"name": "bleu"}]), "unless it is one of exactMatch"),
    "metrics of one name": (evaluated(metrics=[EXACT] * 2), "each metric needs a name of its own"),
    "best by no metric": (evaluated(metrics=[EXACT], best="validJson"), "best has to be the name of one"),
    "no beta": (manifest(method="dpo", dpo={"beta": 0}), "spec.dpo.beta"),
    "pairs for sft": (manifest(data={"train": [{"path": "a", "format": "preference"}]}), "method dpo needs data"),
    "chats for dpo": (manifest(method="dpo", data={"eval": [{"path": "a", "format": "messages"}]}), "method dpo needs"),
    "unknown tracker": (manifest(tracking={"comet": {}}), "spec.tracking.comet"),
    "a batch past the limit": (manifest(training={"batchSize": 2**20 + 1}), "spec.training.batchSize"),
    "long name": (manifest("x" * 41), "metadata.name"),
    "name with capitals": (manifest("Job"), "metadata.name"),
}
ACCEPTED = {
    "least": manifest(),
    "elastic, in a bucket": manifest(
        workers={"nodes": 4, "minNodes": 1}, storage={"claimName": None, "uri": "s3://my.runs/team a/"}
    ),
    "evaluated and tracked": manifest(
        model={"adapter": {"name": "org/old"}, "quantization": "nf4", "chatTemplateArgs": {"enable_thinking": False}},
        data={"eval": [{"path": "hf://datasets/org/rows", "split": "test", "repeat": 0.5}]},
        evaluation={"everySteps": 5},
        tracking={"tensorboard": {}, "mlflow": {"uri": "http://mlflow:5000"}, "wandb": {}},
    ),
    "dpo": manifest(method="dpo", data={"train": [{"path": "a", "format": "preference", "columns": {"chosen": "b"}}]}),
    "grpo, with another method's block": manifest(method="grpo", grpo={"rewards": [REWARD]}, dpo={"beta": 0.2}),
    "scored by answers": evaluated(metrics=[EXACT, {"name": "f1", "entrypoint": "my.shop:f1"}], best="f1"),
    "continued, with code": manifest(
        continueFrom={"job": "first", "step": 4}, code={"requirements": ["a>=1"]}, training={"warmupRatio": 0.1}
    ),
    "longest name": manifest("x" * 40),
    "whole number written as a float": manifest(training={"maxSteps": 1e3, "learningRate": 1}),
    "another engine's block": manifest(strategy={"type": "fsdp", "deepspeed": {"stage": 3}}),
    "degrees that divide": manifest(strategy=MEGATRON, workers={"nodes": 2, "processesPerNode": 2}),
    "ranks from GPUs": manifest(strategy=MEGATRON, workers={"resources": FOUR_GPUS}),
    "ranks from a template's GPUs": manifest(
        strategy=MEGATRON,
        workers={"podTemplate": {"spec": {"containers": [{"name": "worker", "resources": FOUR_GPUS}]}}},
    ),
    "pod settings": manifest(
        workers={
            "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
            "envFrom": [{"secretRef": {"name": "hub"}}],
            "resources": {"requests": {"cpu": "500m", "memory": "1Gi"}},
            "podTemplate": {"spec": {"nodeSelector": {"pool": "spot"}}},
        }
    ),
}


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table.keys())


def load(tmp_path, job):
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    return load_job(tmp_path / "job.yaml", [])


def try_to_apply(api_server, job):
    arguments = ("apply", "--dry-run=server", "--output=json", "--filename=-")
    return api_server.kubectl(*arguments, input=json.dumps(job), check=False)


@cases(REFUSED)
def test_the_command_line_refuses(tmp_path, case):
    job, words = case
    with pytest.raises(JobFileError) as refusal:
        load(tmp_path, job)
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    ("parallelism", "ending"),
    [
        ({"context": 4}, "times pipeline. With a world size of 6, context can be one of 1, 2, 3, 6."),
        ({"tensor": 2, "context": 2}, "times pipeline. With a world size of 6, context can be one of 1, 3."),
        ({"tensor": 4, "context": 2}, "times pipeline"),
        ({"expert": 4, "context": 2}, "times pipeline"),
    ],
)
def test_the_command_line_lists_the_context_degrees_that_divide_the_ranks(tmp_path, parallelism, ending):
    with pytest.raises(JobFileError) as refusal:
        load(tmp_path, manifest(strategy={"type": "megatron", "parallelism": parallelism}, workers={"nodes": 6}))
    assert str(refusal.value).removesuffix(".").endswith(ending.removesuffix("."))


@pytest.mark.control_plane
@cases(REFUSED)
def test_the_api_server_refuses(api_server, case):
    job, words = case
    result = try_to_apply(api_server, job)
    assert result.returncode != 0
    assert words in result.stderr


@pytest.mark.control_plane
@cases(ACCEPTED)
def test_both_accept_and_fill_in_the_same_defaults(api_server, tmp_path, case):
    result = try_to_apply(api_server, case)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["spec"] == load(tmp_path, case).spec.to_dict()


@pytest.mark.control_plane
def test_only_a_cluster_needs_storage(api_server, tmp_path):
    assert "spec.storage: Required" in try_to_apply(api_server, manifest(storage=None)).stderr
    assert load(tmp_path, manifest(storage=None)).spec.storage is None
