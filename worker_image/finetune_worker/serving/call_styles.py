"""The notations in which chat templates write tool calls. A reader raises ValueError for a malformed call."""

import ast
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from finetune_worker.data.embedded import structure_or_text

_BAR, _LOW = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_NAME = r"([\w.-]+)"
_GEMMA_QUOTE = '<|"|>'
_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?""", re.DOTALL)
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


class ToolCall(NamedTuple):
    name: str
    arguments: Any


class Reader:
    """A position in an answer. `schemas` has the JSON schema of each tool's parameters, by the tool's name."""

    def __init__(self, text: str, position: int, schemas: Mapping[str, Any]) -> None:
        self.text, self.position, self._schemas = text, position, schemas

    def accept(self, pattern: str) -> re.Match[str] | None:
        """Moves past white space and the pattern, if that is what comes next."""
        if found := re.compile(rf"\s*+(?:{pattern})", re.DOTALL).match(self.text, self.position):
            self.position = found.end()
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise ValueError(f"no {pattern} at {self.position}")

    def close(self, closer: str) -> None:
        """A model may stop without closing its last call, and some closers are stop tokens."""
        self.expect(rf"{re.escape(closer)}|\Z")

    def json(self) -> Any:
        self.accept("")
        value, self.position = json.JSONDecoder().raw_decode(self.text, self.position)
        return value

    def tagged_arguments(self, tool: str, pattern: str) -> dict[str, Any]:
        """Reads arguments that each have tags of their own. Only the schema tells the text 7 from the number."""
        schema, arguments = self._schemas.get(tool), {}
        properties = schema.get("properties") if isinstance(schema, dict) else None
        while found := self.accept(pattern):
            key, text = found["key"], found["value"]
            types = _types_of(properties.get(key) if isinstance(properties, dict) else None)
            if (stated := found.groupdict().get("is_text")) is not None:
                types = {"string" if stated == "true" else "any"}
            arguments[key] = _typed(text, types)
        return arguments


def call_in(value: Any) -> ToolCall:
    """Hermes, Qwen, Llama 3 and the earlier Mistrals write one object with the name and the arguments."""
    if not isinstance(value, dict):
        raise ValueError("not an object")
    function = value["function"] if isinstance(value.get("function"), dict) else value
    name, keys = function.get("name") or function.get("tool_name"), function.keys() & {"arguments", "parameters"}
    if not (isinstance(name, str) and keys):
        raise ValueError("no name or no arguments")
    arguments = function[min(keys)]
    return ToolCall(name, _typed(arguments, set()) if isinstance(arguments, str) else arguments)


def json_calls(reader: Reader) -> list[ToolCall]:
    """Reads an object, a list of them, or several with semicolons between them."""
    value = reader.json()
    calls = list(map(call_in, value if isinstance(value, list) else [value]))
    while reader.accept(r";?\s*(?=\{)"):
        calls.append(call_in(reader.json()))
    return calls


def _tool_call_tag(reader: Reader) -> list[ToolCall]:
    if reader.accept("<function="):
        calls = _function_tag(reader)
        reader.close("</function>")
        return calls
    if glm := reader.accept(rf"{_NAME}(?=\s*(?:<arg_key>|</tool_call>))"):
        pattern = r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"
        return [ToolCall(glm[1], reader.tagged_arguments(glm[1], pattern))]
    return json_calls(reader)


def _function_tag(reader: Reader) -> list[ToolCall]:
    """Llama 3.1 puts JSON in this tag, and Qwen3-Coder a tag for each argument."""
    name = reader.expect(rf"{_NAME}>")[1]
    if reader.accept(r"(?=\{)"):
        return [ToolCall(name, reader.json())]
    arguments = reader.tagged_arguments(name, r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>")
    # Without the closer, the call may have been cut off between two arguments.
    reader.expect("(?=</function>)")
    return [ToolCall(name, arguments)]


def _mistral(reader: Reader) -> list[ToolCall]:
    if named := reader.accept(rf"{_NAME}(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?"):
        return [ToolCall(named[1], reader.json())]
    return json_calls(reader)


def _harmony(reader: Reader) -> list[ToolCall]:
    name = reader.expect(rf"{_NAME}[^{{]{{0,80}}?<\|message\|>")[1]
    call = ToolCall(name, reader.json())
    reader.accept(r"<\|call\|>|<\|end\|>")
    return [call]


def _deepseek_token(words: str) -> str:
    return f"<{_BAR}tool{_LOW}{words.replace(' ', _LOW)}{_BAR}>"


def _deepseek(reader: Reader) -> list[ToolCall]:
    calls, separator = [], _deepseek_token("sep")
    while reader.accept(_deepseek_token("call begin")):
        name = reader.expect(rf"(?:function{separator})?{_NAME}(?:{separator}|\s*```json)")[1]
        calls.append(ToolCall(name, reader.json()))
        reader.accept("```")
        reader.close(_deepseek_token("call end"))
    return calls


def _gemma(reader: Reader) -> list[ToolCall]:
    """Gemma 4 writes JSON with bare keys, and with a token of its own for the quote."""
    name, body = reader.expect(rf"call:{_NAME}(\{{.*?\}})(?=\s*(?:<tool_call\|>|\Z))").groups()
    parts = (
        json.dumps(part) if index % 2 else re.sub(r"(?<=[{,])\s*([^\s{}\[\],:\"]+)\s*:", r'"\1":', part)
        for index, part in enumerate(body.split(_GEMMA_QUOTE))
    )
    return [ToolCall(name, json.loads("".join(parts)))]


def _python_calls(reader: Reader) -> list[ToolCall]:
    """LFM2 writes a list of Python calls, and OLMo one on each line."""
    source = reader.expect(r"(.*?)(?=<\|tool_call_end\|>|</function_calls>|\Z)")[1]
    if source.startswith("["):
        # LFM2's templates write a text's line breaks as they are.
        source = _PYTHON_TEXT.sub(lambda text: text[0].replace("\n", "\\n"), source)
    try:
        values = [line.value if isinstance(line, ast.Expr) else line for line in ast.parse(source).body]
        nodes = [node for value in values for node in (value.elts if isinstance(value, ast.List) else [value])]
        return list(map(_python_call, nodes))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError("not Python") from error


def _python_call(node: ast.AST) -> ToolCall:
    if not isinstance(node, ast.Call) or node.args or not re.fullmatch(_NAME, name := ast.unparse(node.func)):
        raise ValueError("not a call with named arguments")
    if not all(keyword.arg for keyword in node.keywords):
        raise ValueError("unpacked arguments")
    return ToolCall(name, {each.arg: ast.literal_eval(_JsonConstants().visit(each.value)) for each in node.keywords})


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _invocations(prefix: str) -> Callable[[Reader], list[ToolCall]]:
    """DeepSeek V4 and Muse write XML, each with a prefix of its own on the tags."""
    opener = rf'<{prefix}parameter name="(?P<key>[^"]+)"(?: string="(?P<is_text>\w+)")?>'

    def read(reader: Reader) -> list[ToolCall]:
        calls = []
        while found := reader.accept(rf'<{prefix}invoke name="{_NAME}">'):
            arguments = reader.tagged_arguments(found[1], rf"{opener}(?P<value>.*?)</{prefix}parameter>")
            calls.append(ToolCall(found[1], arguments))
            reader.expect(rf"</{prefix}invoke>")
        return calls

    return read


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type")
    types = {kind for kind in (declared if isinstance(declared, list) else [declared]) if isinstance(kind, str)}
    unions = (choices for key in ("anyOf", "oneOf") if isinstance(choices := schema.get(key), list))
    return types.union(*(_types_of(choice) for choices in unions for choice in choices))


def _typed(text: str, types: set[str]) -> Any:
    if "string" in types:
        return None if "null" in types and text in ("null", "None") else text
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # Some templates print a value as Python does.
    return _CONSTANTS.get(text.strip(), structure_or_text(text))


class Style(NamedTuple):
    read: Callable[[Reader], list[ToolCall]]
    closer: str = ""


HARMONY_OPENER = "to=functions."
# Each style by the text that opens it.
STYLES = {
    "<tool_call>": Style(_tool_call_tag, "</tool_call>"),
    "<function=": Style(_function_tag, "</function>"),
    "<|python_tag|>": Style(json_calls),
    "[TOOL_CALLS]": Style(_mistral),
    HARMONY_OPENER: Style(_harmony),
    _deepseek_token("calls begin"): Style(_deepseek, _deepseek_token("calls end")),
    f"<{_BAR}DSML{_BAR} calls>": Style(_invocations(f"{_BAR}DSML{_BAR} "), f"</{_BAR}DSML{_BAR} calls>"),
    "<atem:function_calls>": Style(_invocations("atem:"), "</atem:function_calls>"),
    "<|tool_call>": Style(_gemma, "<tool_call|>"),
    "<|tool_call_start|>": Style(_python_calls, "<|tool_call_end|>"),
    "<function_calls>": Style(_python_calls, "</function_calls>"),
}
