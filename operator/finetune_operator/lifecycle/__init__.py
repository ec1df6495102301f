"""The decisions of a reconcile, as pure functions of a job, its observed state and the time.

`decide.py` is the entry point, and each policy that it consults has a module of its own. Nothing here does I/O or reads
the clock, so every decision can be tested without a cluster. A policy updates the copy of the status that it is given,
because the status is the operator's only persistent state.

A worker is one pod, or one local process, that runs a node agent. An attempt is one process group from its start to its
end, and its members are the workers that take part in it. The first member is the attempt's leader and runs rank 0.
A rollout pod is observed and ordered as a worker is, but is never a member.
"""
