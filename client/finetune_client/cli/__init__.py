"""The `finetune` command: its arguments, its output and its exit codes.

`run` drives a job with the operator's own reconcile. The other commands call finetune_worker, and import its training
libraries only once they need them, so that the command line starts quickly and works without the `worker` extra.
"""
