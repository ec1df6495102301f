"""A two-node cluster that an unprivileged user runs in namespaces of its own, with all of its state in memory.

`handle` is the side that pytest holds. Through `program` it starts `launcher`, which builds the jail and becomes
`supervisor`, the jail's first process. That starts the control plane and each `node`. When it ends, the kernel ends
all the rest.
"""
