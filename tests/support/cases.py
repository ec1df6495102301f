"""Builds test cases."""

import pytest

# For the mark `preload`.
ENGINE_MODULES = tuple(f"finetune_worker.strategies.{name}" for name in ("deepspeed", "megatron", "megatron_fsdp"))


def first_of_kind(*values, id):
    """A case that `make test` runs."""
    return pytest.param(*values, id=id)


def in_matrix(*values, id):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)
