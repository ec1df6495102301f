"""`finetune compare`: shows what differs between runs, their results, and their curves in one picture."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from finetune_client.cli.arguments import (
    FAILED,
    Context,
    Local,
    Namespace,
    OutputOption,
    Runs,
    opened_run,
    print_json,
    refuse,
    say,
    without_job_advice,
)
from finetune_client.cli.plot import require_picture, save_picture
from finetune_worker.common.errors import JobError

if TYPE_CHECKING:
    from finetune_worker.commands.compare import ComparedRun


def compare(
    runs: Runs,
    to: Annotated[
        Path | None, typer.Option(metavar="PICTURE", help="Draw the curves into this .png, .svg or .pdf file.")
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Show the settings in which runs differ, and their results side by side. They may still be running."""
    from finetune_client.cli.compare_tables import show
    from finetune_worker.commands.compare import differences

    if to:
        require_picture(to)
    compared = [_read(run, namespace, context, local) for run in runs]
    names = Counter(run.summary.name for run in compared)
    for run, argument in zip(compared, runs, strict=True):
        if names[run.summary.name] > 1:
            run.summary.name = argument
    differing = differences(compared)
    if output:
        print_json({"runs": [run.summary.to_dict() for run in compared], "differences": differing})
    else:
        show([run.summary for run in compared], differing)
    if to:
        _draw(compared, differing, to)


def _read(run: str, namespace: str | None, context: str | None, local: Path | None) -> "ComparedRun":
    from finetune_client.local.settings_file import read_settings
    from finetune_worker.commands.compare import read_run

    with opened_run(run, namespace, context, local) as folder:
        try:
            compared = read_run(
                folder, folder.name, folder.status.phase if folder.status else None, read_settings(folder)
            )
        except JobError as error:
            refuse(without_job_advice(error), FAILED)
        # An attempt claims the folder before its first step.
        if not (compared.settings or folder.status or folder.names_in("writers")):
            refuse(f"{run} is no run folder: it has no run.json. Name one such as runs/<job name>.")
    return compared


def _draw(runs: "list[ComparedRun]", differing: dict[str, list[Any]], to: Path) -> None:
    from finetune_client.cli.compare_figure import draw
    from finetune_client.cli.compare_tables import legend_of
    from finetune_client.cli.plot_curves import Curves

    curves = [
        (legend_of(run.summary, index, differing), Curves.parse(run.history, run.summary.baseline))
        for index, run in enumerate(runs)
        if run.history
    ]
    if not curves:
        refuse(f"--to {to}: no run has finished a step, so there is nothing to draw.")
    save_picture(draw(curves), to)
    say(f"Wrote {to}.")
