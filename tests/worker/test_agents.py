"""Training on an agent's episodes, under every engine and across interruptions."""

import itertools
import os
import signal
import threading
from functools import partial

import pytest

from tests.support.agents import agent, agent_log, agent_trial, episodes_begun
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.models import write_rows
from tests.support.plain_methods import stored_episodes
from tests.support.reference import assert_trained_on_its_episodes
from tests.support.trial import TWO
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

LORA = {"rank": 2, "alpha": 6}
TURNS = {
    "name": "turns",
    "weight": 0.5,
    "source": "def reward(messages, word): return len(messages) * (word != 'w1') or None",
}
ORDER = {"name": "order", "source": "def reward(completions, **columns): return list(range(len(completions)))"}


@pytest.fixture
def trial_of(make_trial, tmp_path):
    return partial(agent_trial, make_trial, tmp_path)


def each_episode(rows):
    return list(itertools.product(rows, range(3)))


def megatron(**degrees):
    return {"type": "megatron", "parallelism": degrees}


@pytest.mark.parametrize(
    ("strategy", "nodes", "lora", "beta"),
    [
        first_of_kind({"type": "fsdp"}, TWO, LORA, 0.5, id="fsdp-lora-beta"),
        in_matrix({"type": "ddp"}, 1, None, 0.0, id="ddp-full"),
        in_matrix({"type": "ddp"}, 3, LORA, 0.5, id="ddp-lora-beta"),
        in_matrix({"type": "deepspeed"}, TWO, None, 0.0, id="zero-2-full"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, TWO, LORA, 0.5, id="zero-3-lora-beta"),
        in_matrix({"type": "megatron-fsdp"}, TWO, None, 0.5, id="megatron-fsdp-full-beta"),
        in_matrix(megatron(tensor=2), 2, LORA, 0.5, id="megatron-tensor-lora-beta"),
        in_matrix(megatron(pipeline=2), 2, None, 0.0, id="megatron-pipeline-full"),
    ],
)
def test_it_trains_on_the_sampled_tokens_as_the_plain_loop(trial_of, tmp_path, strategy, nodes, lora, beta):
    grpo = {"beta": beta, "rewards": [TURNS, ORDER]}
    trial = trial_of(lora=lora, strategy={**strategy, "microBatchTokens": 120}, grpo=grpo)
    trial.finish(nodes)
    assert_trained_on_its_episodes(trial)
    assert {(line["failedEpisodes"], line["staleness"]) for line in trial.metrics} == {(0, 0)}
    assert max(line["logProbGap"] for line in trial.metrics) < 1e-4

    ended = {(entry["word"], entry["generation"]): entry["calls"] for entry in agent_log(tmp_path, "ended")}
    episodes = [episode for step in (1, 2, 3) for episode in stored_episodes(trial.folder, step)]
    assert [(each.row, each.generation) for each in episodes] == each_episode(range(6))
    for episode in episodes:
        first, second, apart = ended[f"w{episode.row}", episode.generation]
        assert [
            each.ids[: len(call[0] + call[1])] for each, call in zip(episode.sequences, (second, apart), strict=True)
        ] == [
            second[0] + second[1],
            apart[0] + apart[1],
        ]
        labels = [[label for label in sequence.labels if label != -100] for sequence in episode.sequences]
        assert labels == [first[1] + second[1], apart[1]]
        turns = 0 if episode.row == 1 else 0.5 * len(episode.messages)
        assert episode.reward == episode.agent_reward + turns + episode.generation
        assert episode.policy_step == episode.row // 2


@pytest.mark.parametrize(
    ("strategy", "nodes", "lora"),
    [
        first_of_kind({"type": "ddp"}, 1, None, id="ddp-full"),
        in_matrix({"type": "fsdp"}, TWO, LORA, id="fsdp-lora"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, TWO, None, id="zero-3-full"),
        in_matrix(megatron(tensor=2), 2, LORA, id="megatron-lora"),
    ],
)
def test_stale_episodes_are_weighted_by_their_capped_ratio(trial_of, strategy, nodes, lora):
    grpo = {"maxStaleness": 2, "maxImportanceRatio": 1.1}
    trial = trial_of(grpo=grpo, lora=lora, strategy=strategy, training={"maxSteps": 5, "learningRate": 0.01})
    trial.finish(nodes)
    assert_trained_on_its_episodes(trial)
    lags = [[step - 1 - each.policy_step for each in stored_episodes(trial.folder, step)] for step in range(1, 6)]
    assert [line["staleness"] for line in trial.metrics] == list(map(max, lags))
    assert 0 < max(map(max, lags)) <= 2
    assert all((line["logProbGap"] > 1e-3) == (line["staleness"] > 0) for line in trial.metrics)


