"""`finetune compare` shows what differs between runs, their results and their curves."""

import json

import pytest
from typer.testing import CliRunner

from finetune_api.spec import Spec
from finetune_api.status import Baseline
from finetune_client.cli.compare_figure import draw
from finetune_client.cli.main import app
from finetune_client.cli.plot_curves import Curves
from finetune_worker.run import evaluations, identity
from finetune_worker.storage.folder_store import FolderStore
from tests.releases.release import RELEASES
from tests.support.jobs import manifest
from tests.support.tracked_rank import steps

BASELINE = Baseline(loss=7, metrics={"exactMatch": 0.125})


def compare(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)


def history(last=10, **changes):
    records = (record.model_copy(update=changes) for record in steps(1, last))
    scored = (r.model_copy(update={"eval_metrics": {"exactMatch": r.step / 20}}) if r.eval_loss else r for r in records)
    return "".join(f"{record.to_json()}\n" for record in scored).encode()


@pytest.fixture
def run(tmp_path):
    """Writes the folder of a run that has not finished."""

    def run(name, lines=None, data="d", **spec):
        store, fields = FolderStore(tmp_path / name), Spec.model_validate(manifest(**spec)["spec"])
        known = {"run_id": name, "model_source": "base", "model_fingerprint": "m", "data_key": "k"}
        recorded = identity.Identity(spec=identity.defining_fields(fields), data_fingerprints=[data], **known)
        identity.record(store, recorded)
        store.write("metrics.jsonl", history() if lines is None else lines)
        evaluations.write_baseline(store, BASELINE, "")
        return tmp_path / name

    return run


def test_a_sweep_shows_its_setting_and_the_results_before_and_after(run):
    slow, fast = (
        run("a-1", training={"learningRate": 1e-4}),
        run("a-2", history(7) + b'{"st', training={"learningRate": 1e-3}),
    )
    assert compare(slow, fast).stdout.splitlines() == [
        "Run  training.learningRate",
        "a-1  0.0001",
        "a-2  0.001",
        "",
        "Run  Phase       Steps  Last loss  Eval loss        exactMatch       Time",
        "a-1  Unfinished  10     10.2500    7.0000 → 5.0000  0.1250 → 0.5000  0:00:05",
        "a-2  Unfinished  7      7.2500     7.0000 → 2.5000  0.1250 → 0.2500  0:00:04",
    ]
    found = json.loads(compare(slow, fast, "-o", "json").stdout)
    assert found["differences"] == {"training.learningRate": [1e-4, 1e-3]}
    assert found["runs"][1] == {
        **{"name": "a-2", "folder": str(fast), "phase": "Unfinished", "method": "sft", "step": 7, "startStep": 0},
        **{"loss": 7.25, "evalLoss": 2.5, "evalMetrics": {"exactMatch": 0.25}, "baseline": BASELINE.to_dict()},
        **{"tokens": 728, "seconds": 3.5},
    }


def test_other_data_under_the_same_name_is_a_difference(run):
    found = json.loads(compare(run("a"), run("b", data="e"), "-o", "json").stdout)
    assert list(found["differences"]) == ["data (contents)"]


def test_runs_of_one_name_are_told_apart_and_one_without_a_step_is_listed(run, tmp_path):
    (tmp_path / "new/writers").mkdir(parents=True)
    (tmp_path / "new/writers/1.json").touch()
    folders = [run("monday/job"), run("tuesday/job"), tmp_path / "new"]
    found = json.loads(compare(*folders, "-o", "json", "--to", tmp_path / "all.png").stdout)
    assert [(each["name"], each["step"]) for each in found["runs"]] == [
        (str(folders[0]), 10),
        (str(folders[1]), 10),
        ("new", 0),
    ]
    assert (found["differences"], (tmp_path / "all.png").read_bytes()[:4]) == ({}, b"\x89PNG")


def test_the_picture_has_each_runs_curves_from_before_its_first_step():
    runs = {"_a $x$": history(), "b": history(5), "c": history(2, reward=0.5)}
    figure = draw([(name, Curves.parse(lines, None if name == "c" else BASELINE)) for name, lines in runs.items()])
    panels = {panel.get_ylabel(): [line.get_xydata().tolist() for line in panel.lines] for panel in figure.axes}
    assert list(panels) == ["Training loss", "Training reward", "Evaluation loss", "exactMatch"]
    assert panels["exactMatch"] == [[[0, 0.125], [5, 0.25], [10, 0.5]], [[0, 0.125], [5, 0.25]]]
    assert panels["Evaluation loss"][1] == [[0, 7], [5, 2.5]]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == list(runs)


def test_a_setting_is_text_and_is_shown_where_it_differs(run):
    templates = [{"model": {"chatTemplate": f"{'{{ a }}' * 40}\x1b[2J\n[{word}]{'x' * 99}"}} for word in ("red", "b")]
    shown = compare(run("a", **templates[0]), run("b", **templates[1])).stdout
    assert (r"\x1b[2J\n[red]" in shown, r"\x1b[2J\n[b]" in shown) == (True, True)


@pytest.mark.parametrize("release", RELEASES, ids=str)
def test_a_releases_runs_of_every_method_are_compared(release):
    folders = [release.storage / name for name in release.interruptions]
    found = json.loads(compare(*folders, "-o", "json").stdout)
    assert set(found["differences"]["method"]) == {"sft", "dpo", "grpo"}
    for folder, summary, interruption in zip(folders, found["runs"], release.interruptions.values(), strict=True):
        last = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
        assert (summary["step"], summary["loss"]) == (last["step"], last["loss"])
        assert summary["phase"] == ("Unfinished" if interruption else "Succeeded")
    assert "Last reward" in compare(*folders).stdout


def test_what_cannot_be_compared_is_named(run, tmp_path):
    cases = [
        ((tmp_path,), 2, "is no run folder"),
        ((run("a"), "--to", "a.txt"), 2, "should end in .png"),
        ((run("b", b"not JSON\n"),), 1, "metrics.jsonl is damaged"),
    ]
    for arguments, code, words in cases:
        result = compare(*arguments)
        assert (result.exit_code, result.stdout, words in result.stderr) == (code, "", True)


def test_failed_episodes_are_summed_and_the_other_figures_of_rollouts_are_at_their_worst(run):
    later = history(4, failed_episodes=1, staleness=0, log_prob_gap=0.01).splitlines(keepends=True)[2:]
    folder = run("agent", history(2, failed_episodes=3, staleness=2, log_prob_gap=0.25) + b"".join(later))
    (found,) = json.loads(compare(folder, "-o", "json").stdout)["runs"]
    assert (found["failedEpisodes"], found["staleness"], found["logProbGap"]) == (8, 2, 0.25)
    assert "Failed episodes  Most staleness  Most log-prob gap" in compare(folder).stdout
