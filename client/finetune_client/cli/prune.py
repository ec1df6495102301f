"""`finetune prune`: frees what finished runs no longer need."""

from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from finetune_api.terminal import printable
from finetune_client.cli.arguments import (
    FAILED,
    Context,
    Local,
    Namespace,
    OutputOption,
    Runs,
    opened_run,
    print_json,
    say,
    without_job_advice,
)
from finetune_client.errors import FinetuneError, InvalidArgument
from finetune_worker.common.errors import JobError


def prune(
    runs: Runs,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be freed, and delete nothing.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Delete finished runs' tokenised data and their checkpoints, but for the best and the last. Models stay."""
    reports, code = [], 0
    for run in dict.fromkeys(runs):
        # One run's trouble does not keep the others from being pruned.
        try:
            reports.append(_prune(run, dry_run, namespace, context, local))
        except (JobError, FinetuneError) as error:
            say(without_job_advice(error))
            code = max(code, error.exit_code if isinstance(error, FinetuneError) else FAILED)
            continue
        if not output:
            typer.echo(printable(_in_words(reports[-1])))
    if output:
        print_json(reports)
    raise typer.Exit(code)


def _prune(run: str, dry_run: bool, namespace: str | None, context: str | None, local: Path | None) -> dict[str, Any]:
    from finetune_worker.commands.prune import NotFinished, plan_pruning

    with opened_run(run, namespace, context, local) as folder:
        if folder.status and folder.status.phase not in ("Succeeded", "Failed"):
            raise NotFinished(f"The job {run} is {folder.status.phase}: it has not finished, so nothing is pruned.")
        if not folder.status and not (folder.exists("run.json") or folder.names_in("writers")):
            raise InvalidArgument(f"{run} is no run folder: it has no run.json. Name one such as runs/<job name>.")
        pruning, sizes = plan_pruning(folder), folder.sizes()
        removed = {
            path: sum(size for name, size in sizes.items() if name == path or name.startswith(f"{path}/"))
            for path in (*pruning.checkpoints, *pruning.data)
        }
        if not dry_run:
            pruning.carry_out(folder)
    return {
        "run": run,
        "dryRun": dry_run,
        "freedBytes": sum(removed.values()),
        "removed": [{"path": path, "bytes": size} for path, size in removed.items()],
        "keptSteps": sorted({name.step for name in pruning.kept}),
    }


def _in_words(report: dict[str, Any]) -> str:
    steps = report["keptSteps"]
    kept = f"the checkpoint{'s of steps' if len(steps) > 1 else ' of step'} {', '.join(map(str, steps))}"
    stays = f"The models{f' and {kept}' if steps else ''} stay."
    if not report["removed"]:
        return f"{report['run']}: there is nothing to free. {stays}"
    lines = [f"  {_size(each['bytes']):>10}  {each['path']}" for each in report["removed"]]
    verb = "would free" if report["dryRun"] else "freed"
    return "\n".join([f"{report['run']}: {verb} {_size(report['freedBytes'])}. {stays}", *lines])


def _size(count: int) -> str:
    return ByteSize(count).human_readable(separator=" ")
