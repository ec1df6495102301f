"""Keeps the tokens that one episode has sampled, and makes each prompt go on from those that it extends."""

import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from finetune_worker.data.rows import Chat, Message, exchange
from finetune_worker.data.template_coverage import reasoning_of
from finetune_worker.serving.chat_format import ChatFormat, whole_characters
from finetune_worker.serving.choice import Choice, Prompt
from finetune_worker.serving.continuation import Continuation
from finetune_worker.serving.errors import ApiError
from finetune_worker.serving.messages import identity, openai_message, template_messages
from finetune_worker.serving.turns import Fingerprint, PrefixIndex, Turn, sequences_of


@dataclass
class ContinuedPrompt(Prompt):
    parent: Turn | None = None


class Recording:
    def __init__(self, chat_format: ChatFormat, continuation: Callable[[], Continuation]) -> None:
        self._format, self._continuation = chat_format, continuation
        self._turns: list[Turn] = []
        # The turns of chats, by the digest of the messages through their answer.
        self._answers: dict[bytes, list[Turn]] = defaultdict(list)
        self._by_ids, self._by_text = PrefixIndex(), PrefixIndex()
        self._cut_off = 0
        # The first choice of the latest call, with that call's number.
        self._last: tuple[int, Choice] | None = None

    def chat_prompt(self, chat: Chat) -> Prompt | None:
        """Returns None unless the chat extends an earlier call, and its template leaves that call's text as it was."""
        if not (turn := next(self._turns_in(chat.messages), None)):
            return None
        # The template has to be given what the model wrote, whatever a client has left out or spelled anew.
        messages = list(chat.messages)
        for earlier in reversed(turn.lineage()):
            messages[earlier.position] = _restored(messages[earlier.position], earlier)
            if not earlier.is_continued:
                break
        restored = replace(chat, messages=messages)
        try:
            text = self._format.render(restored)
        except ApiError:
            # gpt-oss's template refuses a call with both reasoning and content, of which a client may send just one.
            return None
        added = self._continuation().ids_after(turn, restored, text)
        return None if added is None else ContinuedPrompt(turn.ids() + added, text, restored, parent=turn)

    def text_prompt(self, text: str) -> Prompt | None:
        turn, length = self._by_text.longest(data := whole_characters(text).encode())
        if turn is None:
            return None
        before = self._format.vocabulary.special.get(turn.sampled[-1], "\n")
        # Alone, the rest might be encoded as the start of a text, with a space before it.
        rest, start = data[length:].decode(), self._format.encode(before)
        ids = self._format.encode(before + rest, "prompt")
        added = ids[len(start) :] if ids[: len(start)] == start else self._format.encode(rest, "prompt")
        return ContinuedPrompt(turn.ids() + added, text, parent=turn)

    def add(self, number: int, choices: Sequence[Choice]) -> None:
        for choice in choices:
            turn = self._turn(number, choice)
            self._turns.append(turn)
            self._cut_off += choice.tokens.finish_reason == "length"
            self._index(turn, choice)
        if not self._last or number > self._last[0]:
            self._last = number, choices[0]

    def fields(self) -> dict[str, Any]:
        """Returns those fields of an `Episode` that come from the model."""
        messages, prompt_length, raw, ids = list[Message](), 0, "", list[int]()
        if self._last:
            choice = self._last[1]
            (messages, prompt_length), raw, ids = self._conversation(choice), choice.raw_text, choice.tokens.ids
        return {
            "messages": messages,
            "prompt_length": prompt_length,
            "sequences": list(sequences_of(self._turns)),
            "completion": self._format.markers.special_pattern.sub("", raw),
            "raw_completion": raw,
            "completion_ids": ids,
            "completions": len(self._turns),
            "cut_off": self._cut_off,
        }

    def _turn(self, number: int, choice: Choice) -> Turn:
        prompt, tokens = choice.prompt, choice.tokens
        ids = array("i", prompt.ids)
        parent = prompt.parent if isinstance(prompt, ContinuedPrompt) else self._by_ids.longest(ids.tobytes())[0]
        sampled, logprobs = array("i", tokens.ids), array("d", tokens.logprobs)
        context = ids[parent.length if parent else 0 :]
        turn = Turn(parent, context, sampled, logprobs, len(ids) + len(sampled), (number, choice.index))
        turn.is_continued = isinstance(prompt, ContinuedPrompt)
        self._by_ids.add((ids + sampled).tobytes(), turn)
        return turn

    def _index(self, turn: Turn, choice: Choice) -> None:
        prompt, vocabulary = choice.prompt, self._format.vocabulary
        if prompt.text is None:
            return
        text = whole_characters(prompt.text).encode()
        if not prompt.chat:
            self._by_text.add(text + vocabulary.text(choice.tokens.ids, vocabulary.any_text).encode(), turn)
            return
        turn.prompt, turn.position = Fingerprint.of(text), len(prompt.chat.messages)
        turn.text, (turn.message,) = (
            vocabulary.text(prompt.forced + choice.tokens.ids),
            template_messages([choice.message()]),
        )
        answers = [turn.message]
        if choice.stop_string:
            # An agent may put the stop string back, since the model did write it.
            answers.append(turn.message | {"content": turn.message["content"] + choice.stop_string})
        *_, before = _digests(prompt.chat.messages)
        for digest in {_digest(before, answer) for answer in answers}:
            self._answers[digest].append(turn)

    def _turns_in(self, messages: list[Message]) -> Iterator[Turn]:
        """Yields the turns that these messages hold, the last one first."""
        if not self._answers:
            return
        for digest, message in reversed(list(zip(_digests(messages), messages, strict=True))):
            said = reasoning_of(message).strip()
            turns = [turn for turn in self._answers.get(digest, ()) if said in ("", reasoning_of(turn.message))]
            if turns:
                # Answers of the same text differ in their calls' ids. Failing that, the latest call's first is meant.
                yield max(turns, key=lambda turn: (_ids(turn.message) == _ids(message), turn.order[0], -turn.order[1]))

    def _conversation(self, choice: Choice) -> tuple[list[Message], int]:
        prompt = choice.prompt
        if not prompt.chat:
            text = self._format.vocabulary.text(prompt.ids) if prompt.text is None else prompt.text
            return exchange(text, choice.answer.content), 1
        messages, prompt_length = list(prompt.chat.messages), len(prompt.chat.messages)
        for turn in self._turns_in(prompt.chat.messages):
            messages[turn.position], prompt_length = _restored(messages[turn.position], turn), turn.position
        return [*map(openai_message, messages), choice.message()], prompt_length


def _restored(sent: Message, turn: Turn) -> Message:
    """Returns the answer as it was sampled. The calls keep the client's ids, which the tools' results refer to."""
    message = turn.message | {key: sent[key] for key in sent.keys() - turn.message.keys()}
    if sent["content"].strip() != turn.message["content"].strip():
        message["content"] = sent["content"]
    if "tool_calls" in message:
        pairs = zip(message["tool_calls"], _ids(sent), strict=True)
        message["tool_calls"] = [call | {"id": call_id or call["id"]} for call, call_id in pairs]
    return message


def _ids(message: Message) -> list[str | None]:
    return [call.get("id") for call in message.get("tool_calls", ())]


def _digests(messages: list[Message]) -> Iterator[bytes]:
    """Yields a digest for each message, which also stands for all before it."""
    digest = b""
    for message in messages:
        yield (digest := _digest(digest, message))


def _digest(before: bytes, message: Message) -> bytes:
    return hashlib.sha256(before + identity(message).encode()).digest()
