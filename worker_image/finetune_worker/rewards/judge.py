"""A reward that has another model compare a group's episodes, through any OpenAI-style endpoint.

Use `finetune_worker.rewards.judge:reward` as an entrypoint, or `reward = Judge(...)` in a source.
"""

import asyncio
import json
import logging
import os
import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import openai

from finetune_worker.rewards.judge_answer import UnusableAnswer, scores_in
from finetune_worker.rewards.judge_prompt import Conversation, Question, as_shown, question_about

log = logging.getLogger(__name__)

_RUBRIC = "The best attempt does what the task asks, correctly and completely. Partial progress earns partial credit."
_TOO_LONG = re.compile(r"context.(length|window|size)|too (long|large)|maximum.{0,30}(tokens|length)", re.IGNORECASE)
_RETRIES_OF_A_REQUEST = 4
_WHERE_TO_SET = "in workers.env, or in your shell for a job on this machine"


class JudgeError(Exception):
    pass


class Judge:
    """Scores each episode of a group from 0 to 1. A setting that is left out comes from its JUDGE_ variable."""

    def __init__(
        self,
        model: str | None = None,
        base_url: str | None = None,
        *,
        api_key_variable: str | None = None,
        rubric: str | None = None,
        reference_column: str | None = None,
        request: Mapping[str, Any] | None = None,
        both_orders: bool = True,
        tries: int = 3,
        strict: bool = False,
    ) -> None:
        self._model, self._base_url = _required("model", model), _required("base_url", base_url)
        if urlsplit(self._base_url).scheme not in ("http", "https") or not urlsplit(self._base_url).hostname:
            raise JudgeError("the judge's base_url has to begin with http:// or https://, and name a host")
        if api_key_variable and not os.environ.get(api_key_variable):
            raise JudgeError(f"the judge's api_key_variable names {api_key_variable}: set that {_WHERE_TO_SET}")
        if tries < 1:
            raise JudgeError("the judge's tries has to be at least 1")
        # With no key at all, the library would send OPENAI_API_KEY to a host that it was not meant for.
        self._api_key = os.environ.get(api_key_variable or "JUDGE_API_KEY", "").strip() or "none"
        self._rubric = rubric or os.environ.get("JUDGE_RUBRIC") or _RUBRIC
        self._reference_column = reference_column or os.environ.get("JUDGE_REFERENCE_COLUMN")
        self._request = _request_from_variable() if request is None else dict(request)
        self._orders, self._tries, self._is_strict = (False, True) if both_orders else (False,), tries, strict
        self._clients: dict[asyncio.AbstractEventLoop, openai.AsyncOpenAI] = {}

    async def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        episode_messages: Sequence[Conversation] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        whole = episode_messages or list(map(_conversation, prompts, completions))
        shown = [as_shown(conversation) for conversation in whole]
        # Equal episodes are shown once, so that they cannot get different scores.
        candidates = [one for index, one in enumerate(shown) if one not in shown[:index]]
        reference, orders = self._reference(columns), self._orders[: len(candidates)]
        for number in range(self._tries):
            questions = [question_about(candidates, self._rubric, reference, number, order) for order in orders]
            answers = await asyncio.gather(*map(self._scores, questions))
            if usable := [answer for answer in answers if isinstance(answer, list)]:
                means = list(map(statistics.fmean, zip(*usable, strict=True)))
                return [means[candidates.index(one)] for one in shown]
        problem = f"was asked {self._tries} times, and in the end {answers[0]}"
        if self._is_strict:
            raise JudgeError(f"the judge {problem}")
        log.warning("The judge %s %s. This group gets no reward from it.", self._model, problem)
        return [None] * len(shown)

    def _reference(self, columns: Mapping[str, Any]) -> object:
        if self._reference_column and self._reference_column not in columns:
            raise JudgeError(f"the row has no column {self._reference_column}, which is the judge's reference_column")
        return columns[self._reference_column][0] if self._reference_column else None

    async def _scores(self, question: Question) -> list[float] | UnusableAnswer:
        try:
            return scores_in(await self._answer(question), question.labels)
        except UnusableAnswer as problem:
            return problem

    async def _answer(self, question: Question) -> str:
        messages: Any = question.messages
        endpoint = f"the judge at {urlsplit(self._base_url).netloc.rpartition('@')[2]}"
        try:
            reply = await self._client().chat.completions.create(
                model=self._model, messages=messages, extra_body=self._request
            )
        except openai.APIStatusError as error:
            if error.status_code == 413 or (error.status_code == 400 and _TOO_LONG.search(error.message)):
                raise UnusableAnswer(f"found the group too long ({error.message[:200]!r})") from None
            raise JudgeError(f"{endpoint} answered with the status {error.status_code}: {error.message!r}") from None
        except openai.APIConnectionError as error:
            raise JudgeError(f"{endpoint} cannot be reached: {error.__cause__ or error}") from None
        if not (choices := getattr(reply, "choices", None)):
            raise JudgeError(f"{endpoint} sent no chat completion; its base_url usually ends in /v1")
        if choices[0].finish_reason == "length":
            raise UnusableAnswer("was cut off by its limit of tokens")
        return choices[0].message.content or ""

    def _client(self) -> openai.AsyncOpenAI:
        # Connections belong to the loop that made them.
        if (loop := asyncio.get_running_loop()) not in self._clients:
            direct = openai.DefaultAsyncHttpxClient(mounts={"all://127.0.0.1": None, "all://localhost": None})
            client = openai.AsyncOpenAI(
                base_url=self._base_url, api_key=self._api_key, max_retries=_RETRIES_OF_A_REQUEST, http_client=direct
            )
            self._clients = {loop: client}
        return self._clients[loop]


def _required(name: str, value: str | None) -> str:
    if not (value := value or os.environ.get(f"JUDGE_{name.upper()}")):
        raise JudgeError(f"the judge has no {name}: set JUDGE_{name.upper()} {_WHERE_TO_SET}, or pass it to Judge")
    return value


def _request_from_variable() -> dict[str, Any]:
    try:
        return {**json.loads(os.environ.get("JUDGE_REQUEST") or '{"temperature": 0}')}
    except (ValueError, TypeError):
        raise JudgeError('JUDGE_REQUEST has to be a JSON object, such as {"max_tokens": 500}') from None


def _conversation(prompt: Any, completion: Any) -> Conversation:
    if isinstance(prompt, list):
        return [*prompt, *completion]
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]


def __getattr__(name: str) -> Judge:
    """Makes `reward` only when it is asked for, so that a missing variable is reported as the job loads it."""
    if name != "reward":
        raise AttributeError(name)
    return Judge()
