"""Drives FineTuneJobs: on a cluster as an operator, and on one machine as the `finetune` command."""
