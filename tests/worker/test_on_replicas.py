"""Jobs whose rollouts run in real replica processes."""

import json
import signal

import pytest

from finetune_worker.checkpoint.policy_versions import FOLDER
from tests.support.agents import agent_trial, episodes_begun
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.models import EXPERTS, chats, prompts, write_rows
from tests.support.replicas import REPLICA_MODULE
from tests.support.trial import send

pytestmark = pytest.mark.preload(*ENGINE_MODULES, REPLICA_MODULE)

LORA = {"rank": 2, "alpha": 6}
LETTERS = {"name": "letters", "source": "def reward(completion): return sum(map(str.isalpha, completion))"}
EXACT = 1e-5


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts(8))

    def make(model=None, /, replicas=1, grpo=None, **spec):
        grpo = {"generations": 3, "maxNewTokens": 8, "temperature": 0.8, "rewards": [LETTERS], **(grpo or {})}
        # At this rate, the weights of the step before would give a gap that is a thousand times as large.
        spec = {"training": {"batchSize": 3, "maxSteps": 4, "learningRate": 0.01}, **spec}
        return make_trial(model, rows, method="grpo", grpo=grpo, rollouts={"replicas": replicas}, **spec)

    return make


def assert_sampled_from_the_trainers_weights(metrics, tolerance=EXACT):
    assert len(metrics) == 4
    assert all(line["gradNorm"] > 0 for line in metrics)
    assert max(line["logProbGap"] for line in metrics) < tolerance


def megatron(**degrees):
    return {"type": "megatron", "parallelism": degrees}


@pytest.mark.parametrize(
    ("family", "strategy", "nodes", "lora"),
    [
        first_of_kind("llama", {"type": "fsdp"}, 2, None, id="fsdp-full"),
        first_of_kind("qwen3_moe", megatron(expert=2), 2, LORA, id="megatron-lora-on-experts"),
        in_matrix("llama", {"type": "ddp"}, 1, LORA | {"alsoTrain": ["embed_tokens"]}, id="ddp-also-train"),
        in_matrix("llama", {"type": "deepspeed", "deepspeed": {"stage": 3}}, 2, LORA, id="zero-3-lora"),
        in_matrix("llama", {"type": "deepspeed"}, 2, None, id="zero-2-full"),
        in_matrix("llama", {"type": "megatron-fsdp"}, 2, None, id="megatron-fsdp-full"),
        in_matrix("llama", megatron(tensor=2, pipeline=2), 4, None, id="megatron-tensor-pipeline-full"),
    ],
)
def test_replicas_sample_from_each_steps_weights(trial_of, tiny_model, family, strategy, nodes, lora):
    trial = trial_of(tiny_model(family, **(EXPERTS if family == "qwen3_moe" else {})), strategy=strategy, lora=lora)
    most_versions = 0

    def count_versions(_):
        nonlocal most_versions
        most_versions = max(most_versions, len(list(trial.folder.glob(f"{FOLDER}/*/step-*"))))

    trial.finish(nodes, on_report=count_versions)
    assert_sampled_from_the_trainers_weights(trial.metrics)
    assert 1 <= most_versions <= 3
    assert not (trial.folder / FOLDER).exists()


