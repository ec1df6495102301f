"""Real replica processes and rank 0's fleet, with versions that the tests publish themselves."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from finetune_worker.inference.base import RequestRefused, TokenRequest, Tokens
from finetune_worker.inference.interruption import SamplerFailed
from finetune_worker.replica.engine import SamplerBroken
from finetune_worker.replica.watchdog import WatchedSampler
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from tests.support.cases import first_of_kind, in_matrix
from tests.support.models import EXPERTS, WHOLE_BLOCKS, save_adapter, save_tiny_model
from tests.support.policy_trainer import PROMPT, REQUESTS, PolicyTrainer, call, replicas_of
from tests.support.replicas import REPLICA_MODULE
from tests.support.sampling import assert_plain
from tests.support.waiting import wait_for

pytestmark = pytest.mark.preload(REPLICA_MODULE)

LORA = {"rank": 2}
EXACT = 1e-4


@pytest.fixture(scope="module")
def trial_of(make_trial):
    def make(folder=None, /, replicas=1, staleness=0, **spec):
        grpo = {"rewards": [{"name": "none", "source": "def reward(): return 0"}], "maxStaleness": staleness}
        return make_trial(folder, method="grpo", grpo=grpo, rollouts={"replicas": replicas}, **spec)

    return make


def served(replica, trainer):
    status, body = call(replica, trainer.key, "/v1/models")
    assert status == 200
    return sorted(model["id"] for model in json.loads(body)["data"])


def test_a_replica_samples_each_adapter_in_use_as_a_plain_loop_does(trial_of):
    trial = trial_of(lora=LORA, staleness=1)
    requests = [
        *REQUESTS,
        TokenRequest(PROMPT, 5, 0, temperature=0, top_logprobs=2),
        TokenRequest(PROMPT, 40, 3, stop_ids=frozenset(range(100)), streams=True, session="s"),
        TokenRequest([5], 8, 4, top_k=3, top_p=0.8, frequency_penalty=0.5, logit_bias={7: 3.0}),
    ]
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas) as trainer:
        for step in (0, 1, 2):
            trainer.publish(step)
        for step in (1, 2):
            assert_plain(trainer.models[step], requests, trainer.sample(step, requests))
        trainer.publish(3)
        wait_for(lambda: served(replicas.running[0], trainer) == ["policy-1-step-2", "policy-1-step-3"], "unloading")
        with pytest.raises(SamplerFailed, match="step 1, which the rollout pods do not keep"):
            trainer.sample(1)
        with pytest.raises(RequestRefused, match="256"):
            trainer.sample(3, [TokenRequest([1] * 300, 1, 0)])


@pytest.mark.parametrize("lora", [first_of_kind(None, id="full"), in_matrix(LORA, id="lora")])
def test_a_later_attempt_gets_none_of_an_earlier_ones_weights_and_shuts_it_out(trial_of, lora):
    trial = trial_of(lora=lora)
    with replicas_of(trial) as replicas:
        with PolicyTrainer(trial, writer=1).talking_to(replicas) as first:
            for step in (4, 5):
                first.publish(step)
                assert first.gap(step, first.sample(step)) < EXACT
        with PolicyTrainer(trial, writer=2).talking_to(replicas) as second:
            (replica,) = replicas.running
            assert served(replica, second) == []
            assert call(replica, first.key, "/v1/models")[0] == 401
            second.publish(3)
            completions = second.sample(3)
            assert second.gap(3, completions) < EXACT < 0.01 < first.gap(5, completions)
            assert len(served(replica, second)) == 1
            reload = {"method": "reload_weights", "kwargs": {"weights_path": "policy-versions/1/step-00000005"}}
            assert call(replica, second.key, "/collective_rpc", reload)[0] == 409


def test_a_replica_needs_the_key_and_takes_only_versions_of_its_run(trial_of):
    trial = trial_of(lora=LORA)
    with replicas_of(trial) as replicas:
        (replica,) = replicas.running
        replica.wait_until_ready()
        assert call(replica, None, "/health")[0] == 200
        assert call(replica, None, "/v1/models")[0] == 401
        trainer = PolicyTrainer(trial)
        assert call(replica, "wrong", "/v1/load_lora_adapter", {})[0] == 401
        for body in ([], {"lora_name": "policy-1-step-0", "lora_path": str(trial.storage)}, {"lora_path": 1}):
            assert call(replica, trainer.key, "/v1/load_lora_adapter", body)[0] == 400
        assert call(replica, trainer.key, "/collective_rpc", {"method": "sleep"})[0] == 400
        replica.signal(signal.SIGTERM)
        assert wait_for(lambda: replica.report().terminating, "the last report")
        replica.process.join()
        assert replica.process.exitcode == 143


@pytest.mark.slow
def test_a_replica_can_answer_the_operator_before_it_has_imported_torch():
    script = "import sys, finetune_worker.replica.service; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.matrix
def test_a_replica_ends_without_an_error_when_it_is_told_to(trial_of):
    with replicas_of(trial_of()) as replicas:
        (replica,) = replicas.running
        replica.order("exit")
        replica.process.join()
        assert (replica.process.exitcode, replica.report().outcome) == (0, None)


@pytest.mark.matrix
def test_a_replica_loads_its_model_again_in_the_trainers_precision(trial_of):
    trial = trial_of(strategy={"precision": "auto"})
    with replicas_of(trial) as replicas:
        replicas.running[0].wait_until_ready()
        with PolicyTrainer(trial, 1, "bf16").talking_to(replicas) as first:
            first.publish(0)
            completions = first.sample(0)
            # The same weights in fp32 give other values, which shows that the replica has rounded.
            first.models[0].float()
            assert 10 * EXACT < first.gap(0, completions) < 0.2
        with PolicyTrainer(trial, 2, "fp32").talking_to(replicas) as second:
            second.publish(0)
            assert second.gap(0, second.sample(0)) < EXACT


@pytest.mark.matrix
def test_a_replica_follows_the_trainer_to_a_model_that_it_could_not_find_or_that_has_changed(trial_of, tmp_path):
    trial = trial_of(tmp_path / "model", lora=LORA)
    with replicas_of(trial) as replicas:
        replicas.running[0].wait_until_ready()
        for writer in (1, 2):
            save_tiny_model(tmp_path / "model", seed=writer)
            with PolicyTrainer(trial, writer).talking_to(replicas) as trainer:
                trainer.publish(0)
                assert trainer.gap(0, trainer.sample(0)) < EXACT


def test_a_replica_that_finds_another_model_than_the_trainers_says_so_and_samples_nothing(trial_of, tmp_path):
    trial = trial_of(save_tiny_model(tmp_path), lora=LORA)
    trainer = PolicyTrainer(trial)
    trainer.write(0)
    save_tiny_model(tmp_path, seed=1)
    with replicas_of(trial) as replicas, trainer.talking_to(replicas):
        trainer.fleet.offer(0, 0)
        with pytest.raises(InvalidRollouts, match="has been replaced or removed since the run started"):
            trainer.sample(0)
        outcome = replicas.running[0].report().outcome
        assert (outcome.kind, outcome.reason) == ("Invalid", "RunMismatch")


@pytest.mark.matrix
@pytest.mark.parametrize("kind", ["experts", "also-train", "nf4", "continued"])
def test_a_replica_serves_every_kind_of_adapter(trial_of, tiny_model, tmp_path, kind):
    folder, spec = {
        "experts": lambda: (tiny_model("qwen3_moe", **EXPERTS), {"lora": LORA}),
        "also-train": lambda: (tiny_model(), {"lora": LORA | {"alsoTrain": ["embed_tokens", "lm_head"]}}),
        "nf4": lambda: (tiny_model(**WHOLE_BLOCKS), {"lora": LORA, "model": {"quantization": "nf4"}}),
        "continued": lambda: (
            tiny_model(),
            {"model": {"adapter": {"path": str(save_adapter(tmp_path, tiny_model()))}}},
        ),
    }[kind]()
    trial = trial_of(folder, **spec)
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas) as trainer:
        for step in (0, 1):
            trainer.publish(step)
            assert trainer.gap(step, trainer.sample(step)) < EXACT


@pytest.mark.matrix
def test_a_damaged_version_is_never_sampled_and_ends_in_an_error(trial_of):
    trial = trial_of()
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas) as trainer:
        file = trial.folder / trainer.write(0).folder / "rank-00000.safetensors"
        file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
        trainer.fleet.offer(0, 0)
        with pytest.raises(SamplerFailed, match=r"No rollout pod can load the policy of step 0.*wrong checksum"):
            trainer.sample(0)


@pytest.mark.matrix
def test_a_replica_that_cannot_read_the_storage_waits_for_it(trial_of):
    trial = trial_of(lora=LORA)
    (trial.folder / "run.json").mkdir(parents=True)
    with replicas_of(trial) as replicas:
        (replica,) = replicas.running
        outcome = wait_for(lambda: (report := replica.report()) and report.outcome, "an outcome")
        assert (outcome.kind, outcome.reason, replica.report().prepared) == ("Waiting", "StorageUnavailable", False)
        shutil.rmtree(trial.folder)
        replica.wait_until_ready()
        assert replica.report().outcome is None


def test_a_frozen_replica_is_named_and_a_new_one_is_brought_up_to_date(trial_of):
    trial = trial_of()
    with replicas_of(trial) as replicas, PolicyTrainer(trial).talking_to(replicas, silence_seconds=3) as trainer:
        trainer.publish(7)
        before, (frozen,) = trainer.sample(7), replicas.running
        frozen.signal(signal.SIGSTOP)
        pending = trainer.submit(7)
        wait_for(lambda: any(wait and frozen.name in wait.message for wait in trainer.waits), "a report")
        assert (trainer.waits[-1].kind, trainer.waits[-1].reason) == ("Waiting", "WaitingForRollouts")
        assert "stopped answering" in trainer.waits[-1].message
        newcomer = replicas.add()
        assert [each.ids for each in pending.result(120)] == [each.ids for each in before]
        wait_for(lambda: trainer.waits[-1] is None, "the end of the wait")
        assert trainer.fleet.waited_seconds >= 1

        os.kill(frozen.pid, signal.SIGCONT)
        replicas.remove(newcomer)
        trainer.publish(8)
        assert trainer.gap(8, trainer.sample(8)) < EXACT


class StuckEngine:
    def __init__(self, error=None, fails_for=lambda request: True):
        self.sampler, self.count, self._error, self._fails_for = self, 0, error, fails_for

    async def generate(self, request):
        if not self._error:
            await asyncio.Event().wait()
        if self._fails_for(request):
            raise self._error
        yield Tokens([1], [0.0], finish_reason="length")

    async def progress(self):
        return self.count

    def require_alive(self):
        pass


def test_a_sampler_hangs_only_if_it_has_requests_and_makes_no_progress(monkeypatch):
    async def scenario():
        now, engine = 0, StuckEngine()
        monkeypatch.setattr("finetune_worker.replica.watchdog.monotonic", lambda: now)
        sampler = WatchedSampler(engine, hang_seconds=100)

        async def after(seconds, is_loading=False):
            nonlocal now
            now += seconds
            await sampler.check(is_loading)

        await after(1000)
        stuck = asyncio.create_task(anext(sampler.generate(REQUESTS[0])))
        await asyncio.sleep(0)
        for engine.count in range(5):
            await after(90)
        await after(1000, is_loading=True)
        await after(99)
        with pytest.raises(SamplerBroken, match="no token for 100 s"):
            await after(2)
        stuck.cancel()

    asyncio.run(scenario())


def test_a_sampler_is_broken_only_if_it_fails_at_the_simplest_request_too():
    async def check_after_a_failure(engine):
        sampler = WatchedSampler(engine, hang_seconds=100)
        with pytest.raises(RuntimeError):
            await anext(sampler.generate(replace(REQUESTS[0], seed=13)))
        await sampler.check(is_loading=False)

    asyncio.run(check_after_a_failure(StuckEngine(RuntimeError("NaN"), lambda request: request.seed == 13)))
    with pytest.raises(SamplerBroken, match="fails at every request: CUDA error"):
        asyncio.run(check_after_a_failure(StuckEngine(RuntimeError("CUDA error"))))
