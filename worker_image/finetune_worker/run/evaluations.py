"""evaluations/, which has the answers of each evaluation and the figures from before the first step."""

import json
import logging
from collections.abc import Iterable
from typing import Any

from finetune_api.status import Baseline
from finetune_worker.run.checksums import verified, with_checksum
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

FOLDER = "evaluations"
_BASELINE_FILE = f"{FOLDER}/baseline.json"


def answers_file(step: int) -> str:
    return f"{FOLDER}/step-{step:08}.jsonl"


def write_answers(store: Store, step: int, answers: Iterable[dict[str, Any]]) -> None:
    with store.writing(answers_file(step)) as file:
        for answer in answers:
            file.write(f"{json.dumps(answer, ensure_ascii=False)}\n".encode(errors="replace"))


def read_baseline(store: Store, made_from: str | None = None) -> Baseline | None:
    """Returns None if it is missing or damaged, or if it was not `made_from` the same model, rows and metrics."""
    try:
        content = verified(store.read(_BASELINE_FILE))
        return Baseline.model_validate(content) if made_from in (None, content["madeFrom"]) else None
    except FileNotFoundError:
        return None
    except ValueError:
        log.warning("%s is damaged, so the next attempt makes it again.", store.uri(_BASELINE_FILE))
        return None


def write_baseline(store: Store, baseline: Baseline, made_from: str) -> None:
    store.write(_BASELINE_FILE, with_checksum(baseline.to_dict() | {"madeFrom": made_from}))
