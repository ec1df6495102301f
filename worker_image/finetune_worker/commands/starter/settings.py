"""Chooses a first job's evaluation and training settings, so that a small file is learnt on a laptop."""

import math
from typing import Any

from finetune_worker.commands.starter.survey import Survey

# Each held-out row is answered twice, which takes longer than training on it.
MAX_HELD_OUT = 200
DOCUMENT_TOKENS = 512
_BYTES_PER_TOKEN = 5
_LONGEST_SHORT_ANSWER, _MOST_NEW_TOKENS = 60, 512
# A small file is repeated until the run has about this many steps.
_STEPS = 60
# A new projector starts from nothing, and needs longer.
_PROJECTOR_STEPS = 200
# Where the questions vary more, the answers are not what the clips say.
_MOST_PROMPTS_TO_TRANSCRIBE = 3
# Only sft on answers gains from more than a few epochs.
_MOST_EPOCHS, _MOST_SFT_EPOCHS = 3, 10
# The rates of a LoRA adapter, for a small model and for any other, where None leaves it to the method's default.
_LEARNING_RATES, _SFT_LEARNING_RATES = (1e-4, None), (1e-3, 2e-4)

EXAMPLE_REWARD = """\
def reward(prompt, completion, **row):
    return -len(completion) / 100
"""


def expected_rows(survey: Survey, file_bytes: int) -> int:
    """Estimates the job's rows. A long document becomes several, and a large file has only been read in part."""
    rows = max(survey.rows, survey.document_bytes // (_BYTES_PER_TOKEN * DOCUMENT_TOKENS))
    return rows if survey.is_whole else max(rows, rows * file_bytes // survey.all_bytes)


def metrics_for(survey: Survey) -> list[str]:
    """Names the built-in metrics that say whether an answer is right. No such metric can judge prose."""
    if not (sizes := sorted(survey.answer_bytes)):
        return []
    if survey.tool_calls >= 0.2 * len(sizes):
        return ["toolCallMatch"]
    if survey.json_answers >= 0.9 * len(sizes):
        return ["jsonMatch", "validJson"]
    metrics = ["exactMatch"] if sizes[int(0.9 * (len(sizes) - 1))] <= _LONGEST_SHORT_ANSWER else []
    is_transcription = "audio" in survey.media_kinds and len(survey.questions) <= _MOST_PROMPTS_TO_TRANSCRIBE
    return ["wordErrorRate", *metrics] if is_transcription else metrics


def evaluation_for(survey: Survey, metrics: list[str]) -> dict[str, Any]:
    # No token is shorter than a byte, and the stop token has to fit too.
    longest = 8 * math.ceil((max(survey.answer_bytes) + 1) / 8)
    return {"metrics": [{"name": name} for name in metrics], "maxNewTokens": min(longest, _MOST_NEW_TOKENS)}


def held_out_share(survey: Survey, rows: int, has_metrics: bool) -> float | None:
    """Few rows are all needed for training, unless holding some out gives a score that anyone can read."""
    different = len(survey.hashes) if rows == survey.rows else rows
    if different < (5 if has_metrics else 50):
        return None
    return max(1e-4, float(f"{min(0.2 if has_metrics else 0.1, MAX_HELD_OUT / rows):.1g}"))


def label_weights(survey: Survey) -> dict[str, float]:
    """Gives the rarer kind of rated rows the weight that makes up for its number."""
    counts = {"desirableWeight": survey.labels[True], "undesirableWeight": survey.labels[False]}
    weights = {name: round(max(counts.values()) / count, 1) for name, count in counts.items() if count}
    return {name: weight for name, weight in weights.items() if weight > 1}


def training_for(
    method: str, survey: Survey, trained_rows: int, is_small_model: bool, has_new_projector: bool
) -> dict[str, Any]:
    batch_size = 4 if method == "grpo" or trained_rows < 32 else 8
    most = _MOST_SFT_EPOCHS if method == "sft" and not survey.document_bytes else _MOST_EPOCHS
    steps = _PROJECTOR_STEPS if has_new_projector else _STEPS
    epochs = min(most, max(1, round(steps / math.ceil(trained_rows / batch_size))))
    rate = (_SFT_LEARNING_RATES if method == "sft" else _LEARNING_RATES)[not is_small_model]
    return {"epochs": epochs, "batchSize": batch_size} | ({"learningRate": rate} if rate else {})
