"""The `finetune` script's entry point. It defines `run` and registers the other commands."""

import asyncio
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.job import FineTuneJob
from finetune_client.cli import check, doctor, export, plot
from finetune_client.cli.arguments import JobFile, OutputOption, Overrides, job_from, refuse, require_worker
from finetune_client.cli.display import Display
from finetune_client.cli.local_run import run_locally
from finetune_client.cli.safe_output import EscapingTyper

app = EscapingTyper(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def finetune() -> None:
    """Fine-tune language models from FineTuneJob files."""


@app.command()
def run(
    file: JobFile,
    overrides: Overrides = None,
    storage: Annotated[
        Path, typer.Option(metavar="DIR", help="Stands in for the claim: the run folder is DIR/<job name>.")
    ] = Path("runs"),
    output: OutputOption = None,
) -> None:
    """Run a job on this machine. Ctrl-C saves and stops, and the same command goes on from there."""
    job = job_from(file, overrides)
    _require_runnable(job, storage)
    with Display() as display:
        result = asyncio.run(run_locally(job, storage.absolute(), file.absolute().parent, display))
    if result.exit_code > 128:
        display.line("Run the same command to go on.")
    if output:
        typer.echo(json.dumps(result.status.to_dict(), indent=2))
    raise typer.Exit(result.exit_code)


for command in (check.check, export.export, plot.plot, doctor.doctor):
    app.command()(command)


def _require_runnable(job: FineTuneJob, storage: Path) -> None:
    if job.spec.suspend:
        refuse("spec.suspend is true, so there is nothing to run. Add --set suspend=false.")
    require_worker("Running a job")
    if job.spec.storage and job.spec.storage.uri:
        return
    # On a cluster the job would wait for its storage. In a local run an unwritable folder is a wrong argument.
    folder = storage.absolute() / job.metadata.name
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        refuse(f"--storage {storage}: {existing} is not a folder that you may write to.")
