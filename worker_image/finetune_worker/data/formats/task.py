"""The rows of a job with an agent, which may have any columns. The agent makes the prompts."""

from finetune_worker.data.columns import Columns
from finetune_worker.data.rows import Task, Text

COLUMNS = ()


def read(columns: Columns) -> Task:
    named = {column: columns.get(column) for column in (*columns.source.columns, *columns.source.templates)}
    cells = {name: cell for name, cell in {**columns.record, **named}.items() if cell is not NotImplemented}
    return Task({name: cell.text if isinstance(cell, Text) else cell for name, cell in cells.items()})
