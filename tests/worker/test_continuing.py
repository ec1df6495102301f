"""continueFrom with real ranks: more steps, other data, another method, and what is refused."""

import json
import shutil
import signal

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from finetune_operator.manifests.merge import merge
from tests.releases.release import RELEASES
from tests.releases.test_run_folders import files_in, trial_on
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.jobs import manifest as job_manifest
from tests.support.models import CHAT_TEMPLATE, chats, pairs, prompts, write_rows
from tests.support.trial import send

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.preload(*ENGINE_MODULES)]

CONSTANT = {"schedule": "constant", "learningRate": 3e-3}
LETTERS = {"name": "letters", "source": "reward = lambda completion: sum(map(str.isalpha, completion))"}
GRPO = {"generations": 3, "maxNewTokens": 6, "beta": 0.5, "rewards": [LETTERS]}
METHODS = {
    "sft": (chats(22), {}),
    "dpo": (pairs(22), {"method": "dpo"}),
    "grpo": (prompts(22), {"method": "grpo", "grpo": GRPO}),
}


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    files = {method: write_rows(folder / f"{method}.jsonl", rows) for method, (rows, _) in METHODS.items()}

    def make(steps, parent=None, method="sft", model=None, training=None, **spec):
        continued = {"continueFrom": {"path": str(parent.folder)}} if parent else {}
        training = CONSTANT | {"maxSteps": steps} | (training or {})
        return make_trial(model, files[method], training=training, **continued | METHODS[method][1] | spec)

    return make


def finished(trial, nodes=1, **edits):
    trial.finish(nodes, **edits)
    return trial


@pytest.fixture(scope="module")
def parent(trial_of):
    return finished(trial_of(3, lora={}, checkpoint={"everySteps": 2}))


def assert_same_curve(got, expected):
    assert [value for pair in got for value in pair] == pytest.approx(
        [value for pair in expected for value in pair], rel=2e-4, abs=1e-5
    )


def manifest(trial):
    return json.loads((trial.checkpoints[-1] / "manifest.json").read_text())


@pytest.mark.parametrize(
    ("method", "lora", "strategy"),
    [
        first_of_kind("sft", None, {"type": "fsdp"}, id="sft-fsdp"),
        in_matrix("sft", {}, {"type": "deepspeed"}, id="sft-lora-deepspeed"),
        in_matrix("sft", None, {"type": "megatron", "parallelism": {"tensor": 2}}, id="sft-megatron"),
        in_matrix("sft", None, {"type": "megatron-fsdp"}, id="sft-megatron-fsdp"),
        in_matrix("dpo", {}, {"type": "ddp"}, id="dpo-lora-ddp"),
        in_matrix("grpo", None, {"type": "fsdp"}, id="grpo-fsdp"),
    ],
)
def test_some_steps_and_some_more_equal_them_all(trial_of, method, lora, strategy):
    whole, first = (finished(trial_of(steps, method=method, lora=lora)) for steps in (8, 3))
    before = files_in(first.folder)
    second = trial_of(8, first, method, lora=lora, strategy=strategy)
    report = second.run_until(5, nodes=2).report
    assert (report.resumption.step, files_in(first.folder)) == (3, before)
    shutil.rmtree(first.folder)
    report = second.finish(2).report
    assert [line["step"] for line in second.metrics] == [4, 5, 6, 7, 8]
    assert_same_curve(second.curve, whole.curve[3:])
    assert (report.tokens, manifest(second)["updates"]) == (sum(line["tokens"] for line in second.metrics), 8)


@pytest.mark.parametrize(
    ("method", "strategy"),
    [
        first_of_kind("dpo", {"type": "ddp"}, id="dpo-ddp"),
        in_matrix("dpo", {"type": "deepspeed", "deepspeed": {"stage": 3}}, id="dpo-zero-3"),
        in_matrix("dpo", {"type": "megatron"}, id="dpo-megatron"),
        in_matrix("dpo", {"type": "megatron-fsdp"}, id="dpo-megatron-fsdp"),
        in_matrix("dpo", {"type": "fsdp"}, id="dpo-fsdp"),
    ],
)
def test_another_method_starts_as_a_new_job_on_the_parents_model_and_its_children_keep_that_reference(
    trial_of, method, strategy
):
    sft = finished(trial_of(3))
    fresh = finished(trial_of(6, method=method, model=sft.folder / "model"))
    chain = [sft]
    for steps in (5, 7, 9):
        chain.append(finished(trial_of(steps, chain[-1], method, strategy=strategy), nodes=1 + (steps == 5)))
    assert_same_curve([pair for trial in chain[1:] for pair in trial.curve], fresh.curve)


