"""Imported by the tests' warm process, so that each rank's log also goes to a file beside its run folder."""

import logging

from finetune_worker import rank

_train = rank.train


def _train_with_log_file(launch, *arguments):
    handler = logging.FileHandler(launch.site.storage / "ranks.log")
    log_as = rank.log_as
    rank.log_as = lambda *names: (log_as(*names), logging.getLogger("finetune_worker").addHandler(handler))
    _train(launch, *arguments)


rank.train = _train_with_log_file
