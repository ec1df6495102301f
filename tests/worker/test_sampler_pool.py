"""The pool of samplers, over members whose lives the tests decide."""

import asyncio
from collections import Counter
from contextlib import aclosing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune_worker.common import seeds
from finetune_worker.inference.base import RequestRefused, TokenRequest, Tokens, complete
from finetune_worker.inference.interruption import SamplerFailed, SamplerLost, SamplerUnreachable
from finetune_worker.inference.pool import MAX_FAILURES, SamplerPool
from finetune_worker.inference.resumption import Resumable


class Member:
    """Each token follows from the seed, its position and `weights`. It fails, or hangs, after `lasts` tokens."""

    def __init__(self, lasts=None, error=None, weights=0, piece=1):
        self.requests, self.running = [], 0
        self.may_answer = asyncio.Event()
        self.may_answer.set()
        self._lasts, self._error, self._weights, self._piece = lasts, error, weights, piece

    def tokens(self, request):
        return [seeds.derive(self._weights, request.seed, position) % 1000 for position in range(request.max_tokens)]

    async def generate(self, request):
        self.requests.append(request)
        self.running += 1
        try:
            await self.may_answer.wait()
            tokens = self.tokens(request)
            for start in range(0, len(tokens), self._piece):
                if self._lasts is not None and start >= self._lasts:
                    if self._error:
                        raise self._error
                    await asyncio.Event().wait()
                ids = tokens[start : start + self._piece]
                reason = "length" if start + self._piece >= len(tokens) else None
                yield Tokens(ids, [-token / 1000 for token in ids], finish_reason=reason)
        finally:
            self.running -= 1


def request(seed=1, **fields):
    return TokenRequest(**{"prompt": [1, 2], "max_tokens": 6, "seed": seed, "streams": True, **fields})


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_requests_go_to_the_least_busy_member_and_a_new_one_is_used_at_once():
    async def scenario():
        members = {name: Member() for name in "ab"}
        pool = SamplerPool(lambda: members)
        for member in members.values():
            member.may_answer.clear()
        calls = [asyncio.create_task(complete(pool, request(seed))) for seed in range(6)]
        await until(lambda: members["a"].running + members["b"].running == 6)
        members["c"] = Member()
        members["c"].may_answer.clear()
        calls += [asyncio.create_task(complete(pool, request(seed))) for seed in range(3)]
        await until(lambda: sum(member.running for member in members.values()) == 9)
        return {name: member.running for name, member in members.items()}

    assert asyncio.run(scenario()) == {"a": 3, "b": 3, "c": 3}


def test_a_session_stays_on_its_member_until_that_leaves():
    async def scenario():
        a, b = Member(), Member()
        members = {"a": a, "b": b}
        pool = SamplerPool(lambda: members)
        a.may_answer.clear()
        other = asyncio.create_task(complete(pool, request()))
        await until(lambda: a.running)
        await complete(pool, request(session="s"))
        a.may_answer.set()
        await other
        await complete(pool, request(session="s"))
        del members["b"]
        await complete(pool, request(session="s"))
        return [each.session for each in a.requests], [each.session for each in b.requests]

    assert asyncio.run(scenario()) == ([None, "s"], ["s", "s"])


def test_a_request_waits_while_there_is_no_member():
    async def scenario():
        members, looks = {}, Counter()

        def listed():
            looks["all"] += 1
            return members

        call = asyncio.create_task(complete(SamplerPool(listed), request()))
        await until(lambda: looks["all"] > 2)
        assert not call.done()
        members["a"] = Member()
        return (await call).ids

    assert asyncio.run(scenario()) == Member().tokens(request())


def test_a_stream_whose_member_hangs_and_leaves_the_list_goes_on_elsewhere_with_the_same_tokens():
    async def scenario():
        hanging = Member(lasts=3)
        members, ids = {"a": hanging}, []
        async for piece in SamplerPool(members.copy).generate(request()):
            ids += piece.ids
            if len(ids) == 3:
                del members["a"]
                members["b"] = Member(piece=2)
        return ids, hanging.running

    assert asyncio.run(scenario()) == (Member().tokens(request()), 0)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 1), st.integers(1, 4)), max_size=4), st.integers(0, 1))
