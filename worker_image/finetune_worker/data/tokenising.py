"""Turns an example into tokens, supervising what the model would have to generate and nothing else."""

import itertools
import re
from datetime import datetime
from functools import cache
from typing import Any

import jinja2

from finetune_worker.data.rows import BadRow, Chat, Completion, Example, Message, Row, TokenSequence
from finetune_worker.errors import InvalidModel, first_line

# Some templates print today's date, which would make the tokens depend on the day of the run.
TEMPLATE_DATE = datetime(2024, 7, 26)


class Tokeniser:
    def __init__(self, tokenizer: Any, stop_ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._stop_tokens = [token for token in tokenizer.convert_ids_to_tokens(stop_ids) if token]
        self._special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # The tokens that were seen to end a turn, which generation has to stop at.
        self.turn_end_ids: set[int] = set()

    def tokenise(self, example: Example) -> Row:
        if isinstance(example, Chat):
            return self._chat(example)
        if not self._tokenizer.chat_template:
            return [self._plain(example)]
        turns = (("user", example.prompt), ("assistant", example.completion))
        return self._chat(Chat([{"role": role, "content": content} for role, content in turns]))

    def _plain(self, example: Completion) -> TokenSequence:
        end = self._end_of_sequence()
        completion = example.completion.removesuffix(end)
        self._refuse_stop_tokens(completion, "the completion")
        # The prompt starts as it would at inference, which for many tokenizers is with a beginning-of-sequence token.
        start = self._tokenizer(".")["input_ids"][:1]
        start = start if start == [self._tokenizer.bos_token_id] else []
        context, target = self._split(example.prompt, completion + end)
        context = context if context[:1] == start else start + context
        return TokenSequence.of(context + target, [False] * len(context) + [True] * len(target))

    def _chat(self, chat: Chat) -> Row:
        if not self._tokenizer.chat_template:
            raise InvalidModel(
                "The data is conversations, but the model's tokenizer has no chat template. "
                "Use an instruction-tuned model, or prompt-completion rows."
            )
        for number, message in enumerate(chat.messages, start=1):
            self._refuse_stop_tokens(message["content"], f"message {number}")
        sequences: list[tuple[list[int], list[bool]]] = []
        for previous, turn in itertools.pairwise([-1, *_supervised_turns(chat)]):
            context, target = self._split(*self._context_and_target(chat, turn, first_new=previous + 1))
            self.turn_end_ids.add(target[-1])
            # A template may rewrite earlier turns. Then this one needs a sequence of its own.
            shared = sequences.pop()[1] if sequences and _starts_with(context, sequences[-1][0]) else []
            sequences.append((context + target, shared + [False] * (len(context) - len(shared)) + [True] * len(target)))
        return [TokenSequence.of(ids, supervised) for ids, supervised in sequences]

    def _context_and_target(self, chat: Chat, turn: int, first_new: int) -> tuple[str, str]:
        context = self._render(chat, turn, generation_prompt=True)
        whole = self._render(chat, turn + 1, generation_prompt=False)
        message = chat.messages[turn]
        added = whole[len(context) :] if whole.startswith(context) else self._added_despite_rewrite(chat, turn, whole)
        for index in range(first_new, turn):
            # Templates leave the reasoning of past turns out on purpose.
            if (role := chat.messages[index]["role"]) != "assistant":
                _require_rendered(_texts(chat.messages[index]), context, f"message {index + 1} ({role})")
        _require_rendered([str(_function(tool).get("name", "")) for tool in chat.tools or ()], context, "the tools")
        _require_rendered(_texts(message), added, f"message {turn + 1} (assistant)")
        return context, self._through_stop_token(added, message)

    def _added_despite_rewrite(self, chat: Chat, turn: int, whole: str) -> str:
        """For a template whose generation prompt is not how it writes a past turn: the turn from its content on."""
        marker = "\ue000marker\ue000"
        marked = Chat([*chat.messages[:turn], {"role": "assistant", "content": marker}], chat.tools)
        before, found, _ = self._render(marked, turn + 1, generation_prompt=False).partition(marker)
        if not found or not whole.startswith(before):
            raise BadRow(
                f"the chat template writes message {turn + 1} in a way that its generation prompt cannot lead to"
            )
        return whole[len(before) :]

    def _through_stop_token(self, added: str, message: Message) -> str:
        if stop := _first_of(self._stop_tokens, added, 0):
            return added[: stop.end()]
        # The model's files do not list the token that this template ends a turn with.
        text = _texts(message)[-1].strip()
        if stop := _first_of(self._special_tokens, added, added.find(text) + len(text)):
            return added[: stop.end()]
        return added.rstrip() + self._end_of_sequence()

    def _render(self, chat: Chat, count: int, generation_prompt: bool) -> str:
        template = self._template(chat)
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                chat_template=template,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InvalidModel(f"The model's chat template is not valid Jinja: {first_line(error)}") from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            said, problem = first_line(error), "the model's chat template refuses the conversation"
            # Words that stand in the template are its own. Any others may have come from the row.
            if said in template:
                raise BadRow(f"{problem} ({said})") from None
            raise BadRow(f"{problem} ({type(error).__name__})", private=said) from None

    def _template(self, chat: Chat) -> str:
        try:
            return _with_frozen_date(self._tokenizer.get_chat_template(tools=chat.tools))
        except ValueError as error:
            raise InvalidModel(f"The model has no default chat template: {first_line(error)}") from None

    def _split(self, context: str, target: str) -> tuple[list[int], list[int]]:
        """The context's tokens are those that the model will see at inference, when no target follows them."""
        context_ids, whole_ids = self._encode(context), self._encode(context + target)
        if _starts_with(whole_ids, context_ids):
            return context_ids, whole_ids[len(context_ids) :]
        return context_ids, self._encode(target)

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def _end_of_sequence(self) -> str:
        if not self._stop_tokens:
            raise InvalidModel("The model has no end-of-sequence token, so it could not learn to stop.")
        return self._stop_tokens[0]

    def _refuse_stop_tokens(self, text: str, where: str) -> None:
        if found := _first_of(self._stop_tokens, text, 0):
            raise BadRow(f"{where} spells the model's stop token {found[0]}, which would end the turn there")


@cache
def _with_frozen_date(template: str) -> str:
    # In the text, because transformers lets no function be passed to a template.
    call = r"""strftime_now\(\s*(['"])(.*?)\1\s*\)"""
    return re.sub(call, lambda match: repr(TEMPLATE_DATE.strftime(match[2])), template)


def _supervised_turns(chat: Chat) -> list[int]:
    turns = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
    if not turns:
        raise BadRow("the conversation has no assistant turn, so there is nothing to learn from it")
    turns = [turn for turn in turns if chat.messages[turn].get("weight", 1)]
    if not turns:
        raise BadRow("every assistant turn has weight 0, so there is nothing to learn from it")
    if turns[0] == 0:
        raise BadRow("the conversation starts with an assistant turn, which has nothing to answer (give it weight 0)")
    for turn in turns:
        if not _texts(chat.messages[turn]):
            raise BadRow(f"message {turn + 1} is an empty assistant turn, so there is nothing to learn from it")
    return turns


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _texts(message: Message) -> list[str]:
    """What must show in a rendered message."""
    texts = [*(str(message.get(key, "")) for key in ("reasoning_content", "thinking")), message["content"]]
    texts += [_function(call)["name"] for call in message.get("tool_calls", ())]
    return [text for text in texts if text.strip()]


def _require_rendered(texts: list[str], rendered: str, what: str) -> None:
    # Templates trim and re-wrap text, and some quote a tool's result as JSON, so only its letters are compared.
    left = _letters(rendered)
    # Each is struck out once found, so that a tool's name in the content does not pass for its call.
    for text in sorted(map(_letters, texts), key=len, reverse=True):
        if text not in left:
            raise BadRow(f"the model's chat template leaves out part of {what}")
        left = left.replace(text, " ", 1) if text else left


def _letters(text: str) -> str:
    return re.sub(r"\\+[nrt]|</?think>|[\W_]", "", text)


def _first_of(tokens: list[str], text: str, start: int) -> re.Match[str] | None:
    return re.compile("|".join(map(re.escape, tokens))).search(text, start) if tokens else None


def _starts_with(ids: list[int], prefix: list[int]) -> bool:
    return ids[: len(prefix)] == prefix
