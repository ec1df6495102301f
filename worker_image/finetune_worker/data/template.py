"""Renders a conversation with the model's chat template."""

import inspect
import re
from datetime import datetime
from functools import cache
from typing import Any

import jinja2

from finetune_worker.data.rows import BadRow, Chat
from finetune_worker.errors import InvalidModel, first_line

# Some templates print today's date, which would make the tokens depend on the day of the run.
TEMPLATE_DATE = datetime(2024, 7, 26)


class Template:
    def __init__(self, tokenizer: Any, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments
        taken = {"messages", "conversations", *inspect.signature(tokenizer.apply_chat_template).parameters}
        if reserved := sorted(arguments.keys() & taken - {"documents"}):
            raise InvalidModel(f"model.chatTemplateArgs cannot set {reserved[0]}, which is no variable. Remove it.")

    def unread_arguments(self) -> list[str]:
        words = set(re.findall(r"\w+", str(self._tokenizer.chat_template or "").replace("\\n", " ")))
        return [name for name in self._arguments if name not in words]

    def render(self, chat: Chat, count: int, generation_prompt: bool) -> str:
        """The first `count` messages."""
        template = self._text(chat)
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages[:count],
                tools=chat.tools,
                add_generation_prompt=generation_prompt,
                tokenize=False,
                chat_template=template,
                **self._arguments,
            )
        except jinja2.TemplateSyntaxError as error:
            raise InvalidModel(
                f"The chat template is not valid Jinja (line {error.lineno}: {first_line(error).rstrip('.')}). "
                "Give a correct one in model.chatTemplate."
            ) from None
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            said, problem = first_line(error), "the model's chat template refuses the conversation"
            # Words that stand in the template are its own. Any others may have come from the row.
            if said in template:
                raise BadRow(f"{problem} ({said})") from None
            raise BadRow(f"{problem} ({type(error).__name__})", private=said) from None

    def _text(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidModel(
                "The data is conversations, but the model's tokenizer has no chat template. "
                "Set model.chatTemplate, or use an instruction-tuned model, or rows of one prompt and its completion."
            )
        try:
            return _with_frozen_date(self._tokenizer.get_chat_template(tools=chat.tools))
        except ValueError as error:
            raise InvalidModel(f"The model has no default chat template: {first_line(error)}") from None


@cache
def _with_frozen_date(template: str) -> str:
    # In the text, because transformers lets no function be passed to a template.
    literal = r"""strftime_now\(\s*(['"])([^'"]*)\1\s*\)"""
    template = re.sub(literal, lambda match: repr(TEMPLATE_DATE.strftime(match[2])), template)
    if "strftime_now(" not in template:
        return template
    # The format is computed, so the template has to fill it in itself.
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]
    filled = "".join(f".replace({code!r}, {TEMPLATE_DATE.strftime(code)!r})" for code in codes)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}{template}"
