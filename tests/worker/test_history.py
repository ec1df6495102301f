"""The metrics that checkpoints share, and the checksums of what else a run reads back."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_worker.run.history import HistoryWriter, read_segments
from finetune_worker.storage.folder_store import FolderStore
from tests.support.models import chats, write_rows


class CountingStore(FolderStore):
    written = 0

    def write(self, name, data):
        self.written += len(data)
        super().write(name, data)


def lines(count):
    return b"".join(b'{"step":%d}\n' % step for step in range(10_000, 10_000 + count))


@given(saves=st.lists(st.integers(1, 600), min_size=1, max_size=4))
def test_any_save_reads_back_whole(tmp_path_factory, saves):
    store = FolderStore(tmp_path_factory.mktemp("run"))
    saved = {count: HistoryWriter(store).write(lines(count)) for count in saves}
    for count, (segments, last_lines) in saved.items():
        assert read_segments(store, segments) + last_lines == lines(count)
        assert 1 <= last_lines.count(b"\n") <= 16


def test_saving_every_tenth_step_writes_each_line_a_few_times(tmp_path):
    writer, history = HistoryWriter(store := CountingStore(tmp_path)), lines(5000)
    line = len(history) // 5000
    in_checkpoints = sum(len(writer.write(history[: count * line])[1]) for count in range(10, 5001, 10))
    assert store.written + in_checkpoints < 4 * len(history)


@pytest.fixture(scope="module")
def stopped(make_trial):
    trial = make_trial(training={"maxSteps": 40, "batchSize": 1})
    trial.run_until(36)
    return trial


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lost", "first_step"), [(["metrics.jsonl"], 1), (["history"], 1), (["history", "metrics.jsonl"], 33)]
)
def test_either_copy_of_the_metrics_repairs_the_other_and_training_needs_neither(make_trial, stopped, lost, first_step):
    trial = make_trial(**{"training": stopped.settings["training"]})
    shutil.copytree(stopped.folder, trial.folder)
    for file in trial.folder.glob("**/*.jsonl"):
        if file.relative_to(trial.folder).parts[0] in lost:
            file.write_bytes(file.read_bytes().replace(b'"step":1', b'"step":7'))
    assert trial.finish().report.resumption.step == 36
    assert [line["step"] for line in trial.metrics] == list(range(first_step, 41))
    assert ("so the metrics lack 16 steps" in trial.log) == (first_step > 1)


@pytest.mark.slow
def test_an_evaluation_appends_to_the_metrics_and_never_writes_them_again(make_trial, tmp_path):
    held_out = write_rows(tmp_path / "rows.jsonl", chats(2, seed=1))
    trial = make_trial(data={"eval": [{"path": str(held_out)}]}, evaluation={"everySteps": 2})
    trial.sabotage({"on": "writing metrics.jsonl", "do": "raise"}, {"on": "training step 8", "do": "die"})
    assert "SIGKILL" in trial.attempt().outcome.message
    assert [line["step"] for line in trial.metrics if "evalLoss" in line] == [2, 4, 6]


@pytest.mark.slow
def test_a_changed_value_in_the_runs_own_files_is_made_again_or_named(make_trial):
    trial = make_trial(lora={}, output={"merge": True}, training={"maxSteps": 2})
    trial.finish()
    for name in ("model/adapter_model.safetensors", "merged/model.safetensors"):
        whole = (trial.folder / name).read_bytes()
        (trial.folder / name).write_bytes(whole[:-8] + bytes(8))
        if name.startswith("merged"):
            child = make_trial(model={"path": None, "fromJob": "first"})
            shutil.copytree(trial.folder, child.storage / "first")
            assert f"first/{name} is missing or damaged" in child.attempt().outcome.message
        trial.finish()
        assert (trial.folder / name).read_bytes() == whole

    result = json.loads((trial.folder / "result.json").read_text())
    (trial.folder / "result.json").write_text(json.dumps(result | {"tokens": 1}))
    assert trial.finish().report.tokens == result["tokens"]

    run = json.loads((trial.folder / "run.json").read_text())
    (trial.folder / "run.json").write_text(json.dumps(run | {"dataKey": "0"}))
    assert "run.json is damaged" in trial.attempt().outcome.message
