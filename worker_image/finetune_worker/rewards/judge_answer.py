"""Reads the scores out of a judge's answer, which a weak judge seldom gives in the form that it was asked for."""

import json
import re
from collections.abc import Iterator, Sequence

from finetune_worker.rewards.judge_prompt import BEST_SCORE

_NUMBER = rf"(-?\d+(?:\.\d+)?)(?:\s*(?:/|out of)\s*{BEST_SCORE})?"


class UnusableAnswer(Exception):
    """The message completes "The judge …"."""


def scores_in(answer: str, labels: Sequence[str]) -> list[float]:
    """Returns each label's score, from 0 to 1. Where the judge gives several, its last word counts."""
    answer = answer.rpartition("</think>")[2]
    found = dict(_in_prose(answer, labels))
    for value in _json_values(answer):
        found.update(_in_json(value, labels))
    if missing := [label for label in labels if label not in found]:
        raise UnusableAnswer(f"gave no score for {len(missing)} of {len(labels)} attempts in {answer[-200:]!r}")
    if wrong := [score for score in found.values() if not 0 <= score <= BEST_SCORE]:
        raise UnusableAnswer(f"gave the score {wrong[0]:g}, which is not between 0 and {BEST_SCORE}")
    return [found[label] / BEST_SCORE for label in labels]


def _in_prose(answer: str, labels: Sequence[str]) -> Iterator[tuple[str, float]]:
    # The number has to end its phrase, or "B2CD: 3 mistakes" would be a score.
    pattern = rf"\b({'|'.join(labels)})[\"'*\s]*[:=][\"'*\s]*{_NUMBER}[\"'*]*[ \t]*(?=[,;}}(\n]|\.(?!\d)|- |$)"
    return ((match[1], float(match[2])) for match in re.finditer(pattern, answer))


def _json_values(answer: str) -> Iterator[object]:
    decoder, position = json.JSONDecoder(), 0
    while (position := answer.find("{", position)) >= 0:
        try:
            value, position = decoder.raw_decode(answer, position)
            yield value
        except (ValueError, RecursionError):
            position += 1


def _in_json(value: object, labels: Sequence[str]) -> Iterator[tuple[str, float]]:
    """Takes {label: score}, {label: {"score": score}} and {"id": label, "score": score}, at any depth."""
    pending = [value]
    for item in pending:
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
            named = [one for one in item.values() if one in labels]
            for label, given in [*item.items(), *((one, item) for one in named if len(named) == 1)]:
                if label in labels and (score := _score(given)) is not None:
                    yield label, score


def _score(value: object) -> float | None:
    match = re.fullmatch(_NUMBER, str(value.get("score") if isinstance(value, dict) else value).strip())
    return float(match[1]) if match else None
