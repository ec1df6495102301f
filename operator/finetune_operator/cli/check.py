"""`finetune check`."""


def check() -> None:
    raise NotImplementedError
