"""Generates on the trainer's devices, for requests that come one by one. Rank 0 reaches the other ranks over HTTP."""

import secrets
import socket
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from finetune_worker.common import heartbeat
from finetune_worker.distributed.group import HostCollectives
from finetune_worker.inference.base import TokenRequest, Tokens, TokenSampler, complete_all
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.inference.pool import SamplerPool
from finetune_worker.inference.remote import RemoteSampler
from finetune_worker.models.loaders import context_length
from finetune_worker.rollout.event_loop import EventLoop, listen
from finetune_worker.rollout.generation import ConcurrentGeneration, GenerationSetup, Pause
from finetune_worker.rollout.offload import Offload
from finetune_worker.rollout.policy_copy import PolicyCopy
from finetune_worker.serving.api import ServedModel, application
from finetune_worker.serving.chat_format import ChatFormat

# Without staleness there is one version at a time, which is the policy's copy itself.
_CURRENT = "policy"
# The cache takes up to these shares of the memory that is free when the first request comes.
_CACHE_SHARE_IN_TURNS, _CACHE_SHARE_BESIDE_TRAINING = 0.7, 0.2
_LONGEST_PASS_SECONDS = 300


@dataclass(frozen=True)
class _Version:
    sampler: TokenSampler
    name: str | None

    def generate(self, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        return self.sampler.generate(replace(request, model=self.name))


class RankGeneration(ConcurrentGeneration):
    """Without staleness, the sampler and the trainer take turns. With it, each version has weights of its own."""

    def __init__(self, setup: GenerationSetup, policy: PolicyCopy, chat: ChatFormat) -> None:
        super().__init__(setup)
        self._policy, self._takes_turns = policy, not setup.launch.spec.max_staleness
        # An evaluation's answers may go past data.maxLength, and each request brings its own stop tokens.
        context = max(chat.context_length, context_length(setup.strategy.setup.model_spec.config) or 2**31)
        self._chat = ChatFormat(chat.tokenizer, stop_ids=(), context_length=context)
        share = _CACHE_SHARE_IN_TURNS if self._takes_turns else _CACHE_SHARE_BESIDE_TRAINING
        self._own = BatchingSampler(policy.model, context_length=context, memory_share=share)
        # Episodes must not time out first, and be stored as the agent's failures.
        self._own.fail_when_stuck(min(setup.launch.spec.failure_policy.hang_timeout_seconds, _LONGEST_PASS_SECONDS))
        self._served = {_CURRENT: ServedModel(_CURRENT, self._chat, self._own)}
        self._versions: list[int] = []
        self._offload = Offload(setup.strategy) if self._takes_turns else None
        self._loop, self._collectives = EventLoop("sampling"), HostCollectives()
        self._all = self._join_ranks()
        if self._takes_turns:
            self._own.sleep()

    def publish(self, step: int, oldest_in_use: int, pause: Pause) -> None:
        if self._takes_turns:
            with self._own.updating():
                self._policy.refresh()
            return
        while self._versions and self._versions[0] < oldest_in_use:
            self._own.remove_weights(self._served.pop(_name(self._versions.pop(0))).name)
        self._policy.refresh()
        name = _name(step)
        self._own.add_weights(name, {key: weight.clone() for key, weight in self._policy.trainable_weights().items()})
        self._served[name] = ServedModel(name, self._chat, self._own, weights=name)
        self._versions.append(step)
        self._collectives.barrier()

    @contextmanager
    def turn(self) -> Iterator[None]:
        if not self._offload:
            yield
            return
        with self._offload.to_host():
            self._own.wake()
            try:
                yield
            finally:
                self._own.sleep()

    def sampler(self, step: int) -> TokenSampler:
        return _Version(self._all, None if self._takes_turns else _name(step))

    def complete(self, step: int, requests: Sequence[TokenRequest], pause: Pause) -> list[Tokens]:
        return self._collectives.run_on_rank_0(
            lambda: self._loop.run(complete_all(self.sampler(step), requests), pause)
        )

    def _join_ranks(self) -> TokenSampler:
        group = self.setup.strategy.setup.group
        key, address = secrets.token_urlsafe(), ""
        if not group.leads:
            host = _own_host(self.setup.launch.assignment.leader)
            port = self._loop.run(listen(application(lambda: self._served, key), host))
            address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        with heartbeat.during(None):
            others = self._collectives.gather((address, key))[1:]
        if not others:
            return self._own
        members: dict[str, TokenSampler] = {"rank 0": self._own}
        members |= {f"rank {rank}": RemoteSampler(*reached) for rank, reached in enumerate(others, start=1)}
        return SamplerPool(lambda: members)


def _name(step: int) -> str:
    return f"step-{step}"


def _own_host(leader: str) -> str:
    """Returns this node's address on the route to the leader. Connecting a datagram socket sends nothing."""
    host, _, port = leader.rpartition(":")
    family, kind, _, _, destination = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(destination)
        return probe.getsockname()[0]
