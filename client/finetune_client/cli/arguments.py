"""The arguments that several commands share, and the way in which a command exits with an error."""

import enum
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

import finetune_client
from finetune_api.job import FineTuneJob
from finetune_api.terminal import printable
from finetune_client.cli import completion
from finetune_client.cli.job_file import load_job
from finetune_client.errors import FinetuneError, InvalidArgument, JobNotFound, NoCluster
from finetune_client.requirements import require_worker as require_worker

if TYPE_CHECKING:
    from finetune_client import Client, Job, run_folder

FAILED, INVALID_ARGUMENTS = FinetuneError.exit_code, InvalidArgument.exit_code
# A folder with one of these is a run's, and not merely one that has the name of a job.
_RUN_FOLDER_MARKS = ("run.json", "writers", "metrics.jsonl")


class OutputFormat(enum.StrEnum):
    json = "json"


JobFile = Annotated[Path, typer.Argument(help="A FineTuneJob in YAML. Relative paths in it start from its folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="PATH=VALUE",
        help="Set a field below spec, such as training.learningRate=1e-4. PATH=null removes one.",
    ),
]
Sweeps = Annotated[
    list[str] | None,
    typer.Option("--sweep", metavar="PATH=A,B", help="Make a job of each combination of values, named NAME-1 and on."),
]
NewName = Annotated[str | None, typer.Option("--name", metavar="NAME", help="Give the job this name.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended. Ctrl-C only detaches.")]
OutputOption = Annotated[OutputFormat | None, typer.Option("--output", "-o", help="Print the result on stdout.")]
RunFolder = Annotated[str, typer.Argument(help="A run folder, such as runs/quickstart, or its s3:// URI.")]

_RUN = "A run folder, its s3:// URI, or the name of a job."
Run = Annotated[str, typer.Argument(help=_RUN, autocompletion=completion.runs)]
Runs = Annotated[list[str], typer.Argument(help=_RUN, autocompletion=completion.runs)]
JobName = Annotated[str, typer.Argument(metavar="JOB", help="A job's name.", autocompletion=completion.jobs)]
JobNames = Annotated[list[str], typer.Argument(metavar="JOB...", help="Jobs' names.", autocompletion=completion.jobs)]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", metavar="NAME", help="The namespace. Absent: the context's.")
]
Context = Annotated[
    str | None,
    typer.Option(
        "--context",
        metavar="NAME",
        help="The kubeconfig's context. Absent: the current one.",
        autocompletion=completion.contexts,
    ),
]
Local = Annotated[
    Path | None,
    typer.Option(
        "--local", metavar="DIR", help="Use this machine's jobs, with their run folders in DIR, and no cluster."
    ),
]


def job_from(file: Path, overrides: list[str] | None) -> FineTuneJob:
    return load_job(file, overrides or [])


def client_for(namespace: str | None, context: str | None, local: Path | None = None) -> "Client":
    if local and (namespace or context):
        raise InvalidArgument("--local uses no cluster: leave out -n and --context.")
    return finetune_client.Client.local(local) if local else finetune_client.Client(namespace, context)


def job_named_by(run: str, namespace: str | None, context: str | None, local: Path | None = None) -> "Job | None":
    """Returns None if RUN is a folder or a URI."""
    path = Path(run)
    if run.startswith("s3://") or any((path / mark).exists() for mark in _RUN_FOLDER_MARKS):
        return None
    if "/" in run or run in (".", ".."):
        if path.is_dir():
            return None
        raise InvalidArgument(f"{run} is no folder. Name a run folder, such as runs/<job name>, or a job.")
    try:
        return client_for(namespace, context, local).get(run)
    except (InvalidArgument, JobNotFound, NoCluster) as error:
        if path.is_dir() and not (namespace or context or local):
            return None
        hint = f" For the run on this machine, write runs/{run}." if Path("runs", run).is_dir() else ""
        # Without a cluster, the name is most likely that of a folder which does not exist.
        if isinstance(error, NoCluster):
            raise InvalidArgument(f"{run} is no folder here. {error}{hint}") from None
        if isinstance(error, JobNotFound):
            raise JobNotFound(f"{error}{hint}") from None
        raise


@contextmanager
def opened_folder(location: str) -> Iterator["run_folder.RunFolder"]:
    from finetune_client.run_folder import RunFolder
    from finetune_client.storage import explaining_storage_errors
    from finetune_client.transfer.files import SCHEME, files_at

    with explaining_storage_errors():
        yield RunFolder(files_at(location if location.startswith(SCHEME) else str(Path(location).resolve())))


@contextmanager
def opened_run(
    run: str, namespace: str | None = None, context: str | None = None, local: Path | None = None
) -> Iterator["run_folder.RunFolder"]:
    job = job_named_by(run, namespace, context, local)
    with job.run_folder() if job else opened_folder(run) as folder:
        yield folder


def without_job_advice(error: Exception) -> str:
    """The worker's advice is for a job that is about to use the run folder. These commands start none."""
    return str(error).partition(" Give this job")[0].removesuffix(" Otherwise:")


def print_json(value: object) -> None:
    typer.echo(json.dumps(value, indent=2))


def say(message: str) -> None:
    """Prints on stderr. The message may quote a file's name or an exception, so its escape codes are spelled out."""
    typer.echo(printable(message), err=True)


def refuse(message: str, code: int = INVALID_ARGUMENTS) -> NoReturn:
    say(message)
    raise typer.Exit(code)
