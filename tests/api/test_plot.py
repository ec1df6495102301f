"""`finetune plot` draws a run's metrics."""

import numpy as np
import pytest
from typer.testing import CliRunner

from finetune_api.status import Baseline
from finetune_client.cli.main import app
from finetune_client.cli.plot_curves import Curves
from finetune_client.cli.plot_figure import draw
from tests.support.cases import in_matrix
from tests.support.tracked_rank import step, steps


def lines(records):
    return "".join(f"{record.to_json()}\n" for record in records).encode()


def plot(*arguments):
    return CliRunner().invoke(app, ["plot", *map(str, arguments)])


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / r"run $\x$").mkdir()
    (folder / "metrics.jsonl").write_bytes(lines(steps(1, 4) + steps(5, 10, attempt=2)))
    return folder


def test_the_curves_are_the_metrics_and_each_interruption_is_marked():
    # A job that is created again has attempt 1 again.
    again = [record.model_copy(update={"writer": 7}) for record in steps(5, 8)]
    records = steps(1, 4) + again + steps(9, 10, attempt=2)
    loss, norm, speed = draw(Curves.parse(lines(records)), "job").axes
    training, evaluation = (line.get_xydata().tolist() for line in loss.lines)
    assert training == [[record.step, record.loss] for record in records]
    assert evaluation == [[5, 2.5], [10, 5]]
    updated, skipped = (line.get_xdata().tolist() for line in norm.lines)
    assert (updated, skipped) == ([1, 2, 4, 5, 6, 7, 8, 9, 10], [3])
    assert speed.lines[0].get_ydata().tolist() == [record.tokens / record.seconds for record in records]
    for panel in (loss, norm, speed):
        assert [mark[0, 0] for mark in panel.collections[0].get_segments()] == [4.5, 8.5]


def test_a_run_with_rewards_shows_those_instead_of_its_loss():
    records = [record.model_copy(update={"reward": record.step / 8}) for record in steps(1, 2)]
    panel = draw(Curves.parse(lines(records)), "job").axes[0]
    assert (panel.get_ylabel(), panel.lines[0].get_ydata().tolist()) == ("Reward", [0.125, 0.25])


def test_a_million_steps_are_drawn_with_few_points_and_keep_their_spike():
    numbers, ones = np.arange(1.0, 1_000_001), np.ones(1_000_000)
    values = np.where(numbers == 654_321, 9, ones)
    loss = draw(Curves(numbers, values, ones * np.nan, ones, ones, numbers[:-1:10]), "job").axes[0]
    spread, marks = loss.collections
    assert spread.get_paths()[0].vertices[:, 1].max() == 9
    assert len(loss.lines[0].get_xdata()) + len(marks.get_segments()) < 5000


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("new/plot.png", b"\x89PNG"),
        in_matrix("plot.SVG", b"<?xml", id="svg"),
        in_matrix("plot.pdf", b"%PDF", id="pdf"),
    ],
)
def test_a_running_job_is_drawn_without_its_torn_line(folder, name, start):
    with (folder / "metrics.jsonl").open("ab") as file:
        file.write(lines([step(11, attempt=3)])[:40])
    result = plot(folder, "--to", folder / name)
    assert (result.exit_code, "10 steps, 1 interruption." in result.stderr) == (0, True)
    assert (folder / name).read_bytes().startswith(start)


@pytest.mark.matrix
@pytest.mark.filterwarnings(
    "error::UserWarning", "error::RuntimeWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
@pytest.mark.parametrize("record", [step(1), step(3), step(1).model_copy(update={"seconds": 0.0, "grad_norm": 0.0})])
def test_a_single_step_in_a_bucket_is_drawn(tmp_path, bucket, monkeypatch, record):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "metrics.jsonl").write_bytes(lines([record]))
    bucket.put(tmp_path, "job")
    result = plot(f"{bucket.uri}/job", "--to", tmp_path / "plot.png")
    assert (result.exit_code, "1 step, 0 interruptions." in result.stderr) == (0, True)


@pytest.mark.parametrize(
    ("run", "to", "message"),
    [
        (".", "plot.txt", "should end in .png, .svg or .pdf"),
        ("nowhere", "plot.png", "has no metrics.jsonl"),
        ("metrics.jsonl", "plot.png", "Name the run folder"),
        (".", "metrics.jsonl/plot.png", "--to"),
    ],
)
def test_wrong_arguments_are_refused(folder, run, to, message):
    result = plot(folder / run, "--to", folder / to)
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        (b"", 2, "no finished step yet"),
        (b'{"step": 1, "lo', 2, "no finished step yet"),
        (b"not JSON\n", 1, "metrics.jsonl cannot be drawn"),
        (b'{"step": 1}\n', 1, "a line with no loss"),
    ],
)
def test_metrics_that_cannot_be_drawn_are_named(folder, content, code, message):
    (folder / "metrics.jsonl").write_bytes(content)
    result = plot(folder, "--to", folder / "plot.png")
    assert (result.exit_code, message in result.stderr) == (code, True)
    assert not (folder / "plot.png").exists()


def test_each_metric_has_a_panel_that_starts_from_the_baseline():
    scores = {"eval_metrics": {"exactMatch": 0.5, "length": 40}}
    records = [record.model_copy(update=scores) if record.eval_loss else record for record in steps(1, 5)]
    curves = Curves.parse(lines(records), Baseline(loss=9, metrics={"exactMatch": 0.25}))
    loss, exact, length, *_ = draw(curves, "job").axes
    assert loss.lines[1].get_xydata().tolist() == [[0, 9], [5, 2.5]]
    assert (exact.get_ylabel(), exact.lines[0].get_xydata().tolist()) == ("exactMatch", [[0, 0.25], [5, 0.5]])
    assert (length.get_ylabel(), length.lines[0].get_xydata().tolist()) == ("length", [[5, 40]])


def test_a_figure_of_the_rollouts_has_a_panel_unless_it_is_always_zero():
    figures = ({"failed_episodes": record.step % 2, "staleness": 0, "log_prob_gap": 0.5} for record in steps(1, 4))
    records = [record.model_copy(update=each) for record, each in zip(steps(1, 4), figures, strict=True)]
    _, failed, gap, _, _ = draw(Curves.parse(lines(records)), "job").axes
    assert (failed.get_ylabel(), failed.lines[0].get_ydata().tolist()) == ("Failed episodes", [1, 0, 1, 0])
    assert (gap.get_ylabel(), gap.lines[0].get_ydata().tolist()) == ("Log-prob gap", [0.5] * 4)
