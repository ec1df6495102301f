"""Builds test cases."""

import pytest


def first_of_kind(*values, id):
    """A case that `make test` runs."""
    return pytest.param(*values, id=id)


def in_matrix(*values, id):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.matrix)