def test_a_run_that_loses_all_its_replicas_waits_and_ends_as_one_without_any(trial_of):
    undisturbed = trial_of(replicas=0, lora=LORA)
    undisturbed.finish()
    trial, waits = trial_of(replicas=2, lora=LORA), []

    def kill_replicas(_):
        for replica in trial.replicas.running:
            trial.replicas.remove(replica)

    def add_one_when_it_waits(report):
        waits.append(report.waiting)
        if report.waiting and not trial.replicas.running:
            trial.replicas.add()

    ended = trial.finish(when=1, interrupt=kill_replicas, on_report=add_one_when_it_waits)
    assert {(wait.kind, wait.reason) for wait in waits if wait} == {("Waiting", "WaitingForRollouts")}
    assert ended.report.waiting is None
    assert [line["reward"] for line in trial.metrics] == [line["reward"] for line in undisturbed.metrics]
    assert [norm for _, norm in trial.curve] == pytest.approx([norm for _, norm in undisturbed.curve], rel=1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_no_episode_notices_that_its_replicas_are_killed_in_mid_step(make_trial, tmp_path, lora):
    # One episode kills both replicas, which stay on the list. Others are in mid-call or between calls then.
    fault = """if word == "w2" and generation == 0:
        for pid in Path(folder, "victims").read_text().split(): os.kill(int(pid), 9)"""
    trial = agent_trial(
        make_trial, tmp_path, fault=fault, lora=lora, rollouts={"replicas": 2}, grpo={"maxStaleness": 1}
    )
    victims = []

    def choose_and_replace(report):
        if not victims:
            victims.extend(trial.replicas.running)
            for replica in victims:
                replica.is_disturbed = True
                replica.wait_until_ready()
            (tmp_path / "victims").write_text(" ".join(str(replica.pid) for replica in victims))
        if (
            report.waiting
            and trial.replicas.running == victims
            and not any(each.process.is_alive() for each in victims)
        ):
            trial.replicas.add()

    trial.finish(on_report=choose_and_replace)
    assert [replica.process.exitcode for replica in victims] == [-signal.SIGKILL] * 2
    assert episodes_begun(tmp_path) == [(row, generation) for row in range(6) for generation in range(3)]
    assert [line["failedEpisodes"] for line in trial.metrics] == [0, 0, 0]
    assert trial.metrics[0]["logProbGap"] < EXACT


@pytest.mark.matrix
def test_the_ranks_do_not_count_as_hung_while_they_wait_for_a_replica(trial_of):
    trial = trial_of(failurePolicy={"hangTimeoutSeconds": 20})

    def freeze(_):
        trial.replicas.running[0].signal(signal.SIGSTOP)

    def add_one_when_it_names_the_frozen_one(report):
        if report.waiting and "stopped answering" in report.waiting.message and len(trial.replicas.running) == 1:
            trial.replicas.add()

    # A frozen replica is given up after 30 seconds.
    trial.finish(2, when=1, interrupt=freeze, on_report=add_one_when_it_names_the_frozen_one)
    assert_sampled_from_the_trainers_weights(trial.metrics)


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_replicas_that_outlive_an_attempt_forget_the_steps_that_it_lost(trial_of, lora):
    undisturbed, trial = trial_of(lora=lora), trial_of(lora=lora)
    undisturbed.finish()
    with trial.keeping_replicas() as replicas:
        assert trial.attempt(when=2, interrupt=send(signal.SIGKILL)).outcome.kind == "Failed"
        (first,) = replicas.running
        # The stored episodes would leave no early step to sample for.
        for stored in (trial.folder / "episodes").rglob("*"):
            if stored.is_file():
                stored.unlink()
        trial.finish()
        assert replicas.running == [first]
    assert_sampled_from_the_trainers_weights(trial.metrics)
    assert [norm for _, norm in trial.curve] == pytest.approx([norm for _, norm in undisturbed.curve], rel=1e-3)


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [LORA, None], ids=["lora", "full"])
def test_versions_and_the_model_reach_replicas_through_a_bucket(trial_of, tiny_model, bucket, tmp_path, lora):
    bucket.put(tiny_model(), "base")
    trial = trial_of(f"{bucket.uri}/base", lora=lora, storage={"uri": bucket.uri}, strategy={"type": "fsdp"})
    trial.environment |= bucket.environment
    trial.finish(2)
    folder = bucket.fetch("default/trial", tmp_path / "run")
    assert_sampled_from_the_trainers_weights(list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())))
    assert not (folder / FOLDER).exists()


@pytest.mark.matrix
def test_an_evaluation_on_replicas_gives_the_answers_of_one_on_the_ranks(trial_of, tiny_model, tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", chats(3))
    evaluation = {"metrics": [{"name": "exactMatch"}], "maxNewTokens": 6, "everySteps": 2}
    # With tied embeddings, a random model only repeats its last token.
    model, answers = tiny_model(tie_word_embeddings=False), []
    for replicas in (0, 1):
        trial = trial_of(model, replicas=replicas, data={"eval": [{"path": str(held_out)}]}, evaluation=evaluation)
        trial.finish(2)
        answers.append({path.name: path.read_text() for path in trial.folder.glob("evaluations/*.jsonl")})
    assert answers[0] == answers[1]
    assert len(set(answers[0].values())) == 3


def test_what_vllm_cannot_load_is_refused_before_the_first_step(trial_of):
    trial = trial_of(lora=LORA | {"alsoTrain": ["norm"]})
    outcome = trial.attempt(rollouts={"engine": "vllm"}).outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "InvalidRollouts")
    assert "lora.alsoTrain" in outcome.message
    assert not (trial.folder / "run.json").exists()


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("lora", [first_of_kind(None, id="full"), in_matrix(LORA, id="lora")])
def test_on_gpus_the_replica_takes_one_of_its_own_and_the_trainers_precision(trial_of, lora):
    trial = trial_of(simulated_cuda=True, lora=lora, strategy={"type": "fsdp", "precision": "auto"})
    trial.gpus = 3
    with trial.keeping_replicas() as replicas:
        trial.finish(2)
        assert "on the CPU" not in replicas.log
    assert_sampled_from_the_trainers_weights(trial.metrics, tolerance=0.05)
