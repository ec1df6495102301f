"""`finetune export`, on run folders that real ranks have written."""

import shutil

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from tests.support.trial import TWO


def export(*arguments):
    result = CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stderr


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def finished(make_trial, tiny_model):
    trial = make_trial(
        model={"path": "base"},
        data={"evalFraction": 0.2},
        lora={},
        strategy={"type": "fsdp"},
        checkpoint={"keep": 3},
        evaluation={"everySteps": 3},
        output={"merge": True, "snapshotEverySteps": 3},
    )
    shutil.copytree(tiny_model(), trial.storage / "base")
    trial.finish(TWO)
    return trial


@pytest.mark.parametrize(
    ("arguments", "same_as"), [((), "model"), (("--merge",), "merged"), (("--step", 3), "snapshots/step-00000003")]
)
def test_it_makes_what_the_job_makes_and_leaves_the_run_folder_alone(finished, tmp_path, arguments, same_as):
    before = contents(finished.folder)
    assert export(finished.folder, "--to", tmp_path / "new/out", *arguments)[0] == 0
    made, expected = contents(tmp_path / "new/out"), contents(finished.folder / same_as)
    assert made.keys() == expected.keys()
    # A snapshot's card may be older than its evaluation.
    assert {name for name in made if made[name] != expected[name]} <= {"README.md"}
    assert b"| Held-out loss |" in made["README.md"]
    assert contents(finished.folder) == before


def test_best_goes_by_the_evaluation_loss(finished, tmp_path):
    best = min((line for line in finished.metrics if "evalLoss" in line), key=lambda line: line["evalLoss"])["step"]
    assert export(finished.folder, "--to", tmp_path, "--best") == (0, f"The model of step {best} is in {tmp_path}.\n")


def test_a_base_model_that_has_moved_is_found_beside_the_folder_or_asked_for(finished, tiny_model, tmp_path):
    shutil.copytree(finished.folder, copy := tmp_path / "claim/job")
    (finished.storage / "base").rename(tmp_path / "base")
    try:
        code, said = export(copy, "--to", tmp_path / "a")
        assert (code, "no such folder" in said, "--model" in said) == (1, True, True)
        code, said = export(copy, "--to", tmp_path / "a", "--model", tiny_model(attention_dropout=0.2))
        assert (code, "is not the model that the run started from" in said) == (1, True)
        assert export(copy, "--to", tmp_path / "a", "--model", tmp_path / "base")[0] == 0
        shutil.copytree(tmp_path / "base", tmp_path / "claim/base")
        assert export(copy, "--to", tmp_path / "b")[0] == 0
    finally:
        (tmp_path / "base").rename(finished.storage / "base")


def test_what_cannot_be_exported_is_refused_and_nothing_is_overwritten(finished, tmp_path):
    (tmp_path / "mine").write_text("mine")
    for arguments, cause in (
        ((finished.folder, "--to", tmp_path), "is not empty"),
        ((finished.folder, "--to", tmp_path / "mine"), "is a file"),
        ((finished.folder, "--to", tmp_path / "out", "--step", 4), "these steps only: 3, 6, 8."),
        ((tmp_path / "nowhere", "--to", tmp_path / "out"), "has no run.json"),
    ):
        code, said = export(*arguments)
        assert (code, cause in said) == (2, True), said
    assert contents(tmp_path) == {"mine": b"mine"}


def test_a_damaged_checkpoint_gives_no_model(finished, tmp_path):
    shutil.copytree(finished.folder, copy := tmp_path / "job")
    for file in copy.glob("checkpoints/*8-1/*.safetensors"):
        file.write_bytes(bytes(file.stat().st_size))
    code, said = export(copy, "--to", tmp_path / "out")
    assert (code, "wrong checksum" in said, contents(tmp_path / "out")) == (1, True, {})
