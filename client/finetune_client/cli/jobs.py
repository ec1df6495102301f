"""The commands that submit, show and change jobs. Each is a call of the client, and its output."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.status import Status
from finetune_api.terminal import printable
from finetune_client.cli import job_tables
from finetune_client.cli.arguments import (
    FAILED,
    Context,
    Follow,
    JobFile,
    JobName,
    JobNames,
    Local,
    Namespace,
    NewName,
    OutputOption,
    Overrides,
    Sweeps,
    client_for,
    print_json,
    say,
)
from finetune_client.cli.job_file import parse_overrides, parse_sweeps
from finetune_client.definition import JobDefinition
from finetune_client.errors import JobFailed, JobNotFound

if TYPE_CHECKING:
    from finetune_client import Job


def submit(
    file: JobFile,
    name: NewName = None,
    overrides: Overrides = None,
    sweeps: Sweeps = None,
    follow: Follow = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Check a job, upload the local data, code and models that it names, and start it on the cluster."""
    values = parse_sweeps(sweeps)
    definition = JobDefinition.of(file).edited(parse_overrides(overrides), name)
    # A mistake in the job is reported even where there is no cluster.
    definition.sweep(values)
    jobs = client_for(namespace, context, local).sweep(definition, values)
    report_submitted(jobs, follow, bool(output), is_sweep=bool(values))


def list_(
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="List every namespace's.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """List the jobs, with their phase and progress."""
    manifests = [job.manifest for job in client_for(namespace, context, local).list(all_namespaces=all_namespaces)]
    if output:
        print_json(_as_list(manifests))
    elif manifests:
        typer.echo(printable("\n".join(job_tables.listing(manifests, all_namespaces))))
    else:
        say("There are no jobs.")


def status(
    job: JobName,
    follow: Follow = False,
    namespace: Namespace = None,
    context: Context = None,
    local: Local = None,
    output: OutputOption = None,
) -> None:
    """Show a job's state, its progress, and its evaluation before and after."""
    found = client_for(namespace, context, local).get(job)
    if follow:
        _follow([found], bool(output), is_sweep=False)
    elif output:
        print_json(found.status.to_dict())
    else:
        typer.echo(printable("\n".join(job_tables.description(found.manifest, found.arguments))))


def suspend(jobs: JobNames, namespace: Namespace = None, context: Context = None, local: Local = None) -> None:
    """Have a job save a checkpoint and free its workers."""
    for job in _all_of(jobs, namespace, context, local):
        say(f"Suspending {job.name}.")
        _tell_of(job, job.suspend())


def resume(jobs: JobNames, namespace: Namespace = None, context: Context = None, local: Local = None) -> None:
    """Have a suspended or failed job go on from its newest checkpoint."""
    for job in _all_of(jobs, namespace, context, local):
        _tell_of(job, job.resume())


def delete(jobs: JobNames, namespace: Namespace = None, context: Context = None, local: Local = None) -> None:
    """Stop and delete a job. Its run folder stays."""
    for job in _all_of(jobs, namespace, context, local):
        job.delete()
        say(f"Deleted the job {job.name}. Its files stay.")


def report_submitted(jobs: Sequence["Job"], follow: bool, as_json: bool, is_sweep: bool) -> None:
    if follow:
        _follow(jobs, as_json, is_sweep)
    elif as_json:
        print_json(_as_list([job.manifest for job in jobs]) if is_sweep else jobs[0].manifest)
    else:
        say(f"To follow {jobs[0].name if is_sweep else 'it'}: finetune status {jobs[0].arguments} --follow")


def print_statuses(statuses: dict[str, Status], is_sweep: bool) -> None:
    named = [{"name": name} | status.to_dict() for name, status in statuses.items()]
    print_json(named if is_sweep else next(iter(statuses.values())).to_dict())


def _follow(jobs: Sequence["Job"], as_json: bool, is_sweep: bool) -> None:
    statuses = {}
    for job in jobs:
        if is_sweep:
            say(f"Following {job.name}.")
        try:
            statuses[job.name] = job.wait()
        except JobFailed as failure:
            say(str(failure))
            statuses[job.name] = failure.status
        except JobNotFound:
            if not is_sweep:
                raise
            say(f"{job.name} has been deleted meanwhile, so how it ended is not known.")
    if as_json:
        print_statuses(statuses, is_sweep)
    if len(statuses) < len(jobs) or any(status.phase == "Failed" for status in statuses.values()):
        raise typer.Exit(FAILED)


def _all_of(names: list[str], namespace: str | None, context: str | None, local: Local) -> list["Job"]:
    """Finds all the jobs before any is changed."""
    client = client_for(namespace, context, local)
    return [client.get(name) for name in dict.fromkeys(names)]


def _tell_of(job: "Job", status: Status) -> None:
    say(f"{job.name} is {status.phase}. {status.message or ''}".strip())


def _as_list(manifests: list[dict]) -> dict:
    return {"apiVersion": "v1", "kind": "List", "items": manifests}
