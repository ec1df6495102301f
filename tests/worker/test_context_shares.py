"""How a micro-batch's tokens are divided among context-parallel ranks."""

from types import SimpleNamespace

import torch
from hypothesis import given
from hypothesis import strategies as st

from finetune_api.how import Parallelism
from finetune_worker.data.context_shares import with_share
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.rows import TokenSequence
from finetune_worker.distributed.mesh import Mesh

# With so few ids, sequences often share a prefix.
sequences = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=12).map(
    lambda tokens: TokenSequence.of([*(id for id, _ in tokens), 3], [*(has_loss for _, has_loss in tokens), True])
)


@given(st.lists(sequences, min_size=1, max_size=4), st.integers(2, 5))
def test_the_shares_together_have_every_sequence_in_order_and_each_target_once(sequences, ranks):
    batch = MicroBatch.of(sequences, packed=True)
    groups = [SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: ranks) for rank in range(ranks)]
    split = [with_share(batch, group) for group in groups]
    shares, layout = [each.share for each in split], split[0].share.layout
    assert len({len(share.ids) for share in shares}) == 1
    for field in ("ids", "positions"):
        gathered = torch.cat([getattr(share, field) for share in shares])
        assert layout.expand(gathered).tolist() == batch.layout.expand(getattr(batch, field)).tolist()
        assert layout.deduplicate(layout.expand(gathered)).tolist() == gathered.tolist()

    def predictions(batch):
        columns = batch.ids[batch.predictors], batch.positions[batch.predictors], batch.targets
        return torch.stack(columns, 1).tolist()

    found = [pair for each in split for pair in zip(each.share_places.tolist(), predictions(each.share), strict=True)]
    assert sorted(pair for pair in found if pair[0] < len(batch.targets)) == list(enumerate(predictions(batch)))


def test_the_ranks_have_equally_many_targets_although_these_are_all_at_the_end():
    batch = MicroBatch.of([TokenSequence.with_spans(list(range(100)), [(60, 100)])], packed=True)
    groups = [SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: 4) for rank in range(4)]
    assert [len(with_share(batch, group).share.targets) for group in groups] == [10] * 4


@given(*[st.integers(1, 3)] * 4)
def test_the_mesh_gives_each_rank_a_place_and_counts_each_micro_batch_once_in_a_stage(tensor, context, data, pipeline):
    ranks, degrees = tensor * context * data * pipeline, Parallelism(tensor=tensor, context=context, pipeline=pipeline)
    meshes = [Mesh(ranks, 1, degrees, rank) for rank in range(ranks)]
    places = [(at, share) for at in range(data) for share in range(context) for _ in range(tensor)]
    assert [(mesh.data_rank, mesh.context_rank) for mesh in meshes] == places * pipeline
    assert [mesh.data_rank for mesh in meshes if mesh.counted_once(torch.ones(()))] == list(range(data)) * pipeline
