"""Parses YAML into JSON's values, as kubectl does, and refuses a document before it can use up time or memory."""

from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import ConstructorError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, ScalarEvent
from ruamel.yaml.reader import ReaderError

MAX_DEPTH = 64
# An alias counts towards these limits as a copy of what it names, which is what it becomes in JSON.
MAX_VALUES = 50_000
MAX_CHARACTERS = 2**25
_LONGEST_INTEGER = 100
_TAG = "tag:yaml.org,2002:"


class BadYaml(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


class _Size(NamedTuple):
    values: int
    characters: int
    depth: int


class _BoundedComposer(Composer):
    """Measures the documents while they are parsed, so that nothing has been expanded when one is refused."""

    def __init__(self, loader: Any = None) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False
        # The line of the latest node places an error that has no line of its own.
        self.line = 1
        self._values = self._characters = self._level = self._deepest = 0
        # A node gets its entry when it is complete.
        self._anchored: dict[Any, _Size] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._anchored:
                raise BadYaml(line, f"the alias *{event.anchor:.40} is inside the value that it names. Remove it")
            self._count(self._anchored[node], line)
            return node
        values, characters, deepest, self._deepest = self._values, self._characters, self._deepest, 0
        self._count(_Size(1, len(event.value) if isinstance(event, ScalarEvent) else 0, 1), line)
        self._level += 1
        self.line = line
        node = super().compose_node(parent, index)
        self._level -= 1
        if event.anchor is not None:
            depth = self._deepest - self._level
            self._anchored[node] = _Size(self._values - values, self._characters - characters, depth)
        self._deepest = max(self._deepest, deepest)
        return node

    def _count(self, size: _Size, line: int) -> None:
        self._values += size.values
        self._characters += size.characters
        self._deepest = max(self._deepest, self._level + size.depth)
        if self._deepest > MAX_DEPTH:
            raise BadYaml(line, f"the values are nested more than {MAX_DEPTH} deep. Flatten them")
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            limit = f"{MAX_VALUES:,} values" if self._values > MAX_VALUES else f"{MAX_CHARACTERS:,} characters"
            raise BadYaml(line, f"with its aliases written out, the YAML has more than {limit}. Shorten it")


class _JsonValues(SafeConstructor):
    def construct_object(self, node: Any, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        # The constructors of tags such as !!int and !!bool raise whatever the conversion of the text does.
        except (ArithmeticError, LookupError, TypeError, ValueError):
            raise _invalid(node, f"the value cannot be read as {str(node.tag).removeprefix(_TAG)}") from None

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        for key, _ in node.value if node.id == "mapping" else ():
            if key.id != "scalar":
                raise _invalid(key, "a key cannot be a list or a block (text that starts with {{ or [ needs quotes)")
        return super().construct_mapping(node, deep)

    def construct_text(self, node: Any) -> str:
        # JSON writes a character beyond U+FFFF as two escapes. Half of such a pair raises UnicodeDecodeError.
        return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16")

    def construct_binary(self, node: Any) -> str:
        return self.construct_yaml_binary(node).decode(errors="replace")

    def construct_integer(self, node: Any) -> int:
        # Python can neither convert nor print an integer of thousands of digits.
        if len(node.value) > _LONGEST_INTEGER:
            raise _invalid(node, f"a number has more than {_LONGEST_INTEGER} digits (text needs quotes)")
        return self.construct_yaml_int(node)


def _invalid(node: Any, problem: str) -> ConstructorError:
    return ConstructorError(problem=problem, problem_mark=node.start_mark)


# kubectl leaves `revision: 2024-06-01` as text.
for _name in ("str", "timestamp", "value"):
    _JsonValues.add_constructor(f"{_TAG}{_name}", _JsonValues.construct_text)
_JsonValues.add_constructor(f"{_TAG}binary", _JsonValues.construct_binary)
_JsonValues.add_constructor(f"{_TAG}int", _JsonValues.construct_integer)
for _name in ("omap", "pairs", "set"):
    _JsonValues.add_constructor(f"{_TAG}{_name}", SafeConstructor.construct_undefined)


def parse(text: bytes | str) -> list[Any]:
    """Returns the documents in a text."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Composer, yaml.Constructor = _BoundedComposer, _JsonValues
    try:
        return list(yaml.load_all(text))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise BadYaml(mark.line + 1, f"not valid YAML: {error.problem or error.context:.300}") from None
    except ReaderError as error:
        before = text[: error.position]
        line = before.count(b"\n") if isinstance(before, bytes) else before.count("\n")
        raise BadYaml(line + 1, f"not valid YAML in UTF-8: {str(error).splitlines()[0]}") from None
    # The scanner raises the built-in errors for an escape beyond Unicode, and for an unknown version of YAML.
    except (YAMLError, AssertionError, OverflowError, ValueError) as error:
        raise BadYaml(yaml.composer.line, f"not valid YAML: {str(error).strip():.300}") from None
