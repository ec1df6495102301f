"""`finetune doctor`: checks that this machine trains correctly, and shows the results."""

import asyncio
import json
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, OutputOption, refuse, require_worker
from finetune_worker.doctor.results import ENGINES, TIME_LIMIT_SECONDS, CheckReport, DoctorOptions, DoctorReport
from finetune_worker.doctor.supervisor import run_suite

_STYLES = {"passed": "green", "warning": "yellow", "skipped": "dim", "failed": "bold red"}
# The table gets this width in a file or a pod's log, which has no width of its own.
_WIDTH = 140


def doctor(
    engines: Annotated[
        list[str] | None,
        typer.Option(
            "--engine", metavar="NAME", help=f"Check only this engine. Repeat it for more: {', '.join(ENGINES)}."
        ),
    ] = None,
    speed: Annotated[bool, typer.Option(help="Measure speed and memory too.")] = True,
    compiled: Annotated[bool, typer.Option(help="Measure the speed with strategy.compile too.")] = True,
    small: Annotated[bool, typer.Option("--small", help="Measure at the CPU's size on a GPU too.")] = False,
    time_limit: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="For all checks. One check may take a quarter of it.")
    ] = TIME_LIMIT_SECONDS,
    output: OutputOption = None,
) -> None:
    """Check that this machine trains correctly under each engine, and measure how fast. It needs no network."""
    if unknown := [name for name in engines or () if name not in ENGINES]:
        refuse(f"--engine {unknown[0]}: there is no such engine. Use one of {', '.join(ENGINES)}.")
    require_worker("The doctor")
    chosen = [name for name in ENGINES if not engines or name in engines]
    options = DoctorOptions(engines=chosen, speed=speed, compiled=compiled, small=small, time_limit=time_limit)
    try:
        report, stopped_by = asyncio.run(run_suite(options, _show_progress))
    except OSError as error:
        refuse(f"The doctor could not start: {error}. Set TMPDIR to a folder that it may write to.", FAILED)
    if output:
        typer.echo(json.dumps(report.to_dict(), indent=2))
    else:
        _show(report)
    raise typer.Exit(128 + stopped_by if stopped_by else 0 if report.passed else FAILED)


def _show_progress(check: CheckReport) -> None:
    if check.status == "running":
        typer.echo(f"Checking: {check.name}", err=True)


def _show(report: DoctorReport) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _WIDTH
    failed = [check for check in report.checks if check.status == "failed"]
    for check in failed:
        if check.log:
            console.print(f"\nThe end of the log of {check.name}:", style="bold")
            console.print(printable(check.log), soft_wrap=True)
    columns = Column("Check", no_wrap=True), "Result", Column("Found", overflow="fold"), Column("Time", justify="right")
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for check in report.checks:
        seconds = "" if check.status == "skipped" else f"{check.seconds:.0f} s"
        table.add_row(check.name, Text(check.status, _STYLES[check.status]), printable(check.summary), seconds)
    console.print(table)
    conclusion = f"Failed: {'; '.join(check.name for check in failed)}." if failed else "No check failed."
    console.print(f"{conclusion} It took {report.seconds:.0f} s.")
