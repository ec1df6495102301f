"""`finetune plot`."""


def plot() -> None:
    raise NotImplementedError
