"""Finds the tokens that a chat template writes between a sampled turn and the next answer."""

import re
import secrets
from contextlib import suppress
from dataclasses import replace

from finetune_worker.data.chat_template import MARKER
from finetune_worker.data.encoder import token_pattern
from finetune_worker.data.rows import Chat, Message, exchange
from finetune_worker.data.template_coverage import is_rendered, reasoning_of
from finetune_worker.data.tool_calls import function_of
from finetune_worker.serving.chat_format import TEMPLATE_ERRORS, ChatFormat
from finetune_worker.serving.errors import ApiError
from finetune_worker.serving.reasoning import BLOCKS
from finetune_worker.serving.turns import Turn

# This stands in for an answer. It is random, so that no message can hold it, and never reaches a prompt.
_STAND_IN = f"m{secrets.token_hex(12)}"
_REASONING = re.compile("|".join([r"reasoning_content|[.'\"](thinking|reasoning)\b", *map(re.escape, BLOCKS.values())]))


class Continuation:
    def __init__(self, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._ids = {text: token for token, text in chat_format.vocabulary.special.items()}
        self._stops = {token: text for text, token in self._ids.items() if token in chat_format.turn_stop_ids}
        # These do nothing but end a turn. GLM's templates have none, and end a turn with the next one's header.
        self._plain_ends = set(self._tokens_after_answer(followed=False))
        # gpt-oss's and OLMo's write another token once a turn is history.
        self._rewritten_ends = (
            set(self._tokens_after_answer(followed=True)[: bool(self._plain_ends)]) - self._plain_ends
        )
        # To a template that knows no reasoning, that is part of the text, and only the parser has taken it out.
        self._knows_reasoning = bool(_REASONING.search(str(chat_format.tokenizer.chat_template)))
        self._end = token_pattern([*self._stops.values(), *chat_format.turn_ends.tokens])

    def ids_after(self, turn: Turn, chat: Chat, text: str) -> list[int] | None:
        """`text` is the prompt for a chat that holds the turn. Returns None if it rewrites what the model has seen."""
        data = text.encode()
        if not (turn.prompt and turn.prompt.starts(data)):
            return None
        written = data[turn.prompt.length :].decode()
        stop = self._stops.get(turn.sampled[-1], "")
        if stop and written.startswith(turn.text):
            return self._encoded(stop, written[len(turn.text) :])
        if not (ending := self._ending(turn, chat, written)):
            return None
        end, rest = ending
        if stop and stop != end and end in self._rewritten_ends:
            return None
        if not (closer := end or stop or self._default_stop()) or (ids := self._encoded(closer, rest)) is None:
            return None
        # A stop token of the model's choice stands for the template's, unless that also opens what comes next.
        is_closed = stop and (closer == stop or closer in self._plain_ends)
        return ids if is_closed else [self._ids[closer], *ids]

    def _ending(self, turn: Turn, chat: Chat, written: str) -> tuple[str, str] | None:
        """Returns the token with which the template ends the turn, if it has one, and all that follows."""
        message = chat.messages[turn.position]
        if (after := self._after_stand_in(chat, turn.position)) is None:
            return None
        found = self._end.search(after)
        # A call is followed by what closes it. Any other text before the token is the next message's.
        if found and ("tool_calls" in message or not after[: found.start()].strip()):
            found = self._last_of_run(after, found)
            end, rest = found[0], after[found.end() :]
        elif "tool_calls" in message:
            return None
        else:
            end, rest = "", after
        if not written.endswith(end + rest):
            return None
        answer = written[: len(written) - len(end + rest)]
        following = [each["content"] for each in chat.messages[turn.position + 1 : turn.position + 2]]
        return (end, rest) if self._is_kept(turn, message, answer) and is_rendered(following, rest) else None

    def _is_kept(self, turn: Turn, message: Message, written: str) -> bool:
        """Tells whether the template has written all of an answer, in whatever spelling."""
        parts = [message["content"], reasoning_of(message) if self._knows_reasoning else ""]
        # Even an empty block of reasoning is something that the model would not see again.
        opened = (opener for opener in BLOCKS if self._knows_reasoning and turn.text.lstrip().startswith(opener))
        return all(is_rendered([part], written) for part in parts) and all(opener in written for opener in opened)

    def _last_of_run(self, after: str, found: re.Match[str]) -> re.Match[str]:
        """Some templates close the text with one token, and the turn with the stop token right after it."""
        following = self._end.match(after, found.end())
        is_only_a_closer = self._ids.get(found[0]) not in self._stops
        return following if following and is_only_a_closer else found

    def _after_stand_in(self, chat: Chat, position: int) -> str | None:
        """Returns what the template writes after an answer's words, which are replaced as they may spell any token."""
        message = chat.messages[position]
        variants: list[Message] = [message | {"content": _STAND_IN}]
        if calls := message.get("tool_calls"):
            arguments = {"arguments": {"key": _STAND_IN}}
            marked = [call | {"function": function_of(call) | arguments} for call in calls]
            variants.insert(0, message | {"tool_calls": marked})
        for variant in variants:
            with suppress(ApiError):
                messages = [*chat.messages[:position], variant, *chat.messages[position + 1 :]]
                _, found, after = self._format.render(replace(chat, messages=messages)).rpartition(_STAND_IN)
                if found:
                    return after
        return None

    def _encoded(self, token: str, text: str) -> list[int] | None:
        """Encodes a text as it is encoded after a special token."""
        ids = self._format.encode(token + text)
        return ids[ids.index(self._ids[token]) + 1 :] if self._ids.get(token) in ids else None

    def _default_stop(self) -> str:
        with suppress(*TEMPLATE_ERRORS):
            return self._format.turn_ends.end_of_sequence()
        return ""

    def _tokens_after_answer(self, followed: bool) -> list[str]:
        chat = Chat([*exchange("a", MARKER), {"role": "user", "content": "b"}])
        with suppress(*TEMPLATE_ERRORS):
            text = self._format.template.render(chat, 3 if followed else 2, generation_prompt=False)
            return self._format.markers.special_pattern.findall(text.partition(MARKER)[2])
        return []
