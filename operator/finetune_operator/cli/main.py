"""The commands and their arguments."""

import asyncio
import enum
import importlib.util
import json
import os
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from finetune_api.job import FineTuneJob
from finetune_operator.cli.display import Display
from finetune_operator.cli.job_file import JobFileError, load_job
from finetune_operator.cli.local_run import run_locally

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

INVALID_ARGUMENTS = 2


class OutputFormat(enum.StrEnum):
    json = "json"


@app.callback()
def finetune() -> None:
    """Fine-tune language models from FineTuneJob files."""


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="A FineTuneJob in YAML. Relative paths in it start from its folder.")],
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Set a field below spec, such as training.learningRate=1e-4."),
    ] = None,
    storage: Annotated[
        Path, typer.Option(metavar="DIR", help="Stands in for the claim: the run folder is DIR/<job name>.")
    ] = Path("runs"),
    output: Annotated[
        OutputFormat | None, typer.Option("--output", "-o", help="Print the final status on stdout.")
    ] = None,
) -> None:
    """Run a job on this machine. Ctrl-C saves and stops, and the same command goes on from there."""
    try:
        job = load_job(file, overrides or [])
    except JobFileError as error:
        _refuse(str(error))
    _require_runnable(job, storage)
    with Display() as display:
        ending = asyncio.run(run_locally(job, storage.absolute(), file.absolute().parent, display))
    if ending.exit_code > 128:
        display.line("Run the same command to go on.")
    if output:
        typer.echo(json.dumps(ending.status.to_dict(), indent=2))
    raise typer.Exit(ending.exit_code)


def _require_runnable(job: FineTuneJob, storage: Path) -> None:
    if job.spec.suspend:
        _refuse("spec.suspend is true, so there is nothing to run. Add --set suspend=false.")
    if not all(map(importlib.util.find_spec, ("boto3", "torch", "transformers", "peft", "pyarrow", "xxhash"))):
        _refuse("Running a job needs the training libraries. Install finetune-operator with its extra: [worker].")
    if job.spec.storage and job.spec.storage.uri:
        return
    # On a cluster the job would wait for its storage. Here it is a wrong argument.
    folder = storage.absolute() / job.metadata.name
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        _refuse(f"--storage {storage}: {existing} is not a folder that you may write to.")


def _refuse(message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(INVALID_ARGUMENTS)