@pytest.mark.parametrize(
    "number", [first_of_kind(signal.SIGKILL, id="killed"), in_matrix(signal.SIGTERM, id="asked-to-stop")]
)
def test_no_stored_episode_runs_again_after_an_interruption_in_mid_step(trial_of, tmp_path, number):
    fault = (
        "assert (word, generation) != ('w2', 0)\n"
        "    while (word, generation) == ('w5', 1) and not Path(folder, 'go').exists(): time.sleep(0.01)"
    )
    trial = trial_of(fault=fault, training={"maxSteps": 4}, failurePolicy={"gracePeriodSeconds": 1})

    def interrupt(pids):
        def when_all_others_are_stored():
            wait_for(lambda: len(stored_episodes(trial.folder, 3)) == 5, "five stored episodes")
            os.kill(pids[0], number)

        threading.Thread(target=when_all_others_are_stored).start()

    trial.attempt(1, 2, interrupt)
    (tmp_path / "go").touch()
    trial.finish(TWO, strategy={"type": "fsdp"})
    assert episodes_begun(tmp_path) == sorted([*each_episode(range(8)), (5, 1)])
    assert [line["failedEpisodes"] for line in trial.metrics] == [0, 1, 0, 0]
    assert_trained_on_its_episodes(trial)


@pytest.mark.matrix
def test_episodes_whose_tools_go_down_with_the_trainer_are_run_again(trial_of, tmp_path):
    fault = (
        "while word == 'w2' and not Path(folder, 'up').exists():\n"
        "        assert not Path(folder, 'down').exists()\n"
        "        time.sleep(0.01)"
    )
    trial = trial_of(fault=fault, training={"maxSteps": 2}, failurePolicy={"gracePeriodSeconds": 8})

    def preempt(pids):
        wait_for(lambda: len(stored_episodes(trial.folder, 2)) == 3, "the other row's episodes")
        os.kill(pids[0], signal.SIGTERM)
        (tmp_path / "down").touch()

    stopping = trial.attempt(1, 1, lambda pids: threading.Thread(target=preempt, args=(pids,)).start())
    assert stopping.outcome.kind == "Stopped"
    (tmp_path / "up").touch()
    trial.finish()
    assert [line["failedEpisodes"] for line in trial.metrics] == [0, 0]


def test_episodes_that_fail_are_left_out_of_their_groups(trial_of):
    fault = (
        "if (word, generation) == ('w0', 0): raise KeyError('no such order')\n"
        "    if (word, generation) == ('w0', 1): os._exit(3)\n"
        "    if (word, generation) == ('w1', 0): return 'good'\n"
        "    if word in ('w2', 'w3'): return float('nan')"
    )
    trial = trial_of(fault=fault)
    report = trial.finish().report
    first = stored_episodes(trial.folder, 1)
    assert [bool(episode.failure) for episode in first] == [True, True, False, True, False, False]
    assert first[2].advantage == 0
    assert [(line["failedEpisodes"], "reward" in line) for line in trial.metrics] == [(3, True), (6, False), (0, True)]
    assert_trained_on_its_episodes(trial)
    assert "KeyError: 'no such order'" in trial.log
    assert "tasks.jsonl, line 1, the agent raised KeyError" in notices(report)["EpisodesFailed"]


def notices(report):
    return {notice.reason: notice.message for notice in report.notices}


