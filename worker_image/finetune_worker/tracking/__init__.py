"""Sends a run's metrics to TensorBoard, MLflow and Weights & Biases: one file for each.

A tracker's library runs in a helper process of its own, so that its imports, its hangs and its crashes are not the
rank's. A helper that has any trouble is replaced, and the new one asks the tracker what it already holds. That is also
how a new attempt goes on.
"""

from finetune_worker.tracking.trackers import Trackers

__all__ = ["Trackers"]
