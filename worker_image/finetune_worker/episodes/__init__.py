"""Runs each step's episodes on rank 0: it hands them to agents, scores them, and keeps them in the run folder."""
