"""Megatron runs a rank's experts as one product, and reduces gradients while the backward pass goes on."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

from finetune_worker.compat.patching import replace
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.cases import in_matrix
from tests.support.engines import accumulate_some_rows, build, micro_batches_on_device, on_ranks, runs_on_ranks
from tests.support.models import EXPERTS

pytestmark = [pytest.mark.slow, pytest.mark.preload("finetune_worker.strategies.megatron")]

MEGATRON = {"type": "megatron"}
ROWS = [[TokenSequence.of(list(range(start, start + 20)), [True] * 20)] for start in range(12)]


def operators_of_a_step(spec, group):
    strategy = build(spec, group)
    with torch.profiler.profile() as profile:
        accumulate_some_rows(strategy)
    # The CPU's kernel for the grouped product is a loop, whose operators do not count.
    return Counter(event.name for event in profile.events() if not inside_a_grouped_product(event))


def inside_a_grouped_product(event):
    parent = event.cpu_parent
    return parent is not None and (parent.name == "aten::_grouped_mm" or inside_a_grouped_product(parent))


@pytest.mark.parametrize(("lora", "products"), [({"rank": 3}, 16), in_matrix(None, 6, id="full")])
def test_more_experts_take_no_more_products(make_trial, tiny_model, lora, products):
    trials = (
        make_trial(tiny_model("qwen3_moe", **EXPERTS | {"num_experts": count}), strategy=MEGATRON, lora=lora)
        for count in (4, 16)
    )
    (few,), (many,) = (on_ranks(trial, 1, operators_of_a_step) for trial in trials)
    assert few["aten::_grouped_mm"] == many["aten::_grouped_mm"] == 2 * products
    assert few["aten::mm"] == many["aten::mm"]
    assert not many["aten::masked_select"] + many["aten::nonzero"]


@pytest.mark.parametrize("width", [8, in_matrix(5, id="a-width-that-the-kernel-refuses")])
@runs_on_ranks(2)
def test_experts_on_other_ranks_compute_as_a_loop_does_also_if_a_rank_gets_no_token(spec, group, width):
    from finetune_worker.compat import cuda_on_cpu
    from finetune_worker.models.grouped_products import grouped_linear
    from finetune_worker.strategies.megatron.dispatcher import SortingDispatcher

    cuda_on_cpu.redirect()
    random = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    for reachable in (6, 3, 2):
        # Every rank makes both ranks' tokens, so that it knows the gradient of its experts.
        weights, hidden = random(6, width, width, requires_grad=True), random(2, 7, width, requires_grad=True)
        scores = (random(2, 7, 6) * (torch.arange(6) < reachable)).requires_grad_()
        is_chosen = scores >= scores.topk(2).values[..., 1:]
        expected = torch.einsum("rte,eoi,rti->rto", scores * is_chosen, weights, hidden)
        inputs, own = (weights, hidden, scores), slice(3 * group.rank, 3 * group.rank + 3)

        dispatcher = SortingDispatcher(dist.group.WORLD, 2)
        sent = dispatcher.dispatch_preprocess(hidden[group.rank], is_chosen[group.rank], scores[group.rank])
        rows, counts, scales = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent))
        results = grouped_linear(rows * scales[:, None], weights[own], counts.cumsum(0, dtype=torch.int32))
        got = dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(results)))

        assert (len(rows) == 0) == (reachable <= 3 * group.rank)
        torch.testing.assert_close(got, expected[group.rank])
        gradients = (torch.autograd.grad(output.square().sum(), inputs) for output in (got, expected))
        for part, ours, theirs in zip((own, group.rank, group.rank), *gradients, strict=True):
            torch.testing.assert_close(ours[part], theirs[part])


def steps_in_buckets(spec, group, elements):
    """Returns the gradients' norms, and how many layers' backward passes came before each reduction of a step."""
    from megatron.core.distributed import param_and_grad_buffer as buffers

    from finetune_worker.strategies.megatron import strategy as engine

    replace(
        engine, "DistributedDataParallelConfig", partial(engine.DistributedDataParallelConfig, bucket_size=elements)
    )
    strategy, begun, moments, norms = build(spec, group, tokens=40), [], [], []
    reduce = buffers.dist_reduce_scatter_func

    def note_and_reduce(*tensors, **options):
        moments.append((len(begun), options["async_op"]))
        return reduce(*tensors, **options)

    replace(buffers, "dist_reduce_scatter_func", note_and_reduce)
    for layer in strategy._model.module.decoder.layers:
        layer.mlp.linear_fc2.weight.register_hook(begun.append)
    for _ in range(3):
        del begun[:], moments[:]
        batches = micro_batches_on_device(strategy, ROWS)
        strategy.measure(batches, lambda log_probs, *_: log_probs.sum()[None])
        strategy.accumulate(batches, loss_function(ROWS))
        norms.append(strategy.update(0.01, 1.0))
    return norms, moments, len(begun), len(strategy._model.bucket_groups)


@pytest.mark.parametrize("pipeline", [1, in_matrix(2, id="pipeline")])
def test_each_bucket_is_reduced_once_during_the_last_backward_pass(make_trial, tiny_model, pipeline):
    layers = 2
    model = tiny_model("llama", num_hidden_layers=layers * pipeline)
    trial = make_trial(model, strategy=MEGATRON | {"parallelism": {"pipeline": pipeline}})
    (norms, moments, passes, buckets), *_ = on_ranks(trial, 2 * pipeline, steps_in_buckets, 1000)
    assert passes == 3 * layers
    assert len(moments) == buckets > 4
    assert all(is_async and passes - layers <= begun for begun, is_async in moments)
    assert any(begun < passes for begun, _ in moments)
    alone, *_ = on_ranks(trial, 1, steps_in_buckets, 10**9, strategy={"parallelism": {"pipeline": 1}})[0]
    assert norms == pytest.approx(alone, rel=1e-4)
