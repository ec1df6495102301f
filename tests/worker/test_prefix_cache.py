"""The slots of the sampler's cache."""

import random

import pytest

from finetune_worker.inference.prefix_cache import PrefixCache


@pytest.mark.parametrize("seed", range(8))
def test_a_written_slot_always_stands_for_the_very_prefix_that_asks_for_it(seed):
    rng, cache = random.Random(seed), PrefixCache(capacity := 8 + 12 * seed)
    held, contents, reused = [], {}, 0
    for _ in range(600):
        if held and rng.random() < 0.45:
            cache.release(held.pop(rng.randrange(len(held)))[1])
            continue
        root, tokens = rng.choice([-1, -2]), rng.choices(range(3), k=rng.randint(1, 8))
        prefixes = [(root, *tokens[: end + 1]) for end in range(len(tokens))]
        in_use = {prefix for own, _ in held for prefix in own}
        assert cache.available == capacity - len(in_use)
        path = cache.hold(root, tokens)
        assert (path is not None) == (len(in_use | set(prefixes)) <= capacity)
        if path is not None:
            for slot, prefix in zip(path, prefixes, strict=True):
                reused += cache.is_written[slot]
                if not cache.is_written[slot]:
                    contents[slot], cache.is_written[slot] = prefix, True
            held.append((prefixes, path))
        assert all([contents[slot] for slot in slots] == own for own, slots in held)
    assert reused > 50


def test_the_end_of_the_least_recently_used_sequence_is_evicted_first():
    cache = PrefixCache(8)

    def use(tokens):
        path = cache.hold(-1, tokens)
        found = int(cache.is_written[path].sum())
        cache.is_written[path] = True
        cache.release(path)
        return found

    first, second = [1, 1, 1, 1], [2, 2, 2, 2]
    assert [use(tokens) for tokens in (first, second, first, [3], first, second)] == [0, 0, 4, 0, 4, 3]
