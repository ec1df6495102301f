"""Runs attempts with `strategy.compile`, and reads what their ranks' compilers did."""

import json

from tests.support import compiling_rank


def watched(trial, *faults, cache=None):
    """Has the trial's ranks report, and plants `faults` of compiling_rank.py in them, each as a function and ranks.

    Without a `cache`, the ranks use the machine's, which saves later tests much of their compiling.
    """
    planted = [(fault.__name__, ranks) for fault, ranks in faults]
    trial.environment[compiling_rank.PLAN] = json.dumps({"folder": str(trial.storage), "faults": planted})
    if cache:
        trial.environment["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    return trial


def report_of(trial, rank=0):
    """Returns what the rank had compiled and imported by its last step or evaluation."""
    return json.loads((trial.storage / f"compiler-{rank}.json").read_text())


def compiled_steps(trial):
    return [line["compiled"] for line in trial.metrics]


def warnings_in(ended):
    return [notice.message for notice in ended.report.notices if notice.reason == "NotCompiled"]


def assert_stayed_compiled(trial, ended, ranks=1):
    assert (set(compiled_steps(trial)), warnings_in(ended)) == ({True}, []), trial.log
    for report in (report_of(trial, rank) for rank in range(ranks)):
        assert 1 <= report["graphs"] <= report["compilations"] <= 3, report
        assert report["graphs_before_the_loop"] == report["graphs"]
        assert report["compiled_backward_passes"] >= len(trial.metrics) - ended.report.resumption.step


def assert_went_on_uncompiled(trial, ended, reason):
    (warning,) = warnings_in(ended)
    assert reason in warning
    assert warning in trial.log
    assert trial.metrics[-1]["compiled"] is False