@pytest.mark.matrix
def test_grpo_after_sft_measures_its_penalty_from_the_fork_also_after_a_resume(trial_of):
    sft = finished(trial_of(3))
    undisturbed, resumed = finished(trial_of(7, sft, "grpo")), trial_of(7, sft, "grpo")
    resumed.run_until(5)
    resumed.finish()
    penalties = [line["kl"] for line in resumed.metrics]
    assert (penalties[0], penalties[-1] > 1e-5) == (pytest.approx(0, abs=1e-9), True)
    assert resumed.curve == undisturbed.curve


def test_new_data_starts_its_epochs_and_the_schedule_spans_the_jobs_own_steps(trial_of, parent, tmp_path):
    rows = str(write_rows(tmp_path / "new.jsonl", chats(20, seed=5)))
    training = {"maxSteps": None, "epochs": 1, "schedule": "linear", "warmupRatio": 0.25, "learningRate": 3e-3}
    spec = {"lora": {}, "training": training, "data": {"train": [{"path": rows}], "eval": [{"path": rows}]}}
    child = trial_of(None, parent, continueFrom={"path": str(parent.folder), "step": 2}, **spec)
    report = child.finish().report
    assert {line["step"]: line["learningRate"] for line in child.metrics} == pytest.approx(
        {3: 0, 4: 3e-3, 5: 2e-3, 6: 1e-3}
    )
    unrelated = trial_of(None, **spec)
    assert report.evaluation.baseline.loss < unrelated.finish().report.evaluation.baseline.loss
    assert [line["tokens"] for line in child.metrics] == [line["tokens"] for line in unrelated.metrics]


@pytest.mark.matrix
def test_the_same_data_counts_its_epochs_from_the_parents_start_and_a_job_is_found_by_name(trial_of, parent):
    child = trial_of(None, lora={"dropout": 0.1}, continueFrom={"job": "first"}, training={"epochs": 2})
    shutil.copytree(parent.folder, child.storage / "first")
    child.sabotage({"on": "training step 4", "do": "block"})
    stopped = child.attempt(
        1, lambda report: report.resumption, send(signal.SIGTERM), failurePolicy={"gracePeriodSeconds": 4}
    )
    assert (stopped.outcome.kind, child.checkpoints) == ("Stopped", [])
    child.sabotage()
    assert child.finish().report.progress.total_steps == 10
    shutil.rmtree(child.storage / "first")
    shutil.copytree(finished(trial_of(1, lora={})).folder, child.storage / "first")
    assert "it continues another run" in child.attempt().outcome.message


@pytest.mark.parametrize(
    ("edits", "words"),
    [
        first_of_kind({"lora": {"rank": 4}}, "lora.rank is 16 there and 4 here", id="rank"),
        in_matrix({"lora": None}, "there and absent here", id="no-adapter"),
        in_matrix({"training": {"maxSteps": 3}}, "no step left to do: training.maxSteps", id="no-steps"),
        in_matrix({"continueFrom": {"step": 1}}, "checkpoints of these steps only: 2, 3", id="step"),
        in_matrix({"continueFrom": {"path": "nowhere"}}, "there is no run that has finished a step", id="path"),
    ],
)
def test_what_cannot_be_continued_is_refused_with_the_reason(trial_of, parent, edits, words):
    child = trial_of(6, parent, lora={})
    child.settings = merge(child.settings, edits)
    outcome = child.attempt().outcome
    assert (outcome.reason, words in outcome.message) == ("InvalidParent", True), outcome