@pytest.mark.matrix
def test_an_episode_that_hangs_fails_alone(trial_of):
    fault = "while (word, generation) == ('w0', 0): pass"
    trial = trial_of(fault=fault, training={"maxSteps": 1}, rollouts={"episodeTimeoutSeconds": 15})
    trial.finish()
    failures = [episode.failure for episode in stored_episodes(trial.folder, 1)]
    assert "did not finish within 15 s" in failures[0]
    assert failures[1:] == [None] * 5


def test_an_agent_that_keeps_failing_ends_the_job_and_its_revival_tries_only_the_failed_again(trial_of, tmp_path):
    trial = trial_of(
        fault="assert word < 'w2' or not generation or Path(folder, 'up').exists(), 'down'", training={"maxSteps": 5}
    )
    ended = trial.attempt()
    assert (ended.outcome.kind, ended.outcome.reason, ended.report.checkpoint.step) == ("Invalid", "InvalidAgent", 3)
    assert "in each of the steps 2 to 4. For " in ended.outcome.message
    assert "AssertionError: down" in trial.log
    (tmp_path / "up").touch()
    trial.finish()
    assert episodes_begun(tmp_path) == sorted([*each_episode(range(10)), *itertools.product((6, 7), (1, 2))])
    assert [line["failedEpisodes"] for line in trial.metrics] == [0, 4, 4, 0, 0]


@pytest.mark.matrix
def test_an_agent_that_fails_throughout_the_first_step_can_be_corrected(trial_of):
    trial = trial_of(fault="1 / 0", training={"maxSteps": 1})
    outcome = trial.attempt(TWO).outcome
    assert (outcome.reason, outcome.message.partition(".")[0]) == (
        "InvalidAgent",
        "All episodes of the first step have failed",
    )
    trial.finish(grpo={"agent": agent()})
    assert trial.metrics[0]["failedEpisodes"] == 0


@pytest.mark.matrix
@pytest.mark.parametrize(("edit", "runs"), [({}, 1), ({"grpo": {"temperature": 0.7}}, 2)])
def test_episodes_outlast_a_failing_reward_but_not_an_edit_of_what_is_trained(trial_of, tmp_path, edit, runs):
    source = (
        "import os, time\n"
        "def reward(folder):\n"
        "    while not os.path.exists(folder + '/up'):\n"
        "        assert not os.path.exists(folder + '/down')\n"
        "        time.sleep(0.01)\n"
        "    return 1"
    )
    trial = trial_of(grpo={"rewards": [{"name": "judge", "source": source}]}, training={"maxSteps": 1})

    def fail_once_stored():
        wait_for(lambda: len(stored_episodes(trial.folder, 1)) == 6, "the stored episodes")
        (tmp_path / "down").touch()

    threading.Thread(target=fail_once_stored).start()
    assert trial.attempt().outcome.reason == "InvalidReward"
    (tmp_path / "up").touch()
    trial.finish(**edit)
    assert episodes_begun(tmp_path) == sorted(each_episode(range(2)) * runs)


@pytest.mark.matrix
def test_held_out_rows_get_one_episode_each_with_the_agents_own_sampling(trial_of, tmp_path):
    rows = [{"word": word, "folder": str(tmp_path), "prompt": "a"} for word in ("w20", "w20", "w21")]
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", rows))}]}
    trial = trial_of(data=data, training={"maxSteps": 1}, evaluation={"metrics": [{"name": "validJson"}]})
    evaluation = trial.finish(TWO).report.evaluation
    before, after = (stored_episodes(trial.folder, step, is_evaluation=True) for step in (0, 1))
    assert evaluation.baseline.loss == pytest.approx(-sum(episode.reward for episode in before) / 3)
    assert trial.metrics[0]["evalReward"] == pytest.approx(sum(episode.reward for episode in after) / 3)
    # The agent asks for a temperature of 0.
    assert after[0].completion_ids == after[1].completion_ids
    assert "validJson" in evaluation.metrics


@pytest.mark.matrix
def test_an_agent_that_never_calls_the_model_is_told_so(trial_of):
    trial = trial_of(grpo={"agent": {"source": "def episode(generation): return generation"}}, training={"maxSteps": 2})
    assert "No episode has called the model" in notices(trial.finish(TWO).report)["NoRewardSpread"]
    assert trial.curve == [(0, 0)] * 2
