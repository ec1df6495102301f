"""To be written."""

COLUMNS = ("sharegpt",)