def test_a_resumed_stream_has_its_length_and_never_draws_twice_with_the_same_numbers(lives, last_weights):
    async def scenario():
        completion, pieces = Resumable(request(max_tokens=8)), []
        members = [Member(lasts, SamplerLost("died"), weights, piece) for lasts, weights, piece in lives]
        for member in (*members, Member(weights=last_weights)):
            try:
                async for piece in completion.rest_from(member):
                    pieces.append(piece)
            except SamplerLost:
                continue
            break
        return pieces

    pieces = asyncio.run(scenario())
    ids = [token for piece in pieces for token in piece.ids]
    assert len(set(ids)) == len(ids) == 8
    assert [value for piece in pieces for value in piece.logprobs] == [-token / 1000 for token in ids]
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    if {weights for _, weights, _ in lives} <= {last_weights}:
        assert ids == Member(weights=last_weights).tokens(request(max_tokens=8))


def test_a_stream_that_another_member_would_not_repeat_goes_on_from_its_tokens_and_keeps_its_penalties():
    first, second = Member(2, SamplerLost("died")), Member(weights=1)
    asked = request(frequency_penalty=0.5, presence_penalty=1.0)
    ids = asyncio.run(complete(SamplerPool(lambda: {"a": first, "b": second}), asked)).ids
    continued = second.requests[-1]
    assert (continued.prompt, continued.max_tokens) == ([1, 2, *ids[:2]], 4)
    assert continued.seed != asked.seed
    assert continued.logit_bias == dict.fromkeys(ids[:2], -1.5)


@pytest.mark.parametrize("error", [SamplerLost("It has died."), SamplerFailed("It has died.")])
def test_a_request_that_fails_everywhere_ends_in_an_error(error):
    members = {name: Member(0, error) for name in "abcdefgh"}
    with pytest.raises(SamplerFailed, match=rf"prompt of 2 tokens has failed {MAX_FAILURES} times.*It has died"):
        asyncio.run(complete(SamplerPool(lambda: members), request()))
    assert sorted(len(member.requests) for member in members.values()) == [0] * (8 - MAX_FAILURES) + [1] * MAX_FAILURES


def test_members_that_cannot_be_reached_do_not_count_against_a_request():
    members = {str(index): Member(0, SamplerUnreachable("refused")) for index in range(2 * MAX_FAILURES)}
    members["working"] = Member()
    assert len(asyncio.run(complete(SamplerPool(lambda: members), request())).ids) == 6


def test_a_refusal_is_not_tried_elsewhere():
    members = {name: Member(0, RequestRefused("too long")) for name in "ab"}
    with pytest.raises(RequestRefused, match="too long"):
        asyncio.run(complete(SamplerPool(lambda: members), request()))
    assert sum(len(member.requests) for member in members.values()) == 1


def test_closing_a_stream_cancels_its_request_and_leaves_no_task():
    async def scenario():
        member = Member()
        async with aclosing(SamplerPool(lambda: {"a": member}).generate(request())) as pieces:
            await anext(pieces)
        await until(lambda: len(asyncio.all_tasks()) == 1)
        return member.running

    assert asyncio.run(scenario()) == 0


def test_an_error_in_listing_the_members_reaches_requests_that_wait_and_that_run():
    async def scenario(members):
        errors = []

        def listed():
            if errors:
                raise errors[0]
            return members

        call = asyncio.create_task(complete(SamplerPool(listed), request()))
        await asyncio.sleep(0)
        errors.append(OSError("The list is gone."))
        await call

    for members in ({}, {"a": Member(lasts=0)}):
        with pytest.raises(OSError, match="list is gone"):
            asyncio.run(scenario(members))
