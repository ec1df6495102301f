"""Decides whether a reward scores episodes or groups, and puts its arguments together."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from finetune_worker.rollout.calls import Exchange

# Some of TRL's rewards name only the ids.
_OF_GROUPS = {"completions", "completion_ids"}


@dataclass(frozen=True)
class Signature:
    names: frozenset[str]
    # Whether the function has `**row`.
    takes_all: bool

    @property
    def is_of_groups(self) -> bool:
        return bool(self.names & _OF_GROUPS) and "completion" not in self.names

    def wants_group(self, columns: Mapping[str, Any]) -> bool:
        """A function that asks for a column called `completions` gets that column, and one episode at a time."""
        return self.is_of_groups and not self.names & {"prompts", *_OF_GROUPS} <= columns.keys()

    def select(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if self.takes_all else {name: arguments[name] for name in self.names & arguments.keys()}


def episode_arguments(exchange: Exchange, signature: Signature) -> dict[str, Any]:
    # A reward may pass its `**row` on, so that gets nothing but the row's columns, `prompt` and `completion`.
    offered = {"raw_completion": exchange.raw_completion, "messages": exchange.messages}
    named = {name: value for name, value in offered.items() if name in signature.names}
    return {**named, **exchange.columns, "prompt": exchange.prompt, "completion": exchange.completion}


def group_arguments(exchanges: Sequence[Exchange], signature: Signature) -> dict[str, list[Any]]:
    """Returns lists over the group, as TRL's GRPOTrainer passes them."""
    # Rows of conversations have a column `messages`, which hides the argument of that name.
    each = [{"episode_messages": exchange.messages} | episode_arguments(exchange, signature) for exchange in exchanges]
    # What TRL does not pass goes only to a function that names it.
    passed = (exchanges[0].columns.keys() - {"prompt", "completion"}) | signature.names
    return {name: [one.get(name) for one in each] for name in each[0] if name in passed} | {
        "prompts": [exchange.prompt for exchange in exchanges],
        "completions": [_completion(exchange) for exchange in exchanges],
        "completion_ids": [exchange.completion_ids for exchange in exchanges],
    }


def _completion(exchange: Exchange) -> str | list[dict[str, Any]]:
    if not isinstance(exchange.prompt, list):
        return exchange.completion
    turns = exchange.messages[exchange.prompt_length :]
    if len(turns) <= 1 and not any(turn.get("tool_calls") for turn in turns):
        # The reasoning stays in the text, where TRL's rewards look for it.
        return [{"role": "assistant", "content": exchange.completion}]
    return [_as_in_transformers(turn) for turn in turns]


def _as_in_transformers(message: dict[str, Any]) -> dict[str, Any]:
    """There a message always has text, and a tool call's arguments are an object."""
    calls = [_with_parsed_arguments(call) for call in message.get("tool_calls") or ()]
    return message | {"content": message.get("content") or ""} | ({"tool_calls": calls} if calls else {})


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    with suppress(KeyError, TypeError, ValueError):
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    return call
