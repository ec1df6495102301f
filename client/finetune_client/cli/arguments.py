"""The arguments that several commands share, and the way in which a command exits with an error."""

import enum
import importlib.util
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from finetune_api.job import FineTuneJob
from finetune_api.terminal import printable
from finetune_client.cli.job_file import JobFileError, load_job

FAILED, INVALID_ARGUMENTS = 1, 2


class OutputFormat(enum.StrEnum):
    json = "json"


JobFile = Annotated[Path, typer.Argument(help="A FineTuneJob in YAML. Relative paths in it start from its folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Set a field below spec, such as training.learningRate=1e-4."),
]
OutputOption = Annotated[OutputFormat | None, typer.Option("--output", "-o", help="Print the result on stdout.")]
RunFolder = Annotated[str, typer.Argument(help="A run folder, such as runs/quickstart, or its s3:// URI.")]


def job_from(file: Path, overrides: list[str] | None) -> FineTuneJob:
    try:
        return load_job(file, overrides or [])
    except JobFileError as error:
        refuse(str(error))


def require_worker(task: str) -> None:
    """Exits with advice if the training libraries, which `task` needs, are not installed."""
    if not all(map(importlib.util.find_spec, ("boto3", "torch", "transformers", "peft", "pyarrow", "xxhash"))):
        refuse(f"{task} needs the training libraries. Install finetune-operator with its extra: [worker].")


def say(message: str) -> None:
    """Prints on stderr. The message may quote a file's name or an exception, so its escape codes are spelled out."""
    typer.echo(printable(message), err=True)


def refuse(message: str, code: int = INVALID_ARGUMENTS) -> NoReturn:
    say(message)
    raise typer.Exit(code)
