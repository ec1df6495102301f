"""`finetune check`: shows what a job would train on."""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import ByteSize, TypeAdapter
from rich.console import Console
from rich.text import Text

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, JobFile, OutputOption, Overrides, job_from, refuse, require_worker
from finetune_client.cli.worker_log import log_on_stderr
from finetune_client.preflight import first_problem
from finetune_worker.common.errors import JobError
from finetune_worker.compat.light_imports import importing_lightly

if TYPE_CHECKING:
    from finetune_worker.commands.check import Preview, ShownMedia
    from finetune_worker.data.media.items import MediaSpan
    from finetune_worker.data.rows import Row, TokenSequence
    from finetune_worker.planner.forecast import Forecast

IGNORE_INDEX = -100
_SUPERVISED_STYLE, _MEDIA_STYLE, _OPEN, _CLOSE = "green", "cyan", "⟦", "⟧"


def _parse_size(text: str) -> ByteSize:
    with suppress(ValueError):
        # Kubernetes writes 80Gi for 80GiB.
        if size := TypeAdapter(ByteSize).validate_python(f"{text}B" if text.endswith("i") else text):
            return size
    raise typer.BadParameter(f"{printable(text)} is not a size, such as 80Gi or 24GB.")


def check(
    file: JobFile,
    overrides: Overrides = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="Show the first N rows.")] = 3,
    storage: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the run folder of model.fromJob is, as for `run`.")
    ] = Path("runs"),
    memory: Annotated[
        ByteSize | None,
        typer.Option(
            parser=_parse_size, metavar="SIZE", help="Plan for ranks with this much memory each, such as 80Gi."
        ),
    ] = None,
    output: OutputOption = None,
) -> None:
    """Read a job's data without loading weights, and show what would be trained and the memory that it would take."""
    job = job_from(file, overrides)
    if problem := first_problem(job, file.absolute().parent):
        refuse(f"{problem.reason}: {problem.message}", FAILED)
    require_worker("Checking a job")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The Hub's client would draw a bar for each look at its cache.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with importing_lightly():
        from finetune_worker.commands.check import preview

    try:
        with log_on_stderr():
            found = preview(job, file.absolute().parent, storage.absolute(), show, memory)
    except JobError as error:
        refuse(f"{type(error).__name__}: {error}", FAILED)
    if output:
        typer.echo(json.dumps(_as_json(found)))
    else:
        _show(found)


def _is_task(row: "Row") -> bool:
    """An agent's row has only columns."""
    return not len(row[0])


def _annotations(row: "Row") -> dict[str, Any]:
    """A prompt's source is its row, and an answer's is what the method has to know of it, such as its label."""
    return json.loads(row[0].source) if row[0].source and row[0].supervised.any() else {}


def _as_json(found: "Preview") -> dict[str, Any]:
    def placed(span: "MediaSpan", shown: "ShownMedia") -> dict[str, Any]:
        where = {"start": span.start, "tokens": span.end - span.start}
        return {"kind": span.kind, "path": shown.path or None, **shown.size, **where}

    def labelled(sequence: "TokenSequence", media: dict[str, "ShownMedia"]) -> dict[str, Any]:
        ids = sequence.ids.tolist()
        pairs = zip(ids, sequence.supervised, strict=True)
        tokens = {"ids": ids, "labels": [token if supervised else IGNORE_INDEX for token, supervised in pairs]}
        return tokens | ({"media": [placed(span, media[span.key]) for span in sequence.media]} if media else {})

    def sample(row: "Row", media: dict[str, "ShownMedia"]) -> dict[str, Any]:
        if _is_task(row):
            return {"sequences": [], "columns": json.loads(row[0].source)["cells"]}
        return {"sequences": [labelled(sequence, media) for sequence in row], **_annotations(row)}

    summary = found.summary
    return {
        **summary.counts.to_dict(),
        "tokens": summary.tokens,
        "supervisedTokens": summary.supervised_tokens,
        "longestSequence": summary.longest_sequence,
        **({"mediaFiles": summary.media.count, "mediaTokens": summary.media.tokens} if summary.media else {}),
        "steps": found.steps,
        "warnings": summary.warnings,
        **({"notes": found.notes} if found.notes else {}),
        **(_forecast_as_json(found.forecast) if found.forecast else {}),
        "samples": list(map(sample, found.rows, found.media)),
    }


def _forecast_as_json(forecast: "Forecast") -> dict[str, Any]:
    chosen = {"type", "precision", "micro_batch_tokens", "activation_checkpointing", "parallelism"}
    return {
        "device": forecast.plan.estimate.device,
        "strategy": forecast.plan.settings.model_dump(include=chosen),
        "memoryPerRankBytes": forecast.plan.estimate.training,
        "saveBufferBytes": forecast.plan.estimate.save_buffer,
        "checkpointBytes": forecast.checkpoint_bytes,
    }


