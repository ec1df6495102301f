"""Runs jobs on this machine with the operator's own reconcile: in the foreground, or in a process of their own."""
