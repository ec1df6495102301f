"""Measurements, each as a ratio to a peer in the same run. docs/engines.md has the current figures."""
