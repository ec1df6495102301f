"""To be written."""

COLUMNS = ("text",)
