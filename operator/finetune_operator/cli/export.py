"""`finetune export`."""


def export() -> None:
    raise NotImplementedError
