"""Keeps escape codes out of what a command does not print itself: libraries' logs and warnings, and tracebacks."""

import logging
import traceback
from typing import Any

import typer

from finetune_api.terminal import printable
from finetune_client.cli.arguments import FAILED, say


class _PrintableRecord(logging.LogRecord):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if self.exc_info:
            # A formatter prints this text in place of formatting the exception itself.
            self.exc_text = _traceback(*self.exc_info)

    def getMessage(self) -> str:
        return printable(super().getMessage())


def _traceback(*exception: Any) -> str:
    return printable("".join(traceback.format_exception(*exception))).rstrip()


class EscapingTyper(typer.Typer):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        make_record = logging.getLogRecordFactory()
        warnings, handler = logging.getLogger("py.warnings"), logging.StreamHandler()
        logging.setLogRecordFactory(_PrintableRecord)
        logging.captureWarnings(True)
        warnings.addHandler(handler)
        try:
            return super().__call__(*arguments, **keywords)
        except Exception as error:
            say(_traceback(error))
            raise SystemExit(FAILED) from None
        finally:
            warnings.removeHandler(handler)
            logging.captureWarnings(False)
            logging.setLogRecordFactory(make_record)
