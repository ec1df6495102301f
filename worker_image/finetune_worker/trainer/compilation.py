"""What the rest of an attempt knows of `strategy.compile`. This module loads no compiler."""

from contextlib import AbstractContextManager, nullcontext

from finetune_worker.strategies.base import Strategy
from finetune_worker.trainer.context import AttemptContext


class Compilation:
    """Stands for an attempt that runs uncompiled. `compiling.py` has the other kind."""

    def take_miss(self) -> bool:
        """Says whether this rank has run anything uncompiled since it was last asked."""
        return True

    def note_miss(self) -> None:
        """Every rank calls this after a step in which any rank has."""

    def guard(self) -> AbstractContextManager[None]:
        """Turns an error in compiled code into CompiledCodeFailed, after which the next attempt runs uncompiled."""
        return nullcontext()


def compile_if_asked(context: AttemptContext, strategy: Strategy) -> Compilation:
    if not context.spec.strategy.compile:
        return Compilation()
    from finetune_worker.trainer.compiling import start

    return start(context, strategy)
