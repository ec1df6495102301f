"""Runs a step of a real engine on fake tensors of a real model's size, and counts the most bytes that are alive.

Fake tensors cannot be on CUDA, so they are on the CPU, with CUDA's flash kernel and its size of chunk for the logits.
This changes the process for good, so it is for a process of its own.
"""

import contextlib
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune_worker import strategies
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.methods.sft import loss_function
from finetune_worker.models import fused_layers, lm_head, model_spec
from finetune_worker.models.attention import flash
from finetune_worker.models.names import tensor_name
from finetune_worker.strategies import ddp, fsdp
from finetune_worker.strategies.base import Setup


class LiveBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.peak = self.total = 0
        self._sizes = {}

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if DTensor in types:
            return NotImplemented
        result = operation(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                self.count(tensor.untyped_storage())
        return result

    def count(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.total += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, self.total)

    def _forget(self, key):
        self.total -= self._sizes.pop(key)

    def start_anew(self):
        self.peak = self.total


class _Buckets(torch.nn.Module):
    """Stands in for DistributedDataParallel, which reads values. Like it, it holds every gradient at all times."""

    def __init__(self, module, **_options):
        super().__init__()
        self.module, self.no_sync, self.register_comm_hook = module, contextlib.nullcontext, lambda *_: None
        for weight in module.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None

    def forward(self, batch):
        return self.module(batch)


def _allocate(model, device):
    stored = {}
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight not in stored:
                empty = torch.empty(weight.shape, dtype=weight.dtype, device=device)
                stored[weight] = torch.nn.Parameter(empty, weight.requires_grad)
            module.register_parameter(name, stored[weight])


def probed_path(log_prob_model):
    """What the probe has chosen, which it needs values for."""
    names = ("packs", "chunks_head", "logit_transform", "fused_head_dtype")
    return {name: getattr(log_prob_model, name) for name in names}


def peak_bytes(spec, files, rows, ranks, path, keeps_whole_gradients=False):
    """Of one rank in a step of these rows. `spec` has no `auto` left, and `path` is what `probed_path` gives."""

    def take_path(log_prob_model, setup, _forward=None):
        vars(log_prob_model).update(path, pads_up_to=setup.longest_sequence)
        log_prob_model.set_packing(log_prob_model.packs)
        fused_layers.fuse(log_prob_model.model, setup.dtype)

    counter, resize = LiveBytes(), torch.UntypedStorage.resize_
    # FSDP frees and refills gathered weights this way, which is no operator.
    torch.UntypedStorage.resize_ = lambda storage, size: (resize(storage, size), counter.count(storage))[0]
    ddp.enable_fast_paths = fsdp.enable_fast_paths = take_path
    ddp.DistributedDataParallel, ddp.allocate = _Buckets, _allocate
    fsdp._local_shard = lambda name, weight: TensorShard.whole(tensor_name(name), weight.detach().to_local())
    model_spec.pretrained_weights = lambda *_: MagicMock(sources={}, breaks_tie=False)
    model_spec.ModelSpec.fill = lambda *_: None
    lm_head.CHUNK_LOGITS["cpu"] = lm_head.CHUNK_LOGITS["cuda"]
    flash.supports = lambda _query, _value, options: options.soft_cap is None
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())

    group = SimpleNamespace(rank=0, size=ranks, nodes=1, device=torch.device("cpu"))
    longest = max(len(sequence) for row in rows for sequence in row)
    setup = Setup(spec, group, model_spec.ModelSpec(spec, files), longest, True, keeps_whole_gradients)
    model = setup.model_spec.meta_model(setup.dtype, setup.checkpoints_activations, setup.checkpoints_selectively)
    setup.model_spec.meta_model = lambda *_: model
    mesh = fsdp._mesh(setup)
    fsdp._mesh = lambda _: mesh
    with (fakes := FakeTensorMode(allow_non_fake_inputs=True)), counter:
        strategy = strategies.load(spec.strategy.type)(setup)
    batches = strategy.micro_batches(rows)
    with fakes, counter:
        counter.start_anew()
        strategy.accumulate(batches, loss_function(rows))
    return counter.peak
