"""The script's side of `grpo.agent.external`: `job.episodes()`, and what keeps it going.

`stream.py` and `task.py` run in the user's event loop. The rest runs in a thread with a loop of its own, so an agent
that blocks keeps its episode, and may use a synchronous client.
"""
