"""The interfaces to write an engine or a method against. Every name here keeps working in later releases."""

from finetune_worker.data.batch_sampler import BatchSampler
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.micro_batches import MicroBatch, micro_batches
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row
from finetune_worker.distributed.group import Group
from finetune_worker.distributed.mesh import Mesh
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.methods.base import DataReview, Figures, Method, Needs, Objective, Pause, Run
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy

# The first release offered these three under other names.
Blueprint, Box, Order = ModelSpec, TensorShard, BatchSampler

__all__ = [
    "DTYPES",
    "BatchSampler",
    "Blueprint",
    "Box",
    "DataReview",
    "Dataset",
    "Fence",
    "Figures",
    "Group",
    "LossFunction",
    "Measure",
    "Mesh",
    "Method",
    "MicroBatch",
    "ModelSpec",
    "Needs",
    "Objective",
    "Order",
    "Pause",
    "Row",
    "Run",
    "Setup",
    "Step",
    "Store",
    "Strategy",
    "TensorShard",
    "micro_batches",
]
