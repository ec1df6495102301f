"""Tokenizes an example and decides its loss mask, which covers what the model has to generate and nothing else."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from finetune_worker.data.chat_sequences import ChatSequences
from finetune_worker.data.chat_template import BUILT_IN, ChatTemplate, TemplateMismatch, TemplateOrigin
from finetune_worker.data.encoder import CachingEncoder, token_pattern
from finetune_worker.data.long_chats import split_turns
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.footprint import Footprint
from finetune_worker.data.media.marks import MarkedMedia
from finetune_worker.data.message_keys import MessageKeys
from finetune_worker.data.rows import (
    AnnotatedAnswer,
    BadRow,
    Chat,
    Completion,
    Example,
    PreferencePair,
    Prompt,
    Row,
    Task,
    Text,
    TokenSequence,
    exchange,
)
from finetune_worker.data.template_advice import check_think_tags, cure_for
from finetune_worker.data.template_coverage import strings_in, texts_of
from finetune_worker.data.turn_ends import TurnEnds
from finetune_worker.data.turns import TurnSplitter
from finetune_worker.data.warnings import COUNT, DataWarnings

if TYPE_CHECKING:
    from finetune_worker.data.media.processor import MediaProcessor

# A chat is limited because some templates need its whole history rendered for each turn.
MAX_MESSAGES = 2_000
_EMPTY_PROMPT = "a prompt is empty, so the model learns to give that answer to nothing"


class ExampleTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: list[int],
        template_arguments: dict[str, Any] | None = None,
        last_turn_only: bool = False,
        template_origin: TemplateOrigin | None = None,
        processor: "MediaProcessor | None" = None,
    ) -> None:
        """A job with pictures or clips has the `processor`, whose tokenizer `tokenizer` is."""
        self.processor = processor
        self._has_template, self._last_turn_only = bool(tokenizer.chat_template), last_turn_only
        self._encoder = CachingEncoder(tokenizer)
        placeholders = processor.placeholders if processor else None
        self.template = ChatTemplate(
            tokenizer, template_arguments or {}, template_origin or TemplateOrigin(), placeholders
        )
        self._stop_tokens = [token for token in tokenizer.convert_ids_to_tokens(stop_ids) if token]
        self._special = token_pattern(
            [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        )
        self._ends = TurnEnds(self.template, self._stop_tokens, self._special)
        self._splitter, self._keys = TurnSplitter(self.template, self._ends), MessageKeys(self.template)
        # Generation has to stop at these tokens, which were seen to end a turn.
        self.turn_end_ids: set[int] = set()

    def tokenize(self, example: Example, warnings: DataWarnings, media: Sequence[Footprint] = ()) -> Row:
        """The marks in the example's texts index `media`."""
        first = example.chosen if isinstance(example, PreferencePair) else example
        first = first.answer if isinstance(first, AnnotatedAnswer) else first
        if not isinstance(first, Text | Task) and first.template_arguments:
            self._warn_of_unread_arguments(first, warnings)
        return self._tokenize(example, warnings, MarkedMedia(self.processor, media) if self.processor else None)

    def _warn_of_unread_arguments(self, example: Chat | Completion | Prompt, warnings: DataWarnings) -> None:
        is_rendered = self._has_template and (isinstance(example, Chat) or not example.raw)
        for name in example.template_arguments:
            if not (is_rendered and self.template.reads(name)):
                # A name that no variable could have may be the row's text, which a warning must not quote.
                shown = name if re.fullmatch(r"\w{1,40}", name, re.ASCII) else "a key"
                reader = "the chat template does not read" if is_rendered else "no chat template reads"
                warnings.add(f"{reader} {shown} of the row's chat_template_kwargs, so that changes nothing")

    def _tokenize(self, example: Example, warnings: DataWarnings, media: MarkedMedia | None = None) -> Row:
        match example:
            case Chat():
                return self._chat(example, warnings, media)
            case Text():
                return [self._text(example, warnings, media)]
            case PreferencePair():
                return self._pair(example, warnings, media)
            case AnnotatedAnswer():
                return [replace(self._answer(example.answer, warnings, media), source=json.dumps(example.annotations))]
            case Prompt():
                return [self._prompt(example, warnings, media)]
            case Task():
                return [self._task(example, warnings)]
            case Completion() if self._has_template and not example.raw:
                messages = exchange(example.prompt, example.completion)
                return self._chat(Chat(messages, template_arguments=example.template_arguments), warnings, media)
        return [self._completion_without_template(example, warnings, media)]

    def _answer(self, answer: Chat | Completion, warnings: DataWarnings, media: MarkedMedia | None) -> TokenSequence:
        sequence, *others = self._tokenize(answer, warnings, media)
        if others:
            origin = self.template.origin
            raise TemplateMismatch(
                "an answer has several turns, and the chat template does not let them share a sequence",
                advice=f"The row is fine, but {origin.name} rewrites earlier turns. Set {origin.replacement}",
            )
        return sequence

    def _pair(self, pair: PreferencePair, warnings: DataWarnings, media: MarkedMedia | None) -> Row:
        row = [self._answer(pair.chosen, warnings, media), self._answer(pair.rejected, warnings, media)]
        if row[0].equals(row[1]):
            warnings.add(f"chosen and rejected are equal, so the pair teaches nothing ({COUNT} in all)")
        return row

    def _prompt(self, prompt: Prompt, warnings: DataWarnings, media: MarkedMedia | None) -> TokenSequence:
        """Tokenizes the context that an answer would follow.

        A dummy answer is added first, which also shows the token that ends the turn.
        """
        (whole,) = self._tokenize(prompt.answered("Yes"), DataWarnings(), media)
        content = prompt.context.messages if isinstance(prompt.context, Chat) else prompt.context
        if not prompt.raw:
            self._check_control_tokens("\0".join(strings_in(content)), "the prompt", [], warnings)
        if "completion" in prompt.columns:
            warnings.add("the column completion is left out, since the model samples its own. For a reward, rename it")
        ids = whole.ids[: whole.supervised.argmax()].tolist()
        chat = prompt.context if isinstance(prompt.context, Chat) else Chat(exchange(prompt.context, "")[:1])
        source = _source(prompt.columns, warnings, messages=chat.messages, tools=chat.tools)
        return replace(TokenSequence.with_spans(ids, []), source=source, media=whole.media)

    def _task(self, task: Task, warnings: DataWarnings) -> TokenSequence:
        if not self.turn_end_ids:
            # A dummy exchange shows the token that ends a turn.
            self._tokenize(Completion("Well?", "Yes"), DataWarnings())
        return replace(TokenSequence.with_spans([], []), source=_source(task.columns, warnings))

    def _text(self, example: Text, warnings: DataWarnings, media: MarkedMedia | None) -> TokenSequence:
        end = self._ends.end_of_sequence() if example.is_last else ""
        # A text that was rendered from a chat already ends in the end-of-sequence token and a line break.
        text = example.text.rstrip().removesuffix(end) if end and example.text.rstrip().endswith(end) else example.text
        self._check_control_tokens(text, "the text", [], warnings)
        ids = self._encoder.encode(text + end)
        ids = self._with_bos(ids) if example.is_first else ids
        sequence = TokenSequence.with_spans(ids, [(1, len(ids))])
        return media.placed(sequence, "", example.is_first) if media else sequence

    def _completion_without_template(
        self, example: Completion, warnings: DataWarnings, media: MarkedMedia | None
    ) -> TokenSequence:
        completion, end = self._without_stop_token(example)
        if not example.prompt.strip():
            warnings.add(_EMPTY_PROMPT)
        # A raw row was rendered elsewhere, so it spells control tokens on purpose.
        pointed_out = DataWarnings() if example.raw else warnings
        self._check_control_tokens(example.prompt, "the prompt", [], pointed_out)
        self._check_control_tokens(completion, "the completion", self._stop_tokens, pointed_out)
        if media:
            media.require_no_placeholder(example.prompt)
        prompt = media.expanded(example.prompt, completion) if media else example.prompt
        context, target = self._encoder.encode_with_target(prompt, completion + end, warnings)
        context = self._with_bos(context)
        sequence = TokenSequence.with_spans(context + target, [(len(context), len(context) + len(target))])
        return media.placed(sequence, example.prompt) if media else sequence

    def _without_stop_token(self, example: Completion) -> tuple[str, str]:
        """Returns the completion and the token that ends it. A raw one may end in any of the model's stop tokens."""
        for token in self._stop_tokens if example.raw else ():
            if (written := example.completion.rstrip()).endswith(token):
                return written.removesuffix(token), token
        end = self._ends.end_of_sequence()
        return example.completion.removesuffix(end), end

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[:1] == self._encoder.bos_ids else self._encoder.bos_ids + ids

    def _chat(self, chat: Chat, warnings: DataWarnings, media: MarkedMedia | None) -> Row:
        if media and media.items:
            chat = self._with_media(chat, media, warnings)
        turns, turn_end_tokens = supervised_turns(chat, self._last_turn_only, warnings), self._ends.tokens
        for number, message in enumerate(chat.messages, start=1):
            text = message["content"] if len(message) == 2 else "\0".join(strings_in(message))
            if media and message["role"] != "assistant":
                media.require_no_placeholder(message["content"])
            if self._special.search(text):
                self._check_control_tokens(text, f"message {number}", turn_end_tokens, warnings)
            if len(message) > 2:
                self._keys.warn_of_unwritten(chat, number - 1, turns, warnings)
        if any(message["role"] == "user" and not message["content"].strip() for message in chat.messages):
            warnings.add(_EMPTY_PROMPT)
        if chat.tools:
            self._check_control_tokens("\0".join(strings_in(chat.tools)), "a tool", turn_end_tokens, warnings)
        if turns[-1] + 1 < len(chat.messages):
            warnings.add("the messages after the last supervised turn are left out, since nothing is learnt from them")
        if token := self._ends.unknown_token:
            warnings.add(
                f"the chat template ends a turn with {token}, which is no special token of this tokenizer, so the "
                f"model learns to spell it before it stops. {BUILT_IN} fits any tokenizer"
            )
        sequences = ChatSequences(self._encoder, warnings, media)
        try:
            for context, target in split_turns(self._splitter, chat, turns):
                check_think_tags(context, target, warnings)
                self.turn_end_ids.add(sequences.add_turn(context, target))
        except TemplateMismatch as mismatch:
            mismatch.advice = cure_for(mismatch, self._splitter, chat, turns)
            raise
        return sequences.row()

    def _with_media(self, chat: Chat, media: MarkedMedia, warnings: DataWarnings) -> Chat:
        for kind in dict.fromkeys(media.kinds):
            if not self.template.writes(kind, chat):
                warnings.add(
                    f"{self.template.origin.name} does not write {NOUNS[kind]}s, so the placeholder "
                    f"{media.processor.placeholders[kind]} goes into the message's text. Other servers than "
                    "`finetune serve` will need it there too"
                )
        return replace(chat, media=media.kinds)

    def _check_control_tokens(self, text: str, where: str, refused: list[str], warnings: DataWarnings) -> None:
        for token in dict.fromkeys(self._special.findall(text)):
            if token in refused:
                raise BadRow(f"{where} spells the model's stop token {token}, which would end the turn there")
            warnings.add(f"the row spells the control token {token}, which is trained as that token and not as text")


def _source(columns: dict[str, Any], place: DataWarnings, **more: Any) -> str:
    return json.dumps({"where": place.where, "row": place.number, "cells": columns, **more}, default=str)


def supervised_turns(chat: Chat, last_only: bool, warnings: DataWarnings) -> list[int]:
    """Returns the indices of the assistant turns that the loss mask covers."""
    if len(chat.messages) > MAX_MESSAGES:
        raise BadRow(f"the conversation has {len(chat.messages):,} messages, and the limit is {MAX_MESSAGES:,}")
    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not turns:
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn from it")
    turns = [turn for turn in (turns[-1:] if last_only else turns) if chat.messages[turn].get("weight", 1)]
    if not turns:
        which = "data.supervise is last and that" if last_only else "every"
        raise BadRow(f"{which} assistant turn has weight 0, so there is nothing to learn from it")
    if turns == [0]:
        raise BadRow("the only assistant turn to learn is the first message, which answers nothing")
    if turns[0] == 0:
        warnings.add("an assistant turn that opens the conversation answers nothing, and is only context")
        turns = turns[1:]
    for turn in turns:
        if not texts_of(chat.messages[turn]):
            raise BadRow(f"message {turn + 1} is an empty assistant turn, so there is nothing to learn from it")
    return turns
