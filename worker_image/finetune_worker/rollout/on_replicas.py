"""Generation in rollout pods. The ranks only hand over their shards, so none of them holds a whole model."""

import secrets
from collections.abc import Sequence
from concurrent.futures import wait

from finetune_worker.checkpoint.policy_versions import TrainerNote
from finetune_worker.common import heartbeat
from finetune_worker.distributed.group import HostCollectives
from finetune_worker.inference.base import RequestRefused, TokenRequest, Tokens, TokenSampler, complete_all
from finetune_worker.rollout.generation import ConcurrentGeneration, GenerationSetup, Pause
from finetune_worker.rollout.replica_fleet import ReplicaFleet
from finetune_worker.rollout.version_publisher import VersionPublisher
from finetune_worker.rollout.vllm_limits import InvalidRollouts, require_vllm_loads
from finetune_worker.run.identity import PinnedCommits

_PAUSE_SECONDS = 0.1


class ReplicaGeneration(ConcurrentGeneration):
    def __init__(self, setup: GenerationSetup) -> None:
        super().__init__(setup)
        engine = setup.strategy.setup
        is_fp32_on_gpu = engine.spec.strategy.precision == "fp32" and engine.group.device.type == "cuda"
        require_vllm_loads(engine.spec, engine.model_spec.outline, engine.model_spec.lora, is_fp32_on_gpu)
        self._collectives = HostCollectives()
        self._own_fleet: ReplicaFleet | None = None
        self._collectives.run_on_rank_0(self._announce)
        self._publisher = VersionPublisher(setup, self._own_fleet)

    @property
    def _fleet(self) -> ReplicaFleet:
        assert self._own_fleet, "only rank 0 talks to the rollout pods"
        return self._own_fleet

    def publish(self, step: int, oldest_in_use: int, pause: Pause) -> None:
        self._publisher.publish(step, oldest_in_use, pause)

    def sampler(self, step: int) -> TokenSampler:
        return self._fleet.sampler(step)

    def complete(self, step: int, requests: Sequence[TokenRequest], pause: Pause) -> list[Tokens]:
        def on_rank_0() -> list[Tokens]:
            completions = self._fleet.submit(_complete_all(self.sampler(step), requests))
            # The fleet watches the pods and reports a wait for them, so this one is no hang.
            while not wait([completions], _PAUSE_SECONDS).done:
                heartbeat.beat()
                pause()
            return completions.result()

        return self._collectives.run_on_rank_0(on_rank_0)

    def waited_seconds(self) -> float:
        return self._own_fleet.waited_seconds if self._own_fleet else 0.0

    def finish(self) -> None:
        """The versions are removed with the export, which must find nothing still writing them."""
        with heartbeat.during("writing the last version of the policy"):
            self._publisher.settle()
        self._fleet.close()

    def _announce(self) -> None:
        setup = self.setup
        note = _note_of(setup)
        setup.fence.check()
        note.write(setup.store)
        is_adapter = setup.strategy.setup.model_spec.lora is not None
        self._own_fleet = ReplicaFleet(note, is_adapter, setup.launch.rollout_servers, setup.report_waiting)


def _note_of(setup: GenerationSetup) -> TrainerNote:
    engine = setup.strategy.setup
    files, spec = engine.model_spec.files, setup.launch.spec.to_dict()
    model = spec["model"]
    if not files.commit:
        model.pop("fromJob", None)
        model["path"] = files.source
    if files.adapter and not files.adapter.commit:
        model["adapter"] = {"path": files.adapter.source}
    adapter_commit = files.adapter.commit if files.adapter else None
    fingerprint = files.pinned_fingerprint or files.fingerprint()
    return TrainerNote(
        writer=setup.fence.writer,
        api_key=secrets.token_urlsafe(32),
        spec=spec,
        pins=PinnedCommits(files.commit, adapter_commit, files.chat_template, fingerprint, files.as_first_release),
        precision=engine.spec.strategy.precision,
    )


async def _complete_all(sampler: TokenSampler, requests: Sequence[TokenRequest]) -> list[Tokens]:
    try:
        return await complete_all(sampler, requests)
    except RequestRefused as refusal:
        raise InvalidRollouts(f"The rollout pods refuse a prompt. {refusal}") from None