@pytest.mark.matrix
def test_a_corrected_template_is_used_and_rows_that_the_parent_saw_are_pointed_out(trial_of, tmp_path):
    (template := tmp_path / "t.jinja").write_text(CHAT_TEMPLATE)
    model = {"model": {"chatTemplateFrom": {"path": str(template)}}}
    first = finished(trial_of(1), **model)
    template.write_text(f"Be brief. {CHAT_TEMPLATE}")
    second = trial_of(2, first, data={"evalFraction": 0.2})
    (notice,) = second.finish(**model).report.notices
    assert "The parent has trained on rows that this job holds out" in notice.message
    assert (second.folder / "model/chat_template.jinja").read_text().startswith("Be brief.")


@pytest.mark.matrix
def test_a_parent_whose_storage_is_mounted_elsewhere_lends_its_model_and_data(make_trial, tiny_model, tmp_path):
    first = make_trial("base", "rows.jsonl", training={"maxSteps": 1})
    shutil.copytree(tiny_model(), first.storage / "base")
    write_rows(first.storage / "rows.jsonl", chats(9))
    first.finish()
    first.storage.rename(tmp_path / "mount")
    second = make_trial("base", "rows.jsonl", continueFrom={"path": str(tmp_path / "mount/trial")})
    second.run_until(3)
    assert second.finish().report.progress.step == 8


@pytest.mark.matrix
def test_another_model_and_a_damaged_checkpoint_are_refused(trial_of, parent, tiny_model, tmp_path):
    assert (
        "not the one that it started from"
        in trial_of(6, parent, model=tiny_model(seed=1), lora={}).attempt().outcome.message
    )
    shutil.copytree(parent.folder, tmp_path / "copy")
    file = max(tmp_path.glob("copy/checkpoints/*/*.safetensors"))
    file.write_bytes(file.read_bytes()[:-4] + b"1234")
    outcome = trial_of(6, lora={}, continueFrom={"path": str(tmp_path / "copy")}).attempt().outcome
    assert f"{file.parent} is damaged" in outcome.message


@pytest.mark.parametrize(
    ("release", "name"),
    [
        (first_of_kind if name == "sft" else in_matrix)(release, name, id=f"{release}-{name}")
        for release in RELEASES
        for name in ("sft", "dpo", "grpo")
    ],
)
def test_a_releases_run_is_continued_as_it_would_resume_even_with_its_data_gone(make_trial, release, name):
    resumed, child = (trial_on(release, name, make_trial) for _ in range(2))
    step = resumed.finish().report.resumption.step
    child.folder.rename(child.storage / "first")
    for source in child.spec().data.train:
        (child.storage / source.path).unlink()
    child.settings["continueFrom"] = {"job": "first", "step": step}
    child.run_until(step + 1)
    child.finish()
    # The later steps differ, since the schedule starts again.
    assert_same_curve(child.curve[:1], resumed.curve[step : step + 1])
    assert [line["step"] for line in child.metrics] == [line["step"] for line in resumed.metrics[step:]]


def test_check_counts_the_steps_as_the_run_would_and_refuses_what_it_would(trial_of, parent, tmp_path):
    def check(**edits):
        spec = merge(trial_of(None, parent, lora={}).settings, edits)
        (tmp_path / "job.yaml").write_text(json.dumps({**job_manifest(), "spec": spec}))
        return CliRunner().invoke(app, ["check", str(tmp_path / "job.yaml"), "-o", "json"])

    assert json.loads(check(training={"seed": 1}).stdout)["steps"] == 3 + 5
    assert "lora.rank is 16 there and 4 here" in check(lora={"rank": 4}).stderr
    elsewhere = check(continueFrom={"path": None, "job": "on-a-cluster"})
    assert (elsewhere.exit_code, "as if it had no continueFrom" in elsewhere.stderr) == (0, True)
    text = {"eval": [{"path": str(write_rows(tmp_path / "text.jsonl", [{"text": "a b"}]))}]}
    refused = check(continueFrom=None, data=text, evaluation={"metrics": [{"name": "exactMatch"}]})
    assert "the row is plain text" in refused.stderr
