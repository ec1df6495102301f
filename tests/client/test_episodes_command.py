"""`finetune episodes` shows what a run has stored."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from finetune_worker.run.episodes import Episode, Occasion, SampledSequence, write_part
from finetune_worker.storage.folder_store import FolderStore
from tests.releases.release import RELEASES

QUESTION = {"role": "user", "content": "What is in box 3?"}
CALL = {"id": "c1", "type": "function", "function": {"name": "open", "arguments": '{"box": 3}'}}
TOOL_USE = [
    {"role": "assistant", "content": None, "reasoning_content": "I have to look.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": [{"type": "text", "text": "a pear"}]},
]
SEQUENCE = SampledSequence(ids=[5, 6, 7], labels=[-100, 6, 7], log_probs=[-0.5, -0.25])


def episodes(*arguments):
    return CliRunner().invoke(app, ["episodes", *map(str, arguments)], catch_exceptions=False)


def episode(row, generation, reward=None, answer="No idea.", before=(), **fields):
    messages = [QUESTION, *before, {"role": "assistant", "content": answer}]
    advantage = None if reward is None else reward - 0.5
    known = {"messages": messages, "sequences": [SEQUENCE], "reward": reward, "advantage": advantage} | fields
    where = f"rows.jsonl, line {row + 1}"
    return Episode(group=row, row=row, where=where, generation=generation, policy_step=0, prompt_length=1, **known)


@pytest.fixture
def run(tmp_path):
    """Step 1 is complete, and step 2 is under way."""
    failure = {"failure": "raised KeyError: 'box'", "traceback": "Traceback:\nKeyError: 'box'\n"}
    step = [
        *(episode(4, generation, 0.5) for generation in range(2)),
        episode(2, 0, 0.25, "A fruit?"),
        episode(2, 1, 0.0, cut_off=1),
        episode(2, 2, 1.0, "A pear.\nRipe.", TOOL_USE, agent_reward=0.75, rewards={"short": 0.25, "other": None}),
        episode(2, 3, **failure),
    ]
    store = FolderStore(tmp_path)
    write_part(store, Occasion(1), 1, 0, step)
    write_part(store, Occasion(2), 1, 1, [episode(7, 0)])
    write_part(store, Occasion(0, is_evaluation=True), 1, 2, [episode(0, 0, 0.125, advantage=None)])
    return tmp_path


def test_the_most_varied_group_is_shown_with_its_best_and_worst_first(run):
    assert episodes(run).stdout.splitlines() == [
        "Step 1: 6 episodes in 2 groups, mean reward 0.45",
        "Failed and left out: 1. For the tracebacks, add --failed.",
        "     1  The agent raised KeyError: 'box'",
        "",
        "Row   Where                  Mean   Worst   Best   Failed",
        "4     rows.jsonl, line 5      0.5     0.5    0.5        0",
        "2     rows.jsonl, line 3   0.4167       0      1        1",
        "",
        "Row 2 (rows.jsonl, line 3)",
        "  user:        What is in box 3?",
        "",
        "Best: generation 2, reward 1 (agent 0.75, short 0.25), advantage +0.500, 2 tokens",
        "  reasoning:   I have to look.",
        '  tool call:   open({"box": 3})',
        "  tool result: a pear",
        "  assistant:   A pear.",
        "               Ripe.",
        "",
        "Worst: generation 1, reward 0, advantage -0.500, 2 tokens, 1 answer cut off",
        "  assistant:   No idea.",
        "",
        "Generation 0, reward 0.25, advantage -0.250, 2 tokens",
        "  assistant:   A fruit?",
        "",
        "For another group, add --row N. For every group, add --all.",
    ]
    flat = "Row 4 (rows.jsonl, line 5): all have the same reward"
    assert flat in episodes(run, "--all").stdout
    assert flat in (one := episodes(run, "--row", 4).stdout)
    assert "Best" not in one


def test_episodes_that_nothing_scores_are_shown_without_rewards(tmp_path):
    step = [episode(row, 0, 0.0, advantage=0.0, cut_off=row) for row in range(2)]
    write_part(FolderStore(tmp_path), Occasion(1), 1, 0, step)
    assert episodes(tmp_path).stdout.splitlines()[:10] == [
        "Step 1: 2 episodes in 2 groups",
        "",
        "Row   Where                Mean tokens   Cut off",
        "0     rows.jsonl, line 1             2         0",
        "1     rows.jsonl, line 2             2         1",
        "",
        "Row 0 (rows.jsonl, line 1)",
        "  user:        What is in box 3?",
        "",
        "Generation 0, 2 tokens",
    ]
    write_part(FolderStore(tmp_path), Occasion(2), 1, 1, [episode(0, 0, 0.0, rewards={"right": 0.0})])
    assert "mean reward 0" in episodes(tmp_path).stdout


def test_json_has_the_newest_complete_step_in_its_order_without_the_failed(run):
    found = json.loads(episodes(run, "-o", "json").stdout)
    assert [(each["row"], each["generation"]) for each in found] == [(4, 0), (4, 1), (2, 0), (2, 1), (2, 2)]
    assert found[2] == {
        **{"row": 2, "generation": 0, "reward": 0.25, "advantage": -0.25, "policyStep": 0, "step": 1, "group": 2},
        **{"where": "rows.jsonl, line 3", "agentReward": None, "rewards": {}, "promptLength": 1},
        "messages": [QUESTION, {"role": "assistant", "content": "A fruit?"}],
        "sequences": [{"ids": [5, 6, 7], "labels": [-100, 6, 7], "logProbs": [-0.5, -0.25]}],
    }
    unfinished = episodes(run, "--step", 2, "-o", "json")
    assert [(each["reward"], each["advantage"]) for each in json.loads(unfinished.stdout)] == [(None, None)]
    assert "Step 2 is not complete" in unfinished.stderr
    assert [each["reward"] for each in json.loads(episodes(run, "--eval", "-o", "json").stdout)] == [0.125]


def test_failed_episodes_come_with_their_tracebacks(run):
    assert "  traceback:   Traceback:\n               KeyError: 'box'\n" in episodes(run, "--failed").stdout
    (failed,) = json.loads(episodes(run, "--failed", "-o", "json").stdout)
    assert (failed["generation"], failed["failure"]) == (3, "raised KeyError: 'box'")


def test_a_models_text_cannot_act_on_the_terminal_or_pass_for_a_heading(tmp_path):
    text = "\x1b]0;title\x07[bold]x[/bold]\r\ud800\nBest: generation 9"
    odd = [{"role": "\x1b[2J\nrole", "content": {"a": 1}, "tool_calls": ["call", {"function": {"name": "\x1b"}}]}]
    stored = [episode(0, 0, 1.0, text, odd), episode(0, 1, failure=text, traceback=text)]
    write_part(FolderStore(tmp_path), Occasion(1), 1, 0, stored)
    for shown in (episodes(tmp_path).stdout, episodes(tmp_path, "--failed").stdout):
        assert r"\x1b]0;title\x07[bold]x[/bold]\r\ud800" in shown
        assert "\x1b" not in shown
        assert "\nBest" not in shown
    assert json.loads(episodes(tmp_path, "-o", "json").stdout)[0]["messages"][-1]["content"] == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 5], "every tenth before them. It has: 1 to 2, 10."),
        (["--step", 11], "has not come that far"),
        (["--step", 0], "counts its steps from 1"),
        (["--step", 1, "--eval"], "no episodes of an evaluation after that step. It has: 0."),
        (["--step", 1, "--row", 3], "step 1 has no episodes of that row. Its rows are 2, 4."),
    ],
)
def test_what_a_run_does_not_have_is_refused_with_what_it_has(run, arguments, message):
    write_part(FolderStore(run), Occasion(10), 1, 3, [episode(0, 0, 1.0)])
    result = episodes(run, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("grpo", "an earlier release trained it"),
        ("sft", "trained with sft, which has no episodes"),
        ("", "is no run folder"),
    ],
)
def test_a_run_without_episodes_says_why(folder, message):
    result = episodes(RELEASES[0].storage / folder)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.slow
def test_the_command_loads_no_heavy_library(run):
    absent = "import sys; sys.modules.update(dict.fromkeys(['torch', 'transformers', 'openai', 'kubernetes']))"
    command = [sys.executable, "-c", f"{absent}; from finetune_client.cli.main import app; app()", "episodes", run]
    assert subprocess.run(command, capture_output=True, text=True).stdout.startswith("Step 1:")
