"""Turns an error in a rollout pod into the outcome that its report has."""

import logging

import torch

from finetune_api.messages import MAX_MESSAGE_LENGTH, Outcome
from finetune_api.terminal import printable
from finetune_worker.common.errors import JobError, first_line

log = logging.getLogger(__name__)


def outcome_of(error: Exception) -> Outcome:
    if isinstance(error, JobError):
        return error.outcome()
    log.error("The sampler has failed.", exc_info=error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        reason, problem = "OutOfMemory", "ran out of memory. Give it more in rollouts.resources"
    else:
        reason, problem = "Crashed", f"raised {type(error).__name__}"
    message = printable(f"The sampler {problem}. {first_line(error)}")
    return Outcome(kind="Failed", reason=reason, message=message[:MAX_MESSAGE_LENGTH])
