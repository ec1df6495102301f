"""The warnings of a run that does not learn."""

import pytest

from finetune_api.spec import Spec
from finetune_worker.episodes.health import LearningWatch
from finetune_worker.run.episodes import Episode, SampledSequence


def warnings_after(steps, total_steps=100, gap=0.0, **grpo):
    fields = {"model": {"name": "m"}, "data": {"train": [{"path": "p"}]}, "method": "grpo"}
    spec, given = Spec.model_validate(fields | {"grpo": {"agent": {"external": True}, **grpo}}), []
    watch = LearningWatch(spec, total_steps, lambda *warning: given.append(warning))
    for groups in steps:
        watch.note_episodes(groups)
        watch.note_gap(gap)
    return given


def group(*rewards, same_text=False, **fields):
    sequences = [SampledSequence(ids=[1, 2], labels=[-100, 2], log_probs=[-1.0])]
    fields = {"group": 0, "row": 0, "where": "", "policy_step": 0, "sequences": sequences, "completions": 1} | fields
    return [
        Episode(
            **fields,
            generation=index,
            completion_ids=[0 if same_text else index],
            agent_reward=reward,
            reward=reward or 0,
            advantage=(reward or 0) - (rewards[0] or 0),
        )
        for index, reward in enumerate(rewards)
    ]


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([group(0, 0), group(0, 0)], "Every episode gets 0."),
        ([group(1, 1), group(2, 2)], "differ only between rows"),
        ([group(1, 1, same_text=True)], "Raise grpo.temperature"),
        ([group(None, None)], "Every reward is None"),
        ([group(1)], "Too many episodes fail"),
        ([group(0, 1, sequences=[])], "No episode has called the model"),
    ],
)
def test_steps_without_a_gradient_give_one_warning_with_the_likely_cause(groups, cause):
    ((reason, message),) = warnings_after([groups] * 7)
    assert (reason, cause in message) == ("NoRewardSpread", True)


def test_a_step_without_spread_now_and_then_is_no_cause_for_a_warning_unless_it_is_the_whole_run():
    flat, useful = [group(0, 0)], [group(0, 0), group(0, 1)]
    assert warnings_after([flat, flat, useful] * 3) == []
    assert [reason for reason, _ in warnings_after([flat], total_steps=1)] == ["NoRewardSpread"]


def test_completions_that_are_mostly_cut_off_name_the_limit():
    assert warnings_after([[group(0, 1, cut_off=1), group(0, 1)]] * 3) == []
    ((reason, message),) = warnings_after([[group(0, 1, cut_off=1)]] * 3, maxNewTokens=9)
    assert (reason, "grpo.maxNewTokens (9)" in message) == ("CompletionsCutOff", True)


def test_an_evaluation_whose_episodes_have_mostly_failed_does_not_count():
    given = []
    watch = LearningWatch(None, 1, lambda reason, _: given.append(reason))
    verdicts = [watch.accepts_evaluation(group(1, 1) + group(*[0] * failed, failure="raised")) for failed in (0, 2, 3)]
    assert (verdicts, given) == ([True, True, False], ["EpisodesFailed", "EvaluationSkipped"])


def test_a_large_gap_points_to_staleness_where_there_is_any():
    assert warnings_after([[group(0, 1)]] * 3, gap=0.04) == []
    ((reason, message),) = warnings_after([[group(0, 1)]] * 3, gap=0.5, maxStaleness=4)
    assert (reason, "lower grpo.maxStaleness" in message) == ("LogProbGap", True)
