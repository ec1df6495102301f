"""`finetune run` and `finetune continue`: train on this machine, in the foreground."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.status import Status
from finetune_client import figures
from finetune_client.cli.arguments import (
    FAILED,
    Context,
    Follow,
    JobFile,
    Local,
    Namespace,
    NewName,
    OutputOption,
    Overrides,
    Run,
    Sweeps,
    job_named_by,
    opened_folder,
    refuse,
    say,
)
from finetune_client.cli.job_file import parse_overrides, parse_sweeps
from finetune_client.cli.jobs import print_statuses, report_submitted
from finetune_client.definition import JobDefinition, settings
from finetune_client.errors import InvalidInput

if TYPE_CHECKING:
    from finetune_client.local.driver import LocalRunResult


def run(
    file: JobFile,
    name: NewName = None,
    overrides: Overrides = None,
    sweeps: Sweeps = None,
    storage: Annotated[
        Path, typer.Option(metavar="DIR", help="Stands in for the claim: the run folder is DIR/<job name>.")
    ] = Path("runs"),
    output: OutputOption = None,
) -> None:
    """Run a job on this machine. Ctrl-C saves and stops, and the same command goes on from there."""
    definitions = JobDefinition.of(file).edited(parse_overrides(overrides), name).sweep(parse_sweeps(sweeps))
    _run_all(definitions, storage, as_json=bool(output))


def continue_(
    run: Run,
    name: NewName = None,
    overrides: Overrides = None,
    follow: Follow = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Start a new run from another's checkpoint and optimizer state: for more steps, new data or another rate."""
    changes = parse_overrides(overrides)
    if parent := job_named_by(run, namespace, context, local):
        report_submitted([parent.continued(name, changes)], follow, bool(output), is_sweep=False)
        return
    say(f"Reading {run}.")
    from finetune_client import continuing

    with opened_folder(run) as folder:
        definition = continuing.of_folder(folder, name, changes)
    _run_all([definition], Path(folder.uri()).parent, as_json=bool(output))


def _run_all(definitions: Sequence[JobDefinition], storage: Path, as_json: bool) -> None:
    """A job of a sweep that fails does not stop the others, and a signal does."""
    if any(definition.job.spec.suspend for definition in definitions):
        refuse("spec.suspend is true, so there is nothing to run. Add --set suspend=false.")
    is_sweep = bool(definitions[0].swept)
    # This comes before the slower imports, so that the command is never silent for long.
    say(f"Checking the files of {f'{len(definitions)} jobs' if is_sweep else definitions[0].name}.")
    statuses, exit_code = _refused(definitions, storage), FAILED
    if not statuses:
        exit_code = 0
        for definition in definitions:
            if is_sweep:
                say(f"{definition.name}: {settings(definition.swept)}")
            result = _run_one(definition, storage)
            statuses[definition.name], code = result.status, result.exit_code
            # A job that was about to finish does so in spite of a signal, which still ends the sweep.
            if result.stopped_by and definition is not definitions[-1]:
                code = 128 + result.stopped_by
            if (exit_code := max(exit_code, code)) > 128:
                say("Run the same command to go on.")
                break
    if is_sweep and len(statuses) == len(definitions) and exit_code < 128:
        _summarize_sweep(definitions, statuses, storage)
    if as_json:
        print_statuses(statuses, is_sweep)
    raise typer.Exit(exit_code)


def _refused(definitions: Sequence[JobDefinition], storage: Path) -> dict[str, Status]:
    """Returns the status of the first job that would fail at once for one of its files, by that job's name."""
    from finetune_client.local.checks import require_inputs, require_runnable
    from finetune_operator.lifecycle.phases import set_phase

    for definition in definitions:
        require_runnable(definition, storage)
    for definition in definitions:
        try:
            require_inputs(definition, storage)
        except InvalidInput as problem:
            say(f"{definition.name} has {settings(definition.swept)}. {problem}" if definition.swept else str(problem))
            status = Status(observed_generation=1)
            set_phase(status, ("Failed", problem.reason, problem.message), datetime.now(UTC))
            return {definition.name: status}
    return {}


def _run_one(definition: JobDefinition, storage: Path) -> "LocalRunResult":
    import asyncio

    from finetune_client.display import Display, JobView
    from finetune_client.foreground import recorded
    from finetune_client.local.driver import run_locally

    display, method = Display(), definition.job.spec.method
    job, root, agent = definition.job, storage.absolute(), definition.job.spec.agent
    with closing(JobView(display, method, with_logs=True)) as view:
        if agent and agent.external:
            with recorded(definition, root, view) as record:
                result = asyncio.run(run_locally(job, root, definition.folder, record, record.latest))
        else:
            result = asyncio.run(run_locally(job, root, definition.folder, view))
    if result.status.phase == "Succeeded":
        display.lines(figures.results(result.status, method, _as_argument(definition, storage)))
    return result


def _summarize_sweep(definitions: Sequence[JobDefinition], statuses: dict[str, Status], storage: Path) -> None:
    if failed := [name for name, status in statuses.items() if status.phase != "Succeeded"]:
        say(f"Failed: {', '.join(failed)}.")
    if finished := [_as_argument(each, storage) for each in definitions if each.name not in failed]:
        say(f"To see which is best: finetune compare {' '.join(finished)}")


def _as_argument(definition: JobDefinition, storage: Path) -> str:
    from finetune_client.local.checks import local_run_location

    location = local_run_location(definition, storage)
    return shlex.quote(location if "://" in location else str(storage / definition.name))
