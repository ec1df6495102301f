"""Real ranks, really stopped and killed, go on as if nothing had happened."""

import json
import shutil
import signal

import pytest
from safetensors.torch import load_file

from tests.support.cases import first_of_kind, in_matrix
from tests.support.reference import assert_parity, assert_same_run, plain_curve
from tests.support.trial import TWO, Trial, send

pytestmark = pytest.mark.gpu

# Five steps to an epoch, so step 7 is in the second shuffled one.
TRAINING = {"maxSteps": 20, "warmupSteps": 2, "weightDecay": 0.1}
LORA = {"rank": 2, "dropout": 0.2}


@pytest.mark.parametrize(
    ("engine", "nodes", "lora"),
    [
        in_matrix("ddp", 3, LORA, id="ddp-3-lora"),
        first_of_kind("fsdp", 2, None, id="fsdp-2-full"),
        in_matrix("fsdp", 1, LORA, id="fsdp-1-lora"),
        in_matrix("ddp", 1, None, id="ddp-1-full"),
        in_matrix("fsdp", 3, LORA, id="fsdp-3-lora"),
    ],
)
def test_stopped_and_then_killed_it_equals_the_undisturbed_run(make_trial, engine, nodes, lora):
    undisturbed, trial = (make_trial(training=TRAINING, lora=lora, strategy={"type": engine}) for _ in range(2))
    undisturbed.finish(nodes)

    stopped = trial.attempt(nodes, 2, send(signal.SIGTERM, rank=nodes - 1))
    assert stopped.outcome.kind == "Stopped"
    assert stopped.report.checkpoint.step == len(trial.metrics) < 11

    killed = trial.attempt(nodes, 12, send(signal.SIGKILL, rank=nodes - 1), checkpoint={"everySteps": 4})
    assert killed.report.resumption.step == stopped.report.checkpoint.step
    assert killed.outcome.message.startswith(f"Rank {nodes - 1} was killed by SIGKILL")

    reached = len(trial.metrics)
    resumption = trial.finish(nodes).report.resumption
    assert resumption.reached_step == reached
    # Under ddp a survivor has saved, and it may have finished a step that rank 0 did not.
    assert resumption.step >= reached if engine == "ddp" and nodes > 1 else 0 < resumption.step <= reached
    assert_same_run(trial, undisturbed)


def test_the_models_own_dropout_resumes_too(make_trial, tiny_model):
    undisturbed, trial = (make_trial(tiny_model(attention_dropout=0.3)) for _ in range(2))
    undisturbed.finish(TWO)
    trial.run_until(3, TWO)
    trial.finish(TWO)
    assert_same_run(trial, undisturbed)


@pytest.mark.parametrize("lora", [in_matrix(None, id="full"), in_matrix({"rank": 2}, id="lora")])
def test_a_checkpoint_from_fsdp_at_2_resumes_under_ddp_at_1_and_fsdp_at_3(make_trial, tmp_path, lora):
    trial = make_trial(data={"shuffle": False}, training=TRAINING, lora=lora)
    trial.run_until(7, 2, strategy={"type": "fsdp"})
    for engine, nodes in (("ddp", 1), ("fsdp", 3)):
        copy = Trial(shutil.copytree(trial.storage, tmp_path / engine), None, None, **trial.settings)
        assert copy.finish(nodes, strategy={"type": engine}).report.resumption.step == 7
        assert_parity(copy.curve, plain_curve(trial.spec()))


def test_the_rows_of_a_shuffled_step_do_not_depend_on_the_size(make_trial):
    one, three = make_trial(), make_trial()
    one.finish(1)
    three.finish(3)
    assert [line["tokens"] for line in one.metrics] == [line["tokens"] for line in three.metrics]
    assert_parity(three.curve, one.curve)


def test_steps_and_writers_9_and_10_sort_as_numbers(make_trial):
    trial = make_trial(training={"maxSteps": 12})
    trial.run_until(10)
    newest = trial.checkpoints[-1]
    for writer in (9, 10):
        shutil.copytree(newest, newest.with_name(f"step-00000010-{writer}"))
    loaded = []
    trial.finish(on_report=lambda report: loaded.extend([report.checkpoint.uri] if report.checkpoint else []))
    assert loaded[0].endswith("step-00000010-10")


def flip_a_bit(path, place):
    data = bytearray(path.read_bytes())
    data[int(len(data) * place)] ^= 1
    path.write_bytes(data)


