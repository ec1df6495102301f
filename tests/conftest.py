import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.fixtures", "tests.support.cluster.fixtures"]

# Results are compared bit for bit, and the tests' models are too small to gain from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_SLOW_FIXTURES = {"make_trial", "control_plane", "api_server", "cluster"}


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="Train on this machine's GPUs. Otherwise they are hidden.")


def pytest_configure(config):
    if not config.getoption("--cuda"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker("slow")
