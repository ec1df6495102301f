"""Imported by the tests' warm process. It gives each rank its trial's environment, and a log beside its run folder."""

import json
import logging
import os

from finetune_worker.trainer import rank
from tests.support import compiling_rank, sabotage  # noqa: F401

_train = rank.train


def _train_in_trial(launch, *arguments):
    os.environ.update(json.loads((launch.node_config.storage / "environment.json").read_text()))
    handler = logging.FileHandler(launch.node_config.storage / "ranks.log")
    configure_logging = rank.configure_logging
    rank.configure_logging = lambda *names: (
        configure_logging(*names),
        logging.getLogger("finetune_worker").addHandler(handler),
    )
    _train(launch, *arguments)


rank.train = _train_in_trial
