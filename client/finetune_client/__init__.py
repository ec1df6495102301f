"""The Python client for FineTuneJobs, and the `finetune` command over it. It imports no training library."""
