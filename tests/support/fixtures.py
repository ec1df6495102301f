"""Fixtures for training: tiny models, rows, and trials."""

from itertools import chain

import pytest


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Makes each kind of model once. Takes the arguments of `save_tiny_model`."""
    from tests.support.models import save_tiny_model

    folders = {}

    def get(family="llama", **config):
        key = repr((family, sorted(config.items())))
        if key not in folders:
            folders[key] = save_tiny_model(tmp_path_factory.mktemp(family), family, **config)
        return folders[key]

    return get


@pytest.fixture(scope="session")
def chat_file(tmp_path_factory):
    """22 rows, so that batches of 5 end an epoch with one of 2."""
    from tests.support.models import chats, write_rows

    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", chats(22))


@pytest.fixture(scope="session")
def make_trial(request, tmp_path_factory, tiny_model, chat_file):
    from finetune_worker.agent.fork_server import warm_up
    from tests.support.trial import Trial

    # Importing an engine may initialise CUDA, after which a process cannot fork.
    marks = (
        [] if request.config.getoption("--cuda") else [item.iter_markers("preload") for item in request.session.items]
    )
    warm_up("tests.support.trial_rank", *sorted({module for mark in chain(*marks) for module in mark.args}))

    def make(model=None, rows=None, /, **spec):
        return Trial(tmp_path_factory.mktemp("storage"), model or tiny_model(), rows or chat_file, **spec)

    return make
