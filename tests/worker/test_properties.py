"""Property tests of the worker's pure logic, on inputs that hypothesis draws."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from finetune_api.spec import Spec
from finetune_api.what import Training
from finetune_worker.checkpoint.writer import assign_to_ranks
from finetune_worker.data.batch_sampler import BatchSampler
from finetune_worker.data.micro_batches import MicroBatch, micro_batches
from finetune_worker.data.rows import TokenSequence
from finetune_worker.distributed.tensor_shards import TensorShard, flat_range
from finetune_worker.models import lm_head
from finetune_worker.models.lora import fill_initial
from finetune_worker.optim.schedule import learning_rate
from finetune_worker.run.manifest import list_checkpoints
from finetune_worker.storage.folder_store import FolderStore
from tests.support.jobs import manifest

shapes = st.lists(st.integers(1, 5), max_size=3).map(tuple)


def sampler(rows, shuffle=True, **training):
    return BatchSampler(rows, Training.model_validate(training), shuffle)


@given(rows=st.integers(1, 60), batch_size=st.integers(1, 70), seed=st.integers(0, 2**53), epoch=st.integers(0, 3))
def test_every_row_is_seen_once_an_epoch(rows, batch_size, seed, epoch):
    steps = math.ceil(rows / batch_size)
    shuffled, plain = (sampler(rows, shuffle, batchSize=batch_size, seed=seed) for shuffle in (True, False))
    of_epoch = range(epoch * steps + 1, (epoch + 1) * steps + 1)
    assert sorted(row for step in of_epoch for row in shuffled.rows_of(step)) == list(range(rows))
    assert [row for step in of_epoch for row in plain.rows_of(step)] == list(range(rows))


def test_the_order_is_part_of_the_stored_format():
    assert [sampler(8, batchSize=8).rows_of(step) for step in (1, 2)] == [
        [4, 2, 1, 6, 7, 0, 5, 3],
        [6, 0, 2, 1, 5, 4, 3, 7],
    ]
    assert sampler(8, batchSize=8, seed=1).rows_of(1) != sampler(8, batchSize=8).rows_of(1)


@pytest.mark.parametrize(("rows", "epochs", "steps"), [(30, 0.1, 3), (5, 0.5, 3), (5, 2, 10), (5, 1e-6, 1)])
def test_a_fraction_of_an_epoch_is_rounded_up(rows, epochs, steps):
    assert sampler(rows, batchSize=1, epochs=epochs).total_steps == steps


@pytest.mark.parametrize(("ratio", "steps", "warmup"), [(0.1, 30, 3), (0.03, 10, 1), (0, 10, 0), (1, 7, 7)])
def test_a_warmup_ratio_is_rounded_up_to_whole_steps(ratio, steps, warmup):
    by_ratio, by_steps = (
        Spec.model_validate(manifest(training=given)["spec"])
        for given in ({"warmupRatio": ratio}, {"warmupSteps": warmup})
    )
    assert all(learning_rate(by_ratio, n, steps) == learning_rate(by_steps, n, steps) for n in range(1, steps + 1))


@given(name=st.sampled_from(["constant", "linear", "cosine"]), warmup=st.integers(0, 15), steps=st.integers(1, 12))
def test_the_rate_is_that_of_transformers_scheduler(name, warmup, steps):
    spec = Spec.model_validate(manifest(training={"schedule": name, "warmupSteps": warmup})["spec"])
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=2e-5)
    scheduler = get_scheduler(name.replace("constant", "constant_with_warmup"), optimizer, warmup, steps)
    for step in range(1, steps + 1):
        assert learning_rate(spec, step, steps) == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        scheduler.step()


@given(lengths=st.lists(st.integers(2, 30), min_size=1, max_size=20), ranks=st.integers(1, 5), limit=st.integers(0, 60))
def test_each_target_is_in_one_micro_batch_and_all_ranks_run_as_many(lengths, ranks, limit):
    rows = [[TokenSequence.of([index] * length, [True] * length)] for index, length in enumerate(lengths)]
    by_rank = [micro_batches(rows, rank, ranks, limit) for rank in range(ranks)]
    batches = [batch for own in by_rank for batch in own if batch.weight]
    tokens = [sum(len(batch.targets) + len(batch.layout.lengths) for batch in own if batch.weight) for own in by_rank]

    assert len({len(own) for own in by_rank}) == 1
    assert Counter(torch.cat([b.targets for b in batches]).tolist()) == {i: n - 1 for i, n in enumerate(lengths)}
    assert all(torch.equal(batch.ids[batch.predictors], batch.targets) for batch in batches)
    assert all(len(batch.ids) <= limit or len(batch.layout.lengths) == 1 for batch in batches)
    assert max(tokens) - min(tokens) <= max(lengths)


@given(
    rows=st.lists(st.lists(st.integers(2, 3000), min_size=2, max_size=2), min_size=1, max_size=12),
    ranks=st.integers(1, 3),
    limit=st.integers(1, 20_000),
    pads_up_to=st.integers(2, 4000),
    whole_rows=st.booleans(),
)
def test_padded_micro_batches_hold_each_sequence_once_and_count_their_padding(
    rows, ranks, limit, pads_up_to, whole_rows
):
    sequences = [[TokenSequence.of([1] * length, [True] * length) for length in row] for row in rows]
    by_rank = [micro_batches(sequences, rank, ranks, limit, whole_rows, pads_up_to) for rank in range(ranks)]
    batches = [batch for own in by_rank for batch in own if batch.weight]

    assert len({len(own) for own in by_rank}) == 1
    assert sorted(number for batch in batches for number in batch.numbers.tolist()) == list(range(2 * len(rows)))
    for batch in batches:
        lengths = batch.layout.lengths
        assert list(lengths) == [rows[number // 2][number % 2] for number in batch.numbers.tolist()]
        assert len(lengths) == 1 + whole_rows or (len(lengths) * max(lengths) <= limit and max(lengths) <= pads_up_to)
        assert not whole_rows or torch.equal(batch.numbers[::2] + 1, batch.numbers[1::2])


def test_sequences_are_padded_beside_those_of_about_their_length():
    rows = [[TokenSequence.of([1] * length, [True] * length)] for length in (90, 2000, 100, 1900, 80, 70)]
    batches = micro_batches(rows, 0, 1, max_tokens=16384, pads_up_to=2000)
    assert [batch.layout.lengths for batch in batches] == [(2000, 1900), (100, 90, 80, 70)]


tokens_and_mask = st.lists(st.tuples(st.sampled_from([0, 1, 256]), st.booleans()), min_size=2, max_size=8)


@given(
    st.lists(
        tokens_and_mask.filter(lambda pairs: any(supervised for _, supervised in pairs[1:])), min_size=1, max_size=6
    )
)
def test_a_packed_micro_batch_has_each_prefix_once_and_nothing_after_the_last_prediction(masked):
    sequences = [TokenSequence.of(*map(list, zip(*pairs, strict=True))) for pairs in masked]
    batch = MicroBatch.of(sequences, packed=True)
    seen = [part.tolist() for part in batch.layout.expand(batch.ids).split(batch.layout.lengths)]
    prefixes = [tuple(ids[: end + 1]) for ids in seen for end in range(len(ids))]
    contexts = [prefixes[position] for position in batch.layout.deduplicate(torch.arange(len(prefixes)))]
    wanted = [(tuple(s.ids[:position]), s.ids[position]) for s in sequences for position in s.supervised.nonzero()[0]]

    assert [len(ids) for ids in seen] == [max(2, s.supervised.nonzero()[0][-1]) for s in sequences]
    assert [
        (contexts[position], target) for position, target in zip(batch.predictors, batch.targets, strict=True)
    ] == wanted
    assert batch.positions.tolist() == [len(context) - 1 for context in contexts]
    assert len(contexts) == len(set(contexts)) or len(set(contexts)) > 0.97 * len(contexts)


@given(shape=shapes, limit=st.integers(1, 30), data=st.data())
def test_a_tensor_survives_being_cut_one_way_and_read_another(shape, limit, data):
    values = torch.arange(math.prod(shape)).view(shape)
    cut = data.draw(st.integers(0, values.numel()))
    flat = values.flatten()
    stored = [*flat_range("t", shape, 0, flat[:cut]), *flat_range("t", shape, cut, flat[cut:])]
    result = torch.full(shape, -1)
    for shard in TensorShard.whole("t", result).split(limit):
        assert shard.view.numel() <= limit
        for other in stored:
            if shared := shard.overlap(other.offsets, other.view.shape):
                shard.view[shared[0]].copy_(other.view[shared[1]])
    assert torch.equal(result, values)


def test_replicas_share_the_writing_and_a_gap_is_noticed():
    halves = [("t", (0,), (2,)), ("t", (2,), (2,))]
    assert assign_to_ranks([halves, halves], {"t": (4,)}) == [[0], [1]]
    with pytest.raises(RuntimeError, match="2 elements of t"):
        assign_to_ranks([halves[:1], halves[:1]], {"t": (4,)})


@given(steps=st.lists(st.tuples(st.integers(1, 10**9), st.integers(1, 20)), unique=True, max_size=5))
def test_checkpoints_sort_as_numbers(tmp_path_factory, steps):
    store = FolderStore(tmp_path_factory.mktemp("run"))
    for step, writer in steps:
        store.local_path(f"checkpoints/step-{step:08}-{writer}").mkdir(parents=True)
    assert [(name.step, name.writer) for name in list_checkpoints(store)] == sorted(steps, reverse=True)


def test_loras_initial_weights_depend_on_seed_and_name_and_not_on_the_shard():
    def initial(name, seed, limit=10**6):
        weight = torch.ones(8, 64)
        for shard in TensorShard.whole(name, weight).split(limit):
            fill_initial(shard, (8, 64), seed)
        return weight

    whole = initial("q.lora_A.weight", 1)
    assert torch.equal(initial("q.lora_A.weight", 1, limit=7), whole)
    assert not torch.equal(initial("q.lora_A.weight", 2), whole)
    assert not torch.equal(initial("k.lora_A.weight", 1), whole)
    assert (whole.min().item(), whole.max().item()) == pytest.approx((-1 / 8, 1 / 8), abs=0.01)
    assert not initial("q.lora_B.weight", 1).any()


def test_the_head_in_chunks_has_the_values_and_gradients_of_the_whole():
    torch.manual_seed(0)
    hidden, weight = torch.randn(10, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    targets, calls = torch.randint(7, (10,)), []

    def score(hidden, targets):
        calls.append(len(targets))
        return lm_head.token_logprobs(hidden @ weight.T, targets)

    chunked = lm_head.chunked_logprobs(score, hidden, targets, vocabulary=lm_head.CHUNK_LOGITS["cpu"] // 4)
    assert calls == [4, 4, 2]
    whole = score(hidden, targets)
    torch.testing.assert_close(chunked, whole)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), (hidden, weight)) for result in (chunked, whole)))
