"""`finetune init`: prints a first job for some data."""

import logging
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from pydantic import ValidationError

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, refuse, say
from finetune_client.cli.init_yaml import job_yaml
from finetune_worker.common.errors import JobError

# The readers word their advice for a job file, which there is none of yet.
_AS_OPTIONS = {"Set the source's `encoding` to": "Set --encoding to", ", or set data.invalidRows: skip": ""}


def init(
    data: Annotated[str, typer.Argument(help="A data file, a folder or a glob, or its s3:// or hf://datasets/ URI.")],
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A model on the Hub, or its folder. Absent: a small one.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="The prompt's column, in place of a guess. Repeatable.")
    ] = None,
    completion: Annotated[str | None, typer.Option(metavar="COLUMN", help="The answer's column.")] = None,
    encoding: Annotated[str, typer.Option(metavar="NAME", help="The text's encoding, such as cp1252.")] = "utf-8",
) -> None:
    """Look at some data, and print a job that trains on it. Save it with `> job.yaml`."""
    prompts = prompt or []
    if completion is not None and not prompts:
        refuse("--completion needs --prompt, which names the column that it answers.")
    if len(prompts) > 1 and completion is None:
        refuse("Several --prompt columns need --completion.")
    logger = logging.getLogger("finetune_worker")
    level = logger.level
    # The readers log each header that they do not know, which is no fault here.
    logger.setLevel(logging.ERROR)
    try:
        from finetune_worker.commands.starter.proposal import Request, propose

        with TemporaryDirectory(prefix="finetune-") as cache:
            proposal = propose(Request(data, model, encoding, prompts, completion, _is_saved_here()), Path(cache))
    except JobError as error:
        refuse(_for_the_command(str(error)), FAILED)
    except ValidationError as error:
        refuse(f"An argument does not fit the job's field {error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.")
    except ModuleNotFoundError as error:
        refuse(f"Reading {data} needs the package {error.name}. Install finetune-operator with its extra: [worker].")
    finally:
        logger.setLevel(level)
    notes = [printable(note).replace("\n", r"\n") for note in proposal.notes]
    typer.echo(job_yaml(proposal.job, notes).encode(), nl=False)
    # On a terminal the notes have just been shown, as the job's comments.
    for note in notes if not sys.stdout.isatty() else ():
        say(note)


def _is_saved_here() -> bool:
    """Returns False if stdout is a file in another folder, from which a relative path would not lead to the data."""
    with suppress(OSError, ValueError):
        output = os.fstat(sys.stdout.fileno())
        if stat.S_ISREG(output.st_mode):
            return any(os.path.samestat(output, path.lstat()) for path in Path().iterdir())
    return True


def _for_the_command(message: str) -> str:
    for advice, option in _AS_OPTIONS.items():
        message = message.replace(advice, option)
    return message
