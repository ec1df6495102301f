"""What episodes/ keeps, and for how long."""

import asyncio
import itertools

import pytest

from finetune_worker.common.errors import Overtaken
from finetune_worker.episodes.archive import Archive
from finetune_worker.run.episodes import Episode, Occasion, parts_of, stored_occasions, write_part
from finetune_worker.run.manifest import CheckpointName
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.folder_store import FolderStore

STEP = Occasion(1)


@pytest.fixture
def store(tmp_path):
    return FolderStore(tmp_path)


@pytest.fixture
def next_attempt(store):
    def start(made_from="job", revivals=0):
        attempt = len(store.names_in("writers")) + 1
        return Archive(store, Fence.claim(store, "uid", attempt), made_from, revivals)

    return start


def episode(generation=0, **fields):
    return Episode(
        **{"group": 0, "row": 0, "where": "", "generation": generation, "policy_step": 0, "writer": 1} | fields
    )


def test_a_complete_step_is_one_part_that_keeps_any_text(store, next_attempt):
    write_part(store, STEP, 0, 0, [episode(1)])
    whole = [episode(0, completion="half \ud83d\n\u2028", rewards={"judge": None}), episode(1, reward=1.0)]
    archive = next_attempt()
    asyncio.run(archive.complete(STEP, whole))
    asyncio.run(archive.thin(1))
    assert len(parts_of(store, STEP)) == 1
    assert list(next_attempt().read(STEP).values()) == whole


def test_a_damaged_part_costs_only_its_own_episodes(store, next_attempt):
    names = [write_part(store, STEP, 1, number, [episode(number)]) for number in range(3)]
    store.write(names[0], store.read(names[0])[:-3])
    store.write(names[2], b"")
    assert list(next_attempt().read(STEP)) == [(0, 1)]


def test_a_failed_episode_stays_failed_until_the_job_is_revived(next_attempt):
    asyncio.run(next_attempt().complete(STEP, [episode(0), episode(1, failure="raised")]))
    assert len(next_attempt().read(STEP)) == 2
    assert [list(next_attempt(revivals=1).read(STEP)) for _ in range(2)] == [[(0, 0)]] * 2


def test_a_revival_leaves_the_steps_that_were_trained_as_they_were(store, next_attempt):
    archive, occasions = next_attempt(), [Occasion(1), Occasion(1, is_evaluation=True), Occasion(2)]
    for occasion in occasions:
        asyncio.run(archive.complete(occasion, [episode(failure="raised")]))
    store.write("metrics.jsonl", b'{"step": 1}\n')
    revived = next_attempt(revivals=1)
    assert [len(revived.read(occasion)) for occasion in occasions] == [1, 0, 0]


def test_another_jobs_episodes_are_discarded(store, next_attempt):
    asyncio.run(next_attempt().complete(STEP, [episode()]))
    assert (next_attempt("edited").read(STEP), stored_occasions(store)) == ({}, [])


def test_an_attempt_that_was_taken_over_stores_nothing(store, next_attempt):
    stale = next_attempt()
    next_attempt()
    with pytest.raises(Overtaken):
        asyncio.run(stale.complete(STEP, [episode()]))
    assert not stored_occasions(store)

    async def add_episodes():
        for generation in itertools.count():
            stale.add(STEP, episode(generation))
            await asyncio.sleep(0.01)

    with pytest.raises(Overtaken):
        asyncio.run(add_episodes())


@pytest.mark.parametrize(("checkpoints", "first_of_all"), [([125], 26), ([13, 125], 13), ([], 1)])
def test_it_keeps_the_last_hundred_steps_every_tenth_and_all_since_the_oldest_checkpoint(
    store, next_attempt, checkpoints, first_of_all
):
    for step in range(1, 126):
        store.write(f"{Occasion(step).folder}/part", b"")
    for step in checkpoints:
        store.write(CheckpointName(step, 1).manifest, b"{}")
    asyncio.run(next_attempt().thin(125))
    expected = [step for step in range(1, 126) if step >= first_of_all or step % 10 == 0]
    assert [occasion.step for occasion in stored_occasions(store)] == expected
