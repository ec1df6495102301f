"""To be written."""

COLUMNS = ("alpaca",)
