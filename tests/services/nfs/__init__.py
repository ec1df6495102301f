"""Linux's own NFS 4.2 server and client, in a User-Mode Linux kernel, which needs no privilege.

`machine` boots that kernel in a jail. Its first process, `guest`, starts the server and runs pytest on one of the
`on_nfs_*.py` files, whose tests get their mounts from `exports`.
"""
