"""Reads the text of --set and --sweep, and applies it to a job file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from finetune_api.job import FineTuneJob
from finetune_client.changes import Change
from finetune_client.definition import JobDefinition, parse_yaml
from finetune_client.errors import JobFileError


def load_job(path: Path, overrides: list[str]) -> FineTuneJob:
    return JobDefinition.of(path).edited(parse_overrides(overrides)).job


def parse_overrides(overrides: Sequence[str] | None) -> list[Change]:
    return [_parse_override(override) for override in overrides or ()]


def parse_sweeps(sweeps: Sequence[str] | None) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for sweep in sweeps or ():
        path, _, text = sweep.partition("=")
        if path in axes:
            raise JobFileError(f"--sweep {path} is given twice. List all its values in one, with commas between them.")
        # The values are read as a YAML list, so that a comma within brackets or quotes does not split one.
        axes[path] = parse_yaml(f"[{text}]", f"--sweep {path}")[0]
    return axes


def _parse_override(override: str) -> Change:
    path, equals, text = override.partition("=")
    if not equals and path.endswith("-"):
        return Change(path[:-1], removes=True)
    if not equals:
        raise JobFileError(f"--set {override}: expected PATH=VALUE, such as training.learningRate=1e-4.")
    values = parse_yaml(text, f"--set {path}")
    # No text at all is more likely an unset shell variable than a wish to remove the field.
    return Change.to(path, values[0]) if values else Change(path)
