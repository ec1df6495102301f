"""The `finetune` script's entry point, which registers the commands and reports the client's errors."""

import signal
import threading
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from finetune_client.cli import (
    chat,
    check,
    compare,
    completion,
    doctor,
    episodes,
    export,
    init,
    jobs,
    plot,
    prune,
    results,
    run,
    serve,
)
from finetune_client.cli.arguments import Context, Namespace, refuse
from finetune_client.cli.safe_output import EscapingTyper
from finetune_client.errors import FinetuneError

# --help lists the commands in these groups.
_COMMANDS: dict[str, tuple[Callable[..., None], ...]] = {
    "Prepare a job": (init.init, check.check),
    "Train": (run.run, jobs.submit, run.continue_),
    "Watch and change jobs": (jobs.list_, jobs.status, results.logs, jobs.suspend, jobs.resume, jobs.delete),
    "Judge the result": (results.answers, episodes.episodes, plot.plot, compare.compare),
    "Try the model": (chat.chat, serve.serve),
    "Take the model": (results.download, export.export),
    "Free storage": (prune.prune,),
    "Look after this machine": (doctor.doctor, completion.completion),
}


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        # With this, SIGTERM also removes a pod for files or a half-written folder, as Ctrl-C does.
        is_main = threading.current_thread() is threading.main_thread()
        before = signal.signal(signal.SIGTERM, _exit_on_signal) if is_main else None
        try:
            return super().invoke(ctx)
        except FinetuneError as error:
            refuse(str(error), error.exit_code)
        finally:
            if is_main:
                signal.signal(signal.SIGTERM, before)


def _exit_on_signal(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        typer.echo(f"finetune {version('finetune-operator')}")
        raise typer.Exit


app = EscapingTyper(
    cls=_Commands,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)


@app.callback()
def finetune(
    ctx: typer.Context,
    namespace: Namespace = None,
    context: Context = None,
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Fine-tune language models, on Kubernetes or on this machine. Begin with `finetune init DATA`."""
    # As with kubectl, these two may come before the command as well as after it.
    ctx.default_map = {str(ctx.invoked_subcommand): {"namespace": namespace, "context": context}}


for task, commands in _COMMANDS.items():
    for command in commands:
        app.command(command.__name__.rstrip("_"), rich_help_panel=task)(command)
