"""`finetune plot`: draws a run's metrics into a picture file."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, RunFolder, refuse, say

_FORMATS = (".png", ".svg", ".pdf")


def plot(
    run_folder: RunFolder,
    to: Annotated[Path, typer.Option(metavar="FILE", help="The picture to write: a .png, .svg or .pdf file.")],
) -> None:
    """Draw a run's loss, gradient norm and speed, with each interruption marked. The job may still be running."""
    if to.suffix.lower() not in _FORMATS:
        refuse(f"--to {to}: the name should end in .png, .svg or .pdf.")
    if not all(map(importlib.util.find_spec, ("boto3", "matplotlib", "pyarrow"))):
        refuse("Plotting needs the worker's libraries. Install finetune-operator with its extra: [worker].")
    from finetune_client.cli.plot_curves import Curves
    from finetune_client.cli.plot_figure import draw

    source, lines = _read_metrics(run_folder)
    try:
        curves = Curves.parse(lines)
    except ValueError as error:
        refuse(f"{source} cannot be drawn: {error}", FAILED)
    figure = draw(curves, title=printable(Path(source).parent.resolve().name))
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(to)
    except OSError as error:
        refuse(f"--to {to}: {error.strerror}.")
    say(f"Wrote {to}: {curves.summary}.")


def _read_metrics(run_folder: str) -> tuple[str, bytes]:
    """Returns the URI of the run's metrics file, and its complete lines."""
    from finetune_worker.common.errors import StorageUnavailable
    from finetune_worker.run.metrics import FILE
    from finetune_worker.storage import paths

    if Path(run_folder).is_file():
        refuse(f"{run_folder} is a file. Name the run folder, which holds {FILE}.")
    try:
        store = paths.store_at(run_folder, Path(tempfile.gettempdir()))
        lines = store.read(FILE)
    except FileNotFoundError:
        refuse(
            f"{run_folder} has no {FILE}. Name a run folder, such as runs/<job name>, whose job has finished a step."
        )
    except StorageUnavailable as error:
        refuse(str(error).partition(" The job goes on")[0], FAILED)
    # A running job may be in the middle of writing a line.
    if not lines.endswith(b"}"):
        lines = lines[: lines.rfind(b"\n") + 1]
    if not lines or lines.isspace():
        refuse(f"{store.uri(FILE)} has no finished step yet.")
    return store.uri(FILE), lines
