"""Processes for the user's rewards and agents, forked from a fork server that has imported their libraries.

Each process loads the user's own modules for itself, so none shares their sockets, threads, files or GPU context.

In the rank: `launcher` (starts the fork server, and processes through it), `process` (one of those), `pool` (lends them
to rewards), `usage` (what they cost) and `memory_guard`. Under the user's Python: `server`, `libraries`, `calling`,
`leaks` and `openai_client`. Of those, only the last imports a library other than psutil.
"""
