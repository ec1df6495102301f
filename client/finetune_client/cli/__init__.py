"""The `finetune` command: its arguments, its output and its exit codes.

The commands for jobs are a thin layer over the client, and the others call finetune_worker. Each imports what is slow
to load only when it runs, so that the command line starts quickly and works without the `worker` extra.
"""
