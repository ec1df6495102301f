"""episodes/, which keeps each finished episode so that none is run twice.

A step's folder has parts, each with some episodes as lines of gzipped JSON. A later part's line replaces an earlier
one's. Once the step is complete, one last part has all of them.
"""

import gzip
import json
import logging
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from finetune_api.base import Document
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

FOLDER = "episodes"
NO_LABEL = -100
_PART = re.compile(r"\d+-\d+\.jsonl\.gz")


class SampledSequence(Document):
    ids: list[int]
    # A sampled token's label is its id. All others have NO_LABEL.
    labels: list[int]
    # The sampler's log-probability of each sampled token.
    log_probs: list[float]


class Episode(Document):
    # The row's index in the tokenised data. A row that is repeated has several, and each has a group of its own.
    group: int
    # The row's number in its split's files, from 0, and its file and line.
    row: int
    where: str
    generation: int
    # The number of steps that had gone into the policy that sampled it.
    policy_step: int
    # The whole conversation in OpenAI's form. The first `prompt_length` messages came before the model's first answer.
    messages: list[dict[str, Any]] = []
    prompt_length: int = 0
    sequences: list[SampledSequence] = []
    # The model's last answer, without and with its special tokens, and as ids.
    completion: str = ""
    raw_completion: str = ""
    completion_ids: list[int] = []
    # The number of completions that the model gave, and how many of those reached their limit of tokens.
    completions: int = 0
    cut_off: int = 0
    # What the agent returned, and each reward's value before its weight. A reward that has yet to run is missing.
    agent_reward: float | None = None
    rewards: dict[str, float | None] = {}
    # The total reward is set once all rewards have run, and the advantage once the whole step has.
    reward: float | None = None
    advantage: float | None = None
    # Why the episode is left out of its group, in words that complete "The agent …".
    failure: str | None = None
    traceback: str | None = None
    # The fence's number of the attempt that ran it.
    writer: int = 0
    # The job's rollouts.engine at the time.
    sampler: str = "builtin"

    @property
    def key(self) -> tuple[int, int]:
        return self.group, self.generation


@dataclass(frozen=True, order=True)
class Occasion:
    """The training of one step, or the evaluation after one."""

    step: int
    is_evaluation: bool = False

    @property
    def folder(self) -> str:
        return f"{FOLDER}/{'eval' if self.is_evaluation else 'step'}-{self.step:08}"


def stored_occasions(store: Store) -> list[Occasion]:
    found = (re.fullmatch(r"(step|eval)-(\d+)", name) for name in store.names_in(FOLDER))
    return sorted(Occasion(int(match[2]), match[1] == "eval") for match in found if match)


def parts_of(store: Store, occasion: Occasion) -> list[str]:
    return [f"{occasion.folder}/{name}" for name in store.names_in(occasion.folder) if _PART.fullmatch(name)]


def write_part(store: Store, occasion: Occasion, writer: int, number: int, episodes: Iterable[Episode]) -> str:
    """Returns the part's name. Those of one writer sort by their numbers, after all of earlier writers."""
    name = f"{occasion.folder}/{writer:06}-{number:09}.jsonl.gz"
    # pydantic's own encoder refuses half a surrogate pair, which an agent's text may have.
    lines = "".join(f"{json.dumps(episode.model_dump())}\n" for episode in episodes)
    store.write(name, gzip.compress(lines.encode(), compresslevel=1))
    return name


def read_episodes(store: Store, occasion: Occasion) -> list[Episode]:
    """Returns the newest record of each stored episode. The episodes of a complete step are in the step's order."""
    while True:
        # A running job removes parts once a later one has their episodes.
        with suppress(FileNotFoundError):
            newest: dict[tuple[int, int], Episode] = {}
            for name in parts_of(store, occasion):
                for episode in _read_part(store, name):
                    newest.pop(episode.key, None)
                    newest[episode.key] = episode
            return list(newest.values())


def _read_part(store: Store, name: str) -> list[Episode]:
    try:
        return [Episode.model_validate(json.loads(line)) for line in gzip.decompress(store.read(name)).splitlines()]
    except (gzip.BadGzipFile, EOFError, zlib.error, ValueError):
        log.warning("%s is damaged, so its episodes count as missing.", store.uri(name))
        return []
