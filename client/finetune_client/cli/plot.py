"""`finetune plot`: draws a run's metrics into a picture file."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, Context, Local, Namespace, Run, opened_folder, opened_run, refuse, say
from finetune_client.errors import JobNotFound

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from finetune_client.run_folder import RunFolder

_FORMATS = (".png", ".svg", ".pdf")


def plot(
    run_folder: Run,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The picture to write: a .png, .svg or .pdf file.")],
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
) -> None:
    """Draw a run's loss, metrics, gradient norm and speed, with each interruption marked. It may still be running."""
    require_picture(to)
    from finetune_client.cli.plot_curves import Curves
    from finetune_client.cli.plot_figure import draw
    from finetune_worker.run.evaluations import read_baseline
    from finetune_worker.run.metrics import FILE

    if Path(run_folder).is_file():
        refuse(f"{run_folder} is a file. Name the run folder, which holds {FILE}.")
    opened = opened_folder(run_folder) if "/" in run_folder else opened_run(run_folder, namespace, context, local)
    try:
        with opened as folder:
            lines, baseline = _read_metrics(folder, run_folder), read_baseline(folder)
    except JobNotFound as error:
        refuse(str(error))
    try:
        curves = Curves.parse(lines, baseline)
    except ValueError as error:
        refuse(f"{folder.uri(FILE)} cannot be drawn: {error}", FAILED)
    save_picture(draw(curves, title=printable(folder.name)), to)
    say(f"Wrote {to}: {curves.summary}.")


def require_picture(to: Path) -> None:
    """Exits unless a picture of this name can be drawn here."""
    if to.suffix.lower() not in _FORMATS:
        refuse(f"--to {to}: the name should end in .png, .svg or .pdf.")
    if not all(map(importlib.util.find_spec, ("matplotlib", "pyarrow"))):
        refuse("Plotting needs matplotlib and pyarrow. Install them, or finetune-operator with its extra: [worker].")


def save_picture(figure: "Figure", to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(to)
    except OSError as error:
        refuse(f"--to {to}: {error.strerror}.")


def _read_metrics(folder: "RunFolder", run: str) -> bytes:
    """Returns the complete lines of the run's metrics file."""
    from finetune_worker.run.metrics import FILE

    try:
        lines = folder.read(FILE)
    except FileNotFoundError:
        refuse(f"{run} has no {FILE}. Name a run folder, such as runs/<job name>, whose job has finished a step.")
    # A running job may be in the middle of writing a line.
    if not lines.endswith(b"}") or lines.count(b"{", start := lines.rfind(b"\n") + 1) != lines.count(b"}", start):
        lines = lines[: lines.rfind(b"\n") + 1]
    if not lines or lines.isspace():
        refuse(f"{folder.uri(FILE)} has no finished step yet.")
    return lines
