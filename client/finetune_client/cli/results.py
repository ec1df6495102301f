"""The commands that read a job's files: `logs`, `answers` and `download`."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from finetune_api.terminal import printable
from finetune_client.cli.arguments import (
    Context,
    Follow,
    JobName,
    Local,
    Namespace,
    OutputOption,
    Run,
    client_for,
    job_named_by,
    opened_folder,
    opened_run,
    print_json,
    refuse,
    say,
)


def logs(
    run: Run, follow: Follow = False, namespace: Namespace = None, context: Context = None, local: Local = None
) -> None:
    """Print the ranks' logs, of every attempt. They outlive the pods."""
    job, has_lines = job_named_by(run, namespace, context, local), False
    for line in job.logs(follow) if job else _lines_in(run, follow):
        typer.echo(line)
        has_lines = True
    if not has_lines:
        say(f"{run} has no logs. {(job and job.status.message) or ''}".strip())


def answers(
    run: Run,
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The evaluation's step, 0 for before training. Absent: the latest.")
    ] = None,
    wrong: Annotated[bool, typer.Option("--wrong", help="Only the answers that some metric scored below 1.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Print the model's answers to the held-out rows, beside the expected ones and their scores."""
    with opened_run(run, namespace, context, local) as folder:
        found = folder.answers(step)
    chosen = [answer for answer in found if not wrong or _is_wrong(answer["metrics"])]
    if output:
        print_json(chosen)
        return
    for answer in chosen:
        scores = ", ".join(f"{name} {value:g}" for name, value in answer["metrics"].items())
        typer.echo(printable(f"{answer['row']}: {scores}"))
        for label, key in (("Prompt", "prompt"), ("Expected", "expected"), ("Answer", "completion")):
            typer.echo(printable(f"  {f'{label}:':<10}{_as_text(answer.get(key))}".replace("\n", f"\n{'':12}")))
    say(f"{len(chosen):,} of {len(found):,} answers.")


def download(
    job: JobName,
    to: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    best: Annotated[bool, typer.Option("--best", help="The best checkpoint, in place of the final model.")] = False,
    step: Annotated[int | None, typer.Option(metavar="N", help="That step's checkpoint.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold the adapter into the base model.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
) -> None:
    """Bring a job's model to this machine, ready to load."""
    if best and step is not None:
        refuse("Give --step or --best, not both.")
    client_for(namespace, context, local).get(job).download(to, best=best, step=step, merge=merge)
    say(f"The model is in {to}.")


def _lines_in(location: str, follow: bool) -> Iterator[str]:
    from finetune_client.logs import POLL_SECONDS, LogTail
    from finetune_worker.run.result import RESULT_FILE

    tail = LogTail()
    with opened_folder(location) as folder:
        if follow and not folder.exists(RESULT_FILE):
            yield from tail.follow(folder, lambda: folder.exists(RESULT_FILE))
            # The ranks write their last lines after the result.
            time.sleep(2 * POLL_SECONDS)
        yield from tail.new_lines(folder)


def _is_wrong(scores: dict[str, float]) -> bool:
    from finetune_api.how import is_error_rate

    return any(value > 0 if is_error_rate(name) else value < 1 for name, value in scores.items())


def _as_text(value: object) -> str:
    """A prompt may be a conversation, of which the last message is what was answered."""
    if isinstance(value, list) and value and isinstance(value[-1], dict):
        value = value[-1].get("content") or value[-1]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
