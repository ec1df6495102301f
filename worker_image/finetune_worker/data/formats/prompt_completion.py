"""`prompt-completion`: a prompt and the answer to learn, each as text or as a list of messages."""

from finetune_worker.data.cells import Cells, as_text
from finetune_worker.data.formats.messages import read_messages, read_tools, with_system
from finetune_worker.data.rows import BadRow, Chat, Completion, Example, Message

COLUMNS = ("prompt", "completion")
ON_REQUEST = ("system", "tools")


def read(cells: Cells) -> Example:
    prompt, completion = cells.get("prompt"), cells.get("completion")
    system, tools = (cells.get(column) if cells.is_mapped(column) else None for column in ON_REQUEST)
    if isinstance(prompt, list) or isinstance(completion, list) or system or tools:
        context = [{**message, "weight": 0} for message in _turns(prompt, "user", "the prompt")]
        return Chat(with_system(system, context + _turns(completion, "assistant", "the completion")), read_tools(tools))
    example = Completion(as_text(prompt, "the prompt"), as_text(completion, "the completion"))
    if not example.completion.strip():
        raise BadRow("the completion is empty, so there is nothing to learn from it")
    return example


def _turns(value: object, role: str, what: str) -> list[Message]:
    return read_messages(value) if isinstance(value, list) else [{"role": role, "content": as_text(value, what)}]
