"""Turns an example into tokens, supervising what the model would have to generate and nothing else."""

import itertools
from contextlib import suppress
from functools import cached_property
from typing import Any

from finetune_worker import heartbeat
from finetune_worker.data.coverage import calls_of, function_of, require_rendered, strings_in, texts_of
from finetune_worker.data.encoder import Encoder, any_of
from finetune_worker.data.remarks import Remarks
from finetune_worker.data.rows import BadRow, Chat, Completion, Example, Message, Row, Text, TokenSequence
from finetune_worker.data.template import Template
from finetune_worker.errors import InvalidModel

# The history is rendered for each turn, and a template that rewrites it gives each turn a sequence too.
MAX_MESSAGES, MAX_ROW_TOKENS = 2_000, 16_000_000
_MARKER = "\ue000marker\ue000"


class Tokeniser:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: list[int],
        template_arguments: dict[str, Any] | None = None,
        last_turn_only: bool = False,
    ) -> None:
        self._has_template, self._last_turn_only = bool(tokenizer.chat_template), last_turn_only
        self._encoder, self.template = Encoder(tokenizer), Template(tokenizer, template_arguments or {})
        self._stop_tokens = [token for token in tokenizer.convert_ids_to_tokens(stop_ids) if token]
        self._stop = any_of(self._stop_tokens)
        self._special = any_of([token.content for token in tokenizer.added_tokens_decoder.values() if token.special])
        # The tokens that were seen to end a turn, which generation has to stop at.
        self.turn_end_ids: set[int] = set()

    def tokenise(self, example: Example, remarks: Remarks) -> Row:
        match example:
            case Chat():
                return self._chat(example, remarks)
            case Text():
                return [self._text(example, remarks)]
            case Completion() if self._has_template:
                return self._chat(_exchange(example.prompt, example.completion), remarks)
        return [self._plain(example, remarks)]

    def _text(self, example: Text, remarks: Remarks) -> TokenSequence:
        end = self._end_of_sequence() if example.is_last else ""
        # A text that was rendered from a chat ends in that token and a line break.
        text = example.text.rstrip().removesuffix(end) if end and example.text.rstrip().endswith(end) else example.text
        self._look_for_control_tokens(text, "the text", [], remarks)
        ids = self._encoder.encode(text + end)
        ids = self._started(ids) if example.is_first else ids
        return TokenSequence.with_spans(ids, [(1, len(ids))])

    def _plain(self, example: Completion, remarks: Remarks) -> TokenSequence:
        end = self._end_of_sequence()
        completion = example.completion.removesuffix(end)
        self._look_for_control_tokens(example.prompt, "the prompt", [], remarks)
        self._look_for_control_tokens(completion, "the completion", self._stop_tokens, remarks)
        context, target = self._split(example.prompt, completion + end)
        context = self._started(context)
        return TokenSequence.with_spans(context + target, [(len(context), len(context) + len(target))])

    def _started(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._encoder.start else self._encoder.start + ids

    def _chat(self, chat: Chat, remarks: Remarks) -> Row:
        turns = _supervised_turns(chat, self._last_turn_only)
        for number, message in enumerate(chat.messages, start=1):
            self._look_for_control_tokens("\0".join(strings_in(message)), f"message {number}", self._enders, remarks)
        self._look_for_control_tokens("\0".join(strings_in(chat.tools)), "a tool", self._enders, remarks)
        if turns[-1] + 1 < len(chat.messages):
            remarks.add("the messages after the last supervised turn are left out, since nothing is learnt from them")
        row: Row = []
        ids: list[int] = []
        spans: list[tuple[int, int]] = []
        for previous, turn in itertools.pairwise([-1, *turns]):
            heartbeat.beat()
            context, target = self._split(*self._context_and_target(chat, turn, first_new=previous + 1))
            self.turn_end_ids.add(target[-1])
            # A template may rewrite earlier turns. Then this one needs a sequence of its own.
            if not _starts_with(context, ids):
                row, spans = [*row, TokenSequence.with_spans(ids, spans)], []
                if sum(map(len, row)) > MAX_ROW_TOKENS:
                    raise BadRow(f"the sequences of the row's turns pass the limit of {MAX_ROW_TOKENS:,} tokens")
            ids = context + target
            spans.append((len(context), len(ids)))
        return [*row, TokenSequence.with_spans(ids, spans)]

    def _context_and_target(self, chat: Chat, turn: int, first_new: int) -> tuple[str, str]:
        context = self.template.render(chat, turn, generation_prompt=True)
        whole = self.template.render(chat, turn + 1, generation_prompt=False)
        message = chat.messages[turn]
        added = whole[len(context) :] if whole.startswith(context) else self._added_despite_rewrite(chat, turn, whole)
        for index, earlier in enumerate(chat.messages[first_new:turn], start=first_new):
            # Templates leave the reasoning of past turns out on purpose, and it may be part of their content.
            texts = calls_of(earlier) if earlier["role"] == "assistant" else texts_of(earlier)
            require_rendered(texts, context, f"message {index + 1} ({earlier['role']})")
        require_rendered([str(function_of(tool).get("name", "")) for tool in chat.tools or ()], context, "the tools")
        target = self._through_stop_token(added, message)
        require_rendered(texts_of(message), target, f"message {turn + 1} (assistant)")
        return context, target

    def _added_despite_rewrite(self, chat: Chat, turn: int, whole: str) -> str:
        """For a template whose generation prompt is not how it writes a past turn: the turn from its content on."""
        marked = Chat([*chat.messages[:turn], {"role": "assistant", "content": _MARKER}], chat.tools)
        before, found, _ = self.template.render(marked, turn + 1, generation_prompt=False).partition(_MARKER)
        if not found or not whole.startswith(before):
            raise BadRow(
                f"the chat template writes message {turn + 1} in a way that its generation prompt cannot lead to"
            )
        return whole[len(before) :]

    def _through_stop_token(self, added: str, message: Message) -> str:
        if stop := self._stop.search(added):
            return added[: stop.end()]
        # The model's files do not list the token that this template ends a turn with, if it has one.
        if message.get("tool_calls"):
            # A call has special tokens inside it, and may have an ending of its own.
            usual = self._after_answer(followed=False)
            stops = list(self._special.finditer(added)) if usual else []
            stop = next((stop for stop in stops if stop[0] == usual), None)
            stop = stop or next((stop for stop in stops[-1:] if not added[stop.end() :].strip()), None)
        else:
            end = 0
            for text in map(str.strip, texts_of(message)):
                end = max(end, added.find(text, end)) + len(text)
            stop = self._special.search(added, end)
        return added[: stop.end()] if stop else added.rstrip() + self._end_of_sequence()

    def _after_answer(self, followed: bool) -> str | None:
        """The first special token that the template writes after an answer, at the end or before another turn."""
        messages = [*_exchange("a", _MARKER).messages, *_exchange("b", "c").messages]
        with suppress(BadRow, LookupError):
            rendered = self.template.render(Chat(messages), 3 if followed else 2, generation_prompt=followed)
            found = self._special.search(rendered.partition(_MARKER)[2])
            return found[0] if found else None
        return None

    @cached_property
    def _enders(self) -> list[str]:
        """All that can end a turn. Where a template has no token for that, the next turn's header does it."""
        return [*self._stop_tokens, *filter(None, map(self._after_answer, (False, True)))]

    def _split(self, context: str, target: str) -> tuple[list[int], list[int]]:
        """The context's tokens are those that the model will see at inference, when no target follows them."""
        context_ids, whole_ids = self._encoder.encode(context), self._encoder.encode(context + target)
        if _starts_with(whole_ids, context_ids):
            return context_ids, whole_ids[len(context_ids) :]
        return context_ids, self._encoder.encode(target)

    def _end_of_sequence(self) -> str:
        if not self._stop_tokens:
            raise InvalidModel("The model has no end-of-sequence token, so it could not learn to stop.")
        return self._stop_tokens[0]

    def _look_for_control_tokens(self, text: str, where: str, refused: list[str], remarks: Remarks) -> None:
        for token in dict.fromkeys(self._special.findall(text)):
            if token in refused:
                raise BadRow(f"{where} spells the model's stop token {token}, which would end the turn there")
            remarks.add(f"the row spells the control token {token}, which is trained as that token and not as text")


def _exchange(prompt: str, answer: str) -> Chat:
    return Chat([{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}])


def _supervised_turns(chat: Chat, last_only: bool) -> list[int]:
    if len(chat.messages) > MAX_MESSAGES:
        raise BadRow(f"the conversation has {len(chat.messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not turns:
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn from it")
    turns = [turn for turn in (turns[-1:] if last_only else turns) if chat.messages[turn].get("weight", 1)]
    if not turns:
        which = "data.supervise is last and that" if last_only else "every"
        raise BadRow(f"{which} assistant turn has weight 0, so there is nothing to learn from it")
    if turns[0] == 0:
        raise BadRow("the conversation starts with an assistant turn, which has nothing to answer (give it weight 0)")
    for turn in turns:
        if not texts_of(chat.messages[turn]):
            raise BadRow(f"message {turn + 1} is an empty assistant turn, so there is nothing to learn from it")
    return turns


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix
