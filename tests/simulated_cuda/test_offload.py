"""While a sampler has its turn, the training state leaves the GPU. It can be saved meanwhile, and comes back whole."""

import math

import pytest
import torch

from finetune_worker.common.errors import StepRefused
from finetune_worker.common.launch import ABORT, DRAIN
from finetune_worker.rollout.offload import Offload
from finetune_worker.rollout.policy_copy import PolicyCopy
from tests.simulated_cuda.strategies import DDP, EACH_ENGINE, fsdp, megatron, megatron_fsdp, zero
from tests.simulated_cuda.test_methods import GRPO
from tests.support.cases import first_of_kind, in_matrix
from tests.support.engines import build, on_ranks
from tests.support.models import prompts, write_rows
from tests.support.moving_state import IDS, Saver, digest, train_step
from tests.support.reference import assert_same_run
from tests.support.simulated_cuda import runtime

pytestmark = pytest.mark.simulated_cuda

BF16, LORA = {"precision": "bf16"}, {"rank": 2}


def logits_of(policy, device):
    with torch.no_grad():
        return policy.model(torch.tensor(IDS[:1], device=device)).logits.tolist()


def three_steps(spec, group, offloads):
    """Returns all that the run computed, and the bytes that each turn freed for each trainable parameter."""
    strategy = build(spec, group, tokens=16, offloads_for_sampler=offloads)
    policy, offload, saver = PolicyCopy(strategy), Offload(strategy), Saver(strategy)
    saver.look_around(torch.cuda, "empty_cache")
    parameters = sum(map(math.prod, strategy.setup.model_spec.trainable.values()))
    # The simulation counts DDP's buckets, which C++ allocates, only once Python has looked at them.
    strategy.gradient_buffers()
    computed, freed, pinned = [], [], []
    for step in range(3):
        policy.refresh()
        state, before = digest(strategy.state()), torch.cuda.memory_allocated()
        saver.take_found()
        with offload.to_host():
            freed.append((before - torch.cuda.memory_allocated()) / parameters)
            computed.append(logits_of(policy, group.device))
            saver.look()
        assert saver.take_found() == {state}
        assert torch.cuda.memory_allocated() == before
        pinned.append(set(runtime.registered_addresses))
        computed += [state, train_step(strategy, step)]
    assert pinned[0] == pinned[-1]
    return [*computed, digest(strategy.state())], freed


# The moments take 8 bytes a parameter, and the master weights and the gradients 4 each, divided where they are sharded.
@pytest.mark.parametrize(
    ("strategy", "lora", "ranks", "expected"),
    [
        first_of_kind(DDP | BF16, LORA, 1, 16, id="ddp-bf16"),
        in_matrix(DDP, None, 2, 12, id="ddp-sharing-its-weights"),
        in_matrix(fsdp() | BF16, None, 2, 12 / 2, id="fsdp"),
        in_matrix(fsdp("grad-op"), LORA, 2, 12 / 2, id="fsdp-grad-op"),
        in_matrix(fsdp(offload="all"), None, 2, 0, id="fsdp-offloaded-already"),
        in_matrix(zero(1) | BF16, None, 2, 12 / 2, id="zero-1"),
        in_matrix(zero(2), LORA, 2, 12 / 2, id="zero-2"),
        in_matrix(zero(2, offload="optimizer") | BF16, None, 2, 0, id="zero-2-offloaded-already"),
        in_matrix(zero(3) | BF16, None, 2, 16 / 2, id="zero-3"),
        in_matrix(zero(3), LORA, 2, 16 / 2, id="zero-3-fp32"),
        in_matrix(megatron(tensor=2) | BF16, None, 2, 16 / 2, id="megatron-tensor"),
        in_matrix(megatron(), LORA, 2, 8 + 8 / 2, id="megatron-fp32"),
        in_matrix(megatron(offload="optimizer") | BF16, None, 2, 4, id="megatron-gradients-only"),
        in_matrix(megatron_fsdp() | BF16, None, 2, 16 / 2, id="megatron-fsdp"),
        in_matrix(megatron_fsdp("grad-op"), LORA, 2, 16 / 2, id="megatron-fsdp-grad-op"),
        in_matrix(megatron_fsdp("none"), None, 2, 16, id="megatron-fsdp-none"),
    ],
)
def test_a_turn_frees_the_gpu_and_changes_nothing(make_trial, strategy, lora, ranks, expected):
    trial = make_trial(simulated_cuda=True, strategy=strategy, lora=lora)
    with_it, without = (on_ranks(trial, ranks, three_steps, offloads) for offloads in (True, False))
    assert [computed for computed, _ in with_it] == [computed for computed, _ in without]
    assert {share for _, freed in without for share in freed} == {0}
    for step in range(3):
        mean = sum(freed[step] for _, freed in with_it) / ranks
        assert mean >= expected if expected else mean == 0


def refuse_a_step(spec, group):
    strategy, undisturbed = (build(spec, group, tokens=16) for _ in range(2))
    offload = Offload(strategy)

    def run_out_of_memory(_storage, _size):
        raise torch.OutOfMemoryError

    def refuse_in_a_turn(leaves_room):
        with offload.to_host(), offload.to_host():
            assert not any(buffer.untyped_storage().nbytes() for buffer in strategy.gradient_buffers())
            if not leaves_room:
                torch.UntypedStorage.resize_ = run_out_of_memory
            raise StepRefused("No.")

    for step, leaves_room in enumerate([True, False]):
        assert train_step(strategy, step) == train_step(undisturbed, step)
        with pytest.raises(StepRefused):
            refuse_in_a_turn(leaves_room)
    with strategy.live_state.reading() as shards:
        assert digest(shards) == digest(undisturbed.state())


def test_an_error_in_a_turn_leaves_the_engine_whole_and_the_state_can_be_saved_without_the_gpu(make_trial):
    on_ranks(make_trial(simulated_cuda=True, strategy=DDP | BF16, lora=LORA), 1, refuse_a_step)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("strategy", "signal", "said"),
    [
        pytest.param(DDP, ABORT, "has saved step 2 alone", id="ddp-survivor"),
        *(pytest.param(each, DRAIN, "Step 3 would take too long", id=name) for name, each in EACH_ENGINE.items()),
    ],
)
def test_a_stop_in_the_samplers_turn_saves_from_the_host_and_resumes_exactly(
    make_trial, tmp_path, strategy, signal, said
):
    rows = write_rows(tmp_path / "prompts.jsonl", prompts(6))
    settings = {"method": "grpo", "grpo": GRPO | {"maxNewTokens": 3}, "training": {"maxSteps": 3, "batchSize": 2}}
    trial, undisturbed = (
        make_trial(None, rows, simulated_cuda=True, strategy=strategy | BF16, **settings) for _ in range(2)
    )
    ranks = 1 if signal == ABORT else 2
    trial.sabotage({"on": "bringing the optimizer's state back.*", "time": 3, "do": {"blockAfterSignal": signal}})
    assert trial.attempt(ranks).outcome.kind == "Stopped"
    assert said in trial.log
    trial.sabotage()
    assert trial.finish(ranks).report.resumption.step == 2
    undisturbed.finish(ranks)
    assert_same_run(trial, undisturbed)
    assert all(norm > 0 for _, norm in trial.curve)
