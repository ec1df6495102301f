"""`finetune completion`, and the names of jobs and contexts that the shell is offered."""

import enum
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from typer.completion import get_completion_script

import finetune_client
from finetune_client.errors import FinetuneError


class Shell(enum.StrEnum):
    bash = "bash"
    zsh = "zsh"
    fish = "fish"
    powershell = "powershell"


def completion(shell: Annotated[Shell, typer.Argument(help="The shell.")]) -> None:
    """Print a shell's completion script, as in: source <(finetune completion bash)"""
    typer.echo(get_completion_script(prog_name="finetune", complete_var="_FINETUNE_COMPLETE", shell=shell))


def jobs(ctx: typer.Context, incomplete: str) -> list[str]:
    given = ctx.find_root().params | {name: value for name, value in ctx.params.items() if value}
    with suppress(FinetuneError):
        client_class, local = finetune_client.Client, given.get("local")
        client = client_class.local(local) if local else client_class(given.get("namespace"), given.get("context"))
        return [job.name for job in client.list() if job.name.startswith(incomplete)]
    return []


def runs(ctx: typer.Context, incomplete: str) -> list[str]:
    """Offers the run folders in runs/ too. With nothing on offer, the shell completes a path."""
    folders = [str(path.parent) for path in sorted(Path("runs").glob("*/run.json"))]
    return [*(() if "/" in incomplete else jobs(ctx, incomplete)), *(f for f in folders if f.startswith(incomplete))]


def contexts(incomplete: str) -> list[str]:
    from finetune_client.cluster.kubeconfig import context_names

    # A completion has no way to show an error, such as that of a malformed kubeconfig.
    with suppress(Exception):
        return [name for name in context_names() if name.startswith(incomplete)]
    return []
