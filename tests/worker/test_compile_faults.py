"""Whatever goes wrong with `strategy.compile`, the job trains on with the right results, and says why."""

import os
import shlex

import pytest

from tests.support import compiling_rank as faults
from tests.support.compiling import (
    assert_stayed_compiled,
    assert_went_on_uncompiled,
    compiled_steps,
    report_of,
    warnings_in,
    watched,
)
from tests.support.reference import assert_parity, plain_curve
from tests.support.trial import NAME

pytestmark = [pytest.mark.matrix, pytest.mark.timeout(1800)]

SETTINGS = {"data": {"shuffle": False}, "training": {"maxSteps": 4}}
STRATEGY = {"type": "ddp", "compile": True, "microBatchTokens": 150}
HANG_SECONDS = 10


@pytest.fixture
def trial(make_trial):
    return watched(make_trial(strategy=STRATEGY, **SETTINGS))


def with_compiler(trial, folder, script):
    """Puts a script in the place of g++."""
    (folder / "g++").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "g++").chmod(0o755)
    trial.environment["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (faults.has_no_compiler, "on rank 1 the compiler raised InvalidCxxCompiler"),
        (faults.computes_wrong_gradients, "on rank 1 a compiled layer's output or gradients differ"),
    ],
    ids=["no-compiler", "gradients"],
)
def test_a_fault_on_one_sharded_rank_leaves_all_uncompiled(trial, fault, reason):
    ended = watched(trial, (fault, [1])).finish(2, strategy={"type": "fsdp"})
    assert_went_on_uncompiled(trial, ended, reason)
    assert report_of(trial, 0)["compiled_backward_passes"] == 0 < report_of(trial, 0)["graphs"]
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (faults.evaluates_wrongly, "because compiled log-probabilities differ"),
        (faults.has_compiling_turned_off, "torch.compile has been turned off"),
    ],
    ids=["log-probabilities", "turned-off"],
)
def test_a_compiler_that_does_not_do_its_work_is_found_out(trial, fault, reason):
    assert_went_on_uncompiled(trial, watched(trial, (fault, [0])).finish(), reason)
    assert not (trial.folder / "compiled").exists()


def test_layers_of_too_many_kinds_stop_at_three_compilations(make_trial, tiny_model):
    model = tiny_model("smollm3", no_rope_layers=[1, 0])
    trial = watched(make_trial(model, strategy=STRATEGY, **SETTINGS))
    assert_went_on_uncompiled(trial, trial.finish(), "more than 3 compilations")
    assert report_of(trial)["graphs"] == 3


def test_a_slow_compiler_is_no_hang(trial, tmp_path):
    mark = shlex.quote(str(tmp_path / "has-slept"))
    with_compiler(trial, tmp_path, f"mkdir {mark} && sleep {2 * HANG_SECONDS}; exit 1")
    ended = trial.finish(failurePolicy={"hangTimeoutSeconds": HANG_SECONDS})
    assert_went_on_uncompiled(trial, ended, "the compiler raised")
    assert (tmp_path / "has-slept").exists()


def test_a_compiler_that_never_ends_is_given_up(trial, tmp_path):
    with_compiler(trial, tmp_path, "exec tail --pid $PPID -f /dev/null")
    ended = watched(trial, (faults.gives_up_after_two_seconds, [0])).finish()
    assert_went_on_uncompiled(trial, ended, "did not finish within 2 s")
    assert_parity(trial.curve, plain_curve(trial.spec()))


def test_an_order_to_stop_does_not_wait_for_the_compiler(trial, tmp_path):
    with_compiler(trial, tmp_path, "kill -TERM $PPID; exec tail --pid $PPID -f /dev/null")
    assert trial.attempt().outcome.kind == "Stopped"


def test_after_an_error_in_mid_run_the_next_attempt_is_uncompiled_and_no_step_is_lost(trial):
    outcome = watched(trial, (faults.fails_in_the_backward_pass_of_step_3, [0])).attempt().outcome
    assert (outcome.kind, outcome.reason) == ("Waiting", "CompiledCodeFailed"), "a kind that spends no failure"

    assert_went_on_uncompiled(trial, trial.finish(), "raised ArithmeticError: planted in an earlier attempt")
    assert compiled_steps(trial) == [True, True, False, False]
    assert_parity(trial.curve, plain_curve(trial.spec()))


def test_an_error_elsewhere_is_not_blamed_on_compiled_code(trial):
    trial.sabotage({"on": "training step 2", "do": "raise"})
    assert trial.attempt().outcome.reason == "Crashed"
    assert not list(trial.folder.glob("compiled/*failed*"))


def test_a_call_that_no_graph_suits_runs_uncompiled_and_the_next_compiled(trial):
    ended = watched(trial, (faults.breaks_a_guard_in_step_3, [1])).finish(2)
    assert compiled_steps(trial) == [True, True, False, True]
    assert ["no compiled graph suits them" in warning for warning in warnings_in(ended)] == [True]
    assert report_of(trial, 1)["compilations"] == 2
    assert_parity(trial.curve, plain_curve(trial.spec()))


def test_a_damaged_cache_is_made_anew_and_a_run_may_begin_uncompiled(trial):
    trial.run_until(1, strategy={"compile": False})
    trial.run_until(2)
    (archive,) = (trial.folder / "compiled").iterdir()
    damaged = bytearray(archive.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    archive.write_bytes(damaged)

    trial.finish()
    assert compiled_steps(trial) == [False, True, True, True]
    assert "cannot be loaded, and is made anew" in trial.log
    assert archive.read_bytes() != damaged
    assert_parity(trial.curve, plain_curve(trial.spec()))


def test_the_cache_outlives_an_attempt_in_a_bucket(make_trial, bucket, tmp_path):
    trial = watched(make_trial(storage={"uri": bucket.uri}, strategy=STRATEGY, **SETTINGS))
    trial.environment |= bucket.environment
    trial.sabotage({"on": "training step 1", "do": "die"})
    trial.attempt()
    trial.sabotage()

    ended = watched(trial, cache=tmp_path / "another-node").finish()
    bucket.fetch(f"default/{NAME}", trial.folder)
    assert_stayed_compiled(trial, ended)
    assert (report_of(trial)["cache_hits"], report_of(trial)["cache_misses"]) == (2, 0)
