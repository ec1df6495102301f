"""Moves files between this machine and a job's storage.

`files`, `wire` and `server` also run in a pod, which is sent their source. Its image may be of any release, so they
import only each other, the standard library, xxhash and boto3.
"""