def _show(found: "Preview") -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    has_colour = console.color_system is not None and not console.no_color
    for number, (row, media) in enumerate(zip(found.rows, found.media, strict=True), start=1):
        if _is_task(row):
            console.print(f"Row {number}: the agent gets these columns", style="bold")
            for name, value in json.loads(row[0].source)["cells"].items():
                console.print(printable(f"{name}: {json.dumps(value, ensure_ascii=False)}"))
            console.print()
            continue
        for index, sequence in enumerate(row, start=1):
            which = f", sequence {index} of {len(row)}" if len(row) > 1 else ""
            size = f"{len(sequence):,} tokens, {sequence.supervised.sum():,} supervised"
            size += "".join(f", {name} {json.dumps(value)}" for name, value in _annotations(row).items())
            console.print(f"Row {number}{which}: {size}", style="bold")
            for name, span in _named_media(sequence).items():
                console.print(f"{name.capitalize()}: {_described(media[span.key])}, {span.end - span.start:,} tokens")
            console.print(_rendered(sequence, found.tokenizer, has_colour), end="\n\n")
    if any(row[0].supervised.any() for row in found.rows):
        legend = "The label rates" if _annotations(found.rows[0]) else "The model learns"
        console.print(Text.assemble(f"{legend} what is ", _supervised("like this", has_colour), "."), end="\n\n")
    for note in found.notes:
        console.print(note, end="\n\n")
    summary, counts = found.summary, found.summary.counts
    of_tokens = {
        "Truncated": counts.truncated,
        "Tokens": summary.tokens,
        "Supervised tokens": summary.supervised_tokens,
        "Media tokens": summary.media and summary.media.tokens,
        "Longest sequence": summary.longest_sequence,
    }
    figures = {
        "Rows": counts.rows,
        "Evaluation rows": counts.eval_rows,
        "Skipped": counts.skipped,
        "Media files": summary.media and summary.media.count,
        # An agent's rows have no tokens until its episodes have run.
        **(of_tokens if summary.tokens else {}),
        "Steps": found.steps,
        "Warnings (above)": len(summary.warnings) or None,
    }
    for name, figure in figures.items():
        if figure is not None:
            console.print(f"{name:<18}{figure:>14,}")
    if found.forecast:
        _show_forecast(console, found.forecast)


def _show_forecast(console: Console, forecast: "Forecast") -> None:
    from finetune_worker.planner.plan import format_bytes

    plan = forecast.plan
    console.print(f"{'Memory per rank':<18}{format_bytes(plan.estimate.training):>14}")
    console.print(f"{'Buffer for saves':<18}{format_bytes(plan.estimate.save_buffer):>14} more, in host memory")
    console.print(f"{'Checkpoint size':<18}{format_bytes(forecast.checkpoint_bytes):>14}", end="\n\n")
    console.print(f"On {'GPUs' if plan.estimate.device == 'cuda' else 'CPU'} it would run {plan.reason}")
    if not plan.fits:
        console.print("That does not fit.", style="yellow")


def _named_media(sequence: "TokenSequence") -> dict[str, "MediaSpan"]:
    nouns, numbers = {"image": "picture", "audio": "clip"}, {"image": itertools.count(1), "audio": itertools.count(1)}
    return {f"{nouns[span.kind]} {next(numbers[span.kind])}": span for span in sequence.media}


def _described(media: "ShownMedia") -> str:
    size = "{seconds:.2f} seconds" if "seconds" in media.size else "{width} by {height} pixels"
    return f"{printable(media.path) or 'inside the row'}, {size.format_map(media.size)}"


def _rendered(sequence: "TokenSequence", tokenizer: Any, has_colour: bool) -> Text:
    def decode(start: int, end: int) -> str:
        return tokenizer.decode(sequence.ids[start:end].tolist(), clean_up_tokenization_spaces=False)

    # A picture's tokens would fill the screen, so its name stands for them.
    names = [""] * len(sequence)
    for name, span in _named_media(sequence).items():
        names[span.start : span.end] = [name] * (span.end - span.start)
    text, start = Text(), 0
    for (supervised, name), run in itertools.groupby(zip(sequence.supervised, names, strict=True)):
        end, before = start + len(list(run)), max(0, start - 1)
        if name:
            text.append(f"[{name}]", _MEDIA_STYLE)
            start = end
            continue
        # The span is decoded together with the token before it, because a tokenizer may drop a leading space.
        prefix, with_prefix = decode(before, start), decode(before, end)
        part = printable(with_prefix[len(prefix) :] if with_prefix.startswith(prefix) else decode(start, end))
        text.append(_supervised(part, has_colour) if supervised else part)
        start = end
    return text


def _supervised(text: str, has_colour: bool) -> Text:
    # A line break cannot show a colour, so it gets a visible arrow.
    return Text(text.replace("\n", "↵\n"), _SUPERVISED_STYLE) if has_colour else Text(f"{_OPEN}{text}{_CLOSE}")
