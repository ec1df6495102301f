"""Shows what the worker's code logs, for the commands that call it in their own process."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from finetune_api.terminal import printable


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        line = printable(f"{'Warning: ' if is_warning else ''}{record.getMessage()}")
        typer.secho(line, err=True, fg="yellow" if is_warning else None)


@contextmanager
def log_on_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("finetune_worker"), _StderrHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