LAST_SHARD = f"rank-{TWO - 1:05}.safetensors"
DAMAGE = [
    in_matrix(LAST_SHARD, lambda path: path.write_bytes(path.read_bytes()[:-1]), id="truncated"),
    first_of_kind(LAST_SHARD, lambda path: flip_a_bit(path, 0.9), id="flipped-value"),
    in_matrix("rank-00000.safetensors", lambda path: flip_a_bit(path, 0.001), id="flipped-header"),
    in_matrix("rank-00000.safetensors", lambda path: path.unlink(), id="missing"),
    first_of_kind("manifest.json", lambda path: flip_a_bit(path, 0.5), id="flipped-manifest"),
    in_matrix("manifest.json", lambda path: path.write_bytes(b""), id="empty-manifest"),
    in_matrix("metrics.jsonl", lambda path: flip_a_bit(path, 0.5), id="flipped-metrics"),
]


@pytest.fixture(scope="module")
def stopped_at_4(make_trial):
    """And the same run undisturbed."""
    trial, undisturbed = (make_trial(strategy={"type": "fsdp"}) for _ in range(2))
    trial.run_until(4, TWO)
    undisturbed.finish(TWO)
    return trial, undisturbed


@pytest.fixture
def stopped(stopped_at_4, tmp_path):
    original = stopped_at_4[0]
    return Trial(shutil.copytree(original.storage, tmp_path / "copy"), None, None, **original.settings)


@pytest.mark.parametrize(("file", "damage"), DAMAGE)
def test_a_damaged_checkpoint_is_skipped_with_a_warning(stopped, stopped_at_4, file, damage):
    damage(stopped.checkpoints[-1] / file)
    report = stopped.finish(TWO).report
    assert report.resumption.step == 3
    assert f"step-00000004-1 is damaged: {file}" in report.warning
    assert report.warning in stopped.log
    assert [path.name for path in stopped.checkpoints] == ["step-00000003-1", "step-00000008-2"]
    assert_same_run(stopped, stopped_at_4[1])


def test_with_no_checkpoint_whole_it_fails_instead_of_starting_again(stopped):
    checkpoints, metrics = stopped.checkpoints, stopped.metrics
    for checkpoint in checkpoints:
        flip_a_bit(checkpoint / "rank-00000.safetensors", 0.9)
    outcome = stopped.attempt(TWO).outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "CheckpointsDamaged")
    assert (stopped.checkpoints, stopped.metrics) == (checkpoints, metrics)

    shutil.rmtree(stopped.folder / "checkpoints")
    assert "all are gone" in stopped.attempt(1, assignment={"has_checkpoint": True}).outcome.message


def test_only_the_newest_checkpoints_are_kept_and_unfinished_ones_are_swept(stopped):
    (stopped.folder / "checkpoints/step-00000005-1").mkdir()
    stopped.finish(TWO, checkpoint={"everySteps": 1, "keep": 3})
    assert [path.name for path in stopped.checkpoints] == [f"step-0000000{step}-2" for step in (6, 7, 8)]


def test_attempts_that_each_save_once_do_not_pile_checkpoints_up(stopped):
    stopped.finish(TWO, checkpoint={"keep": 3})
    assert [path.name for path in stopped.checkpoints] == ["step-00000003-1", "step-00000004-1", "step-00000008-2"]


def test_a_checkpoint_is_safetensors_and_json(stopped):
    checkpoint = stopped.checkpoints[-1]
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    stored = {key: tensor for path in checkpoint.glob("*.safetensors") for key, tensor in load_file(path).items()}
    assert {path.suffix for path in checkpoint.iterdir()} == {".json", ".jsonl", ".safetensors"}
    assert len(stored) == sum(len(tensor["boxes"]) for tensor in manifest["tensors"].values())
    assert stored["exp_avg/model.norm.weight@0"].shape == (32 // TWO,)
    assert manifest["runId"] == json.loads((stopped.folder / "run.json").read_text())["runId"]


def test_it_saves_by_the_clock(make_trial):
    trial = make_trial(training={"maxSteps": 10**6}, checkpoint={"everySeconds": 1})
    reports = []
    # After a kill, metrics.jsonl may lack the last steps.
    ended = trial.attempt(TWO, lambda report: report.checkpoint, send(signal.SIGTERM), on_report=reports.append)
    saved = trial.metrics[next(report.checkpoint.step for report in reports if report.checkpoint) - 1]
    assert saved["time"] - ended.report.resumption.time > 0.9


def test_an_fp16_overflow_skips_the_update_and_its_scale_survives_a_resume(make_trial, tiny_model):
    model = tiny_model(initializer_range=1.0)
    undisturbed, trial = (make_trial(model, training=TRAINING, strategy={"precision": "fp16"}) for _ in range(2))
    undisturbed.finish()
    norms = [norm for _, norm in undisturbed.curve]
    assert norms[0] is None
    assert norms[-1] is not None

    trial.run_until(2)
    trial.finish()
    assert_same_run(trial, undisturbed)
