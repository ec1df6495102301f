"""Skips the tests of a service that cannot be installed or started on this machine."""

import os
from contextlib import contextmanager

import pytest

from tests.support.cluster.errors import ClusterUnavailableError


@contextmanager
def needing(service):
    """When CI is set, the tests fail instead."""
    try:
        yield
    except ClusterUnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{service} cannot run here: {error}")
