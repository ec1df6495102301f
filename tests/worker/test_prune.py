"""`finetune prune` frees what a finished run no longer needs, and nothing else."""

import json
import shutil
from functools import partial

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from finetune_worker.commands.prune import plan_pruning
from finetune_worker.storage.folder_store import FolderStore
from tests.releases.release import RELEASES
from tests.support.models import write_rows

SETTINGS = {
    "lora": {},
    "training": {"maxSteps": 4, "learningRate": 0.02, "schedule": "constant"},
    "checkpoint": {"keep": 4},
    "evaluation": {"everySteps": 1, "metrics": [{"name": "exactMatch"}], "maxNewTokens": 2},
    "output": {"snapshotEverySteps": 2},
}


def finetune(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in (folder / "checkpoints").iterdir())


def best_step(folder):
    return json.loads((folder / "result.json").read_text())["evaluation"]["best"]["step"]


@pytest.fixture(scope="module")
def make_run(make_trial, tmp_path_factory):
    """The held-out answers are unlike those that are learnt, so the evaluation loss is lowest before the last step."""
    folder = tmp_path_factory.mktemp("rows")
    data = {
        split: [{"path": str(write_rows(folder / split, [{"prompt": "?", "completion": answer}] * 5))}]
        for split, answer in {"train": "a" * 30, "eval": "0123456789BCDEFGHIJKLMNOPQRSTUVWXYZ"}.items()
    }
    return partial(make_trial, data=data, **SETTINGS)


@pytest.fixture(scope="module")
def finished(make_run):
    (trial := make_run()).finish()
    assert (steps_in(trial.folder), best_step(trial.folder) < 4) == ([1, 2, 3, 4], True)
    return trial


@pytest.fixture
def copy(finished, make_run):
    trial = make_run()
    shutil.copytree(finished.folder, trial.folder)
    return trial


def test_only_other_checkpoints_tokens_and_kernels_go_and_their_size_is_reported(copy):
    (copy.folder / "data/mine.json").write_text("{}")
    (copy.folder / "compiled").mkdir()
    (copy.folder / "compiled/0123456789abcdef.zip").write_text("kernels")
    before = contents(copy.folder)
    (planned,) = json.loads(finetune("prune", copy.folder, "--dry-run", "-o", "json").stdout)
    assert contents(copy.folder) == before
    (report,) = json.loads(finetune("prune", copy.folder, "-o", "json").stdout)
    after = contents(copy.folder)
    gone = before.keys() - after.keys()
    assert after.items() <= before.items()
    assert {name.partition("/")[0] for name in gone} == {"checkpoints", "compiled", "data"}
    assert steps_in(copy.folder) == report["keptSteps"] == [best_step(copy.folder), 4]
    key = json.loads(after["run.json"])["dataKey"]
    assert {name for name in after if name.startswith("data/")} == {f"data/{key}.json", "data/mine.json"}
    assert report["freedBytes"] == planned["freedBytes"] == sum(len(before[name]) for name in gone)
    assert "there is nothing to free" in finetune("prune", copy.folder).stdout


@pytest.mark.parametrize("options", [(), ("--best",)])
def test_a_pruned_run_exports_the_same_files(finished, copy, tmp_path, options):
    assert "freed" in finetune("prune", copy.folder).stdout
    for name, trial in {"whole": finished, "pruned": copy}.items():
        assert finetune("export", trial.folder, "--to", tmp_path / name, *options).exit_code == 0
    assert contents(tmp_path / "pruned") == contents(tmp_path / "whole")


def test_a_pruned_run_is_still_finished_and_continues_as_before(finished, copy, make_run):
    finetune("prune", copy.folder)
    pruned = contents(copy.folder)
    copy.finish()
    assert contents(copy.folder) == pruned
    children = [make_run(continueFrom={"path": str(parent.folder)}) for parent in (finished, copy)]
    for child in children:
        child.finish(training={"maxSteps": 5})
    assert children[0].curve == children[1].curve
    assert "parent/start" in finetune("prune", children[1].folder).stdout
    assert finetune("export", children[1].folder, "--to", children[1].storage / "out").exit_code == 0


def test_pruning_can_be_interrupted_at_any_deletion(finished, tmp_path):
    class Interrupted(FolderStore):
        left = 0

        def remove(self, name):
            if (left := self.left) == 0:
                raise KeyboardInterrupt
            self.left = left - 1
            super().remove(name)

    whole = shutil.copytree(finished.folder, tmp_path / "whole")
    pruning = plan_pruning(FolderStore(whole))
    pruning.carry_out(FolderStore(whole))
    for deletions in range(2 * len(pruning.checkpoints) + len(pruning.data)):
        store = Interrupted(folder := shutil.copytree(finished.folder, tmp_path / str(deletions)))
        store.left = deletions
        with pytest.raises(KeyboardInterrupt):
            plan_pruning(store).carry_out(store)
        assert finetune("prune", folder).exit_code == 0
        assert contents(folder) == contents(whole)


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("result.json", "the run has not finished"),
        ("model/adapter_model.safetensors", "model/ is missing or damaged"),
        ("checkpoints/step-00000004-*/rank-*", "would be kept, but is damaged"),
        ("checkpoints/step-00000004-*/manifest.json", "would be kept, but is damaged"),
    ],
)
def test_a_run_that_may_need_its_checkpoints_is_refused_and_the_next_is_pruned(
    finished, copy, tmp_path, pattern, words
):
    next(copy.folder.glob(pattern)).unlink()
    before, other = contents(copy.folder), shutil.copytree(finished.folder, tmp_path / "other")
    result = finetune("prune", copy.folder, other)
    assert (result.exit_code, words in result.stderr) == (1, True)
    assert (contents(copy.folder), len(steps_in(other))) == (before, 2)


def test_the_other_checkpoints_stay_if_the_last_has_a_wrong_byte(copy):
    file = next(copy.folder.glob("checkpoints/step-00000004-*/rank-*"))
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    result = finetune("prune", copy.folder)
    assert (result.exit_code, "wrong checksum" in result.stderr, steps_in(copy.folder)) == (1, True, [1, 2, 3, 4])


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_run_of_a_release_is_pruned_and_still_exports(release, tmp_path):
    name = next(name for name, interruption in release.interruptions.items() if not interruption)
    folder = shutil.copytree(release.storage, tmp_path / "storage") / name
    assert finetune("export", folder, "--to", tmp_path / "whole").exit_code == 0
    assert ".arrow" in finetune("prune", folder).stdout
    assert finetune("export", folder, "--to", tmp_path / "pruned").exit_code == 0
    assert contents(tmp_path / "pruned") == contents(tmp_path / "whole")


@pytest.mark.matrix
def test_a_run_in_a_bucket_is_pruned_and_compared(finished, bucket, monkeypatch):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    bucket.put(finished.folder, "job")
    uri = f"{bucket.uri}/job"
    (local,), (remote,) = (
        json.loads(finetune("prune", *arguments, "-o", "json").stdout)
        for arguments in ((finished.folder, "--dry-run"), (uri,))
    )
    assert remote["removed"] == local["removed"]
    assert "nothing to free" in finetune("prune", uri).stdout
    assert "do not differ" in finetune("compare", uri, finished.folder).stdout
